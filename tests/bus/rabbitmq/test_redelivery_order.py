"""A quorum queue appends the messages that a consumer returns to those returned before."""

from random import Random

import pytest

from tests.bus.systems import group_numbers_by_key, publish_numbers

MESSAGE_COUNT = 300


def generate_prefetch_counts(seed):
    rng = Random(seed)
    return [rng.randint(1, MESSAGE_COUNT - 1) for _ in range(rng.randint(3, 6))]


@pytest.mark.parametrize(
    "prefetch_counts",
    [[200, 32], [MESSAGE_COUNT, 32, 32], [20, 7], [32, 5], *map(generate_prefetch_counts, (1, 2))],
    ids=str,
)
def test_keys_keep_their_order_after_consumers_of_different_prefetch_counts_crash(
    bus, shop, orders, depot, prefetch_counts
):
    publish_numbers(orders, range(MESSAGE_COUNT), keys=30)
    shop.drain()
    for prefetch_count in prefetch_counts:
        bus.prefetch_and_disconnect("depot", prefetch_count)

    depot.drain_bodies()

    assert depot.group_by_key() == group_numbers_by_key(MESSAGE_COUNT, keys=30)
    assert bus.count_backlog("depot") == 0


def test_restored_order_survives_backpressure(bus, shop, orders, depot):
    publish_numbers(orders, range(MESSAGE_COUNT), keys=30)
    shop.drain()
    depot.app.queue("record", capacity=10)
    depot.app.pause("record")
    for prefetch_count in (100, 40):
        bus.prefetch_and_disconnect("depot", prefetch_count)
    depot.drain_bodies()
    depot.app.resume("record")

    with depot.app.worker():
        depot.wait_for_bodies(MESSAGE_COUNT)

    assert depot.group_by_key() == group_numbers_by_key(MESSAGE_COUNT, keys=30)
