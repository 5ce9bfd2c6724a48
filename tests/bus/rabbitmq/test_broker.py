"""Broker alarms, limits, permissions and deleted topology."""

from queue import SimpleQueue

import pytest

from tests.bus.conftest import FRAME_MAX, MAX_MESSAGE_BYTES
from tests.bus.systems import (
    RecordingSubscriber,
    group_numbers_by_key,
    publish_numbers,
    wait_for_connection_state,
)
from tests.monitoring.helpers import wait_for_finding
from tests.support.waiting import wait_until


def limit_queue(bus, system, length):
    bus.set_policy(system, {"max-length": length, "overflow": "reject-publish"})


def test_queue_is_a_durable_quorum_queue_with_one_consumer_that_drops_nothing(bus, depot):
    arguments = {
        "x-queue-type": "quorum",
        "x-single-active-consumer": True,
        "x-delivery-limit": 2_000_000_000,
    }
    bus.send_event(b"1", id="1")
    with bus.open_channel() as channel:
        # The broker refuses this if any of it differs.
        channel.queue_declare("sendoff.depot", durable=True, arguments=arguments)
        deliveries = SimpleQueue()
        channel.basic_consume("sendoff.depot", lambda _, delivery, *rest: deliveries.put(delivery))
        for _ in range(25):
            delivery = deliveries.get(timeout=30)
            channel.basic_nack(delivery.delivery_tag)
    assert depot.drain_bodies() == [1]
    assert depot.jobs[0].headers == {}


def test_blocked_broker_shows_in_status_and_blocks_neither_receiving_nor_stopping(
    bus, shop, orders, depot
):
    bus.send_event(b"-1", id="before")
    with bus.broker.raise_disk_alarm():
        # More than the sockets hold, since the broker has stopped reading.
        orders.publish_many(("order", "x" * 500_000) for _ in range(16))
        with shop.worker():
            assert "free its disk" in wait_for_connection_state(shop, "sending", "blocked").detail
        assert depot.drain_bodies() == [-1]
        orders.publish("order", 1)
        shop.drain()
        assert shop.messages().waiting == 17
    shop.drain()
    assert len(depot.drain_bodies()) == 18


def test_sending_resumes_when_the_alarm_ends(bus, shop, orders, depot):
    with shop.worker(), depot.app.worker():
        with bus.broker.raise_disk_alarm():
            publish_numbers(orders, range(100), keys=10)
            wait_for_connection_state(shop, "sending", "blocked")
        depot.wait_for_bodies(100)
        wait_for_connection_state(shop, "sending", "connected")
    assert depot.group_by_key() == group_numbers_by_key(100, keys=10)


@pytest.mark.parametrize("deleted", ["queue", "exchange"])
def test_what_is_deleted_is_declared_and_bound_again(
    bus, shop, orders, depot, deleted, monkeypatch
):
    if deleted == "exchange":
        monkeypatch.setattr("sendoff.bus.receiver.BIND_INTERVAL", 0.2)
    with shop.worker(), depot.app.worker():
        orders.publish("order", 1)
        depot.wait_for_bodies(1)
        with bus.open_channel() as channel:
            if deleted == "queue":
                channel.queue_delete("sendoff.depot")
            else:
                channel.exchange_delete("orders")
        orders.publish("order", 2)

        def is_delivered():
            shop.replay()
            return depot.bodies == [1, 2]

        wait_until(is_delivered)


def test_message_too_large_is_dead_lettered_whole_and_others_are_delivered(create_system, depot):
    shop = create_system("shop", payload_limit=2 * MAX_MESSAGE_BYTES)
    orders, large = shop.exchange("orders"), "x" * MAX_MESSAGE_BYTES
    bodies = [*range(100), large, *range(100, 400), large, 400]
    orders.publish_many(("order", body) for body in bodies)
    shop.drain()
    dead = shop.jobs(state="dead")
    assert [large in job.payload for job in dead] == [True, True]
    assert "larger than configured max size" in dead[0].failures[0].error
    assert sorted(depot.drain_bodies()) == list(range(401))


def test_headers_over_frame_max_are_dead_lettered_and_do_not_block_the_key(shop, orders, depot):
    for index, size in enumerate([FRAME_MAX - 1000, FRAME_MAX, 0]):
        orders.using(order_key="key", headers={"note": "x" * size}).publish("order", index)
    shop.drain()
    [dead] = shop.jobs(state="dead")
    assert f"frame_max is {FRAME_MAX:,}" in dead.failures[-1].error
    assert f"job {dead.id}" in wait_for_finding(shop, "bus-unsendable").evidence
    assert depot.drain_bodies() == [0, 2]


def test_refused_messages_keep_their_keys_in_order_and_others_are_sent(
    bus, create_system, shop, orders
):
    depot = RecordingSubscriber(create_system("depot"), "order").join_bus()
    second_subscriber = RecordingSubscriber(create_system("twin"), "order").join_bus()
    other = RecordingSubscriber(create_system("other"), "other").join_bus()
    limit_queue(bus, "depot", 10)
    with shop.worker():
        publish_numbers(orders, range(100), keys=5)
        assert "queue is at a limit" in wait_for_connection_state(shop, "sending", "refused").detail
        orders.publish("other", 1)
        wait_until(lambda: bus.count_backlog("other"))
        limit_queue(bus, "depot", 1000)
        with depot.app.worker():
            depot.wait_for_bodies(100)
        wait_until(lambda: shop.messages().waiting == 0)
        wait_for_connection_state(shop, "sending", "connected")
    second_subscriber.drain_bodies()
    assert (
        depot.group_by_key()
        == second_subscriber.group_by_key()
        == group_numbers_by_key(100, keys=5)
    )
    assert (other.drain_bodies(), shop.messages().dead) == ([1], 0)


def test_exchange_of_another_type_blocks_only_its_own_messages(bus, shop, orders, depot):
    with bus.open_channel() as channel:
        channel.exchange_declare("news", "fanout", durable=True)
    shop.exchange("news", type="direct").publish("key", 1)
    orders.publish("order", 2)
    shop.drain()
    assert (
        "inequivalent arg 'type' for exchange 'news'"
        in wait_for_connection_state(shop, "sending", "refused").detail
    )
    assert (depot.drain_bodies(), shop.messages().waiting) == ([2], 1)


def test_exchange_that_may_not_be_written_blocks_only_its_own_messages(bus, shop, orders, depot):
    bus.set_permissions(write="^(orders|sendoff.*)$")
    shop.exchange("news").publish("key", 1)
    orders.publish_many(("order", number) for number in range(300))
    shop.drain()
    assert "ACCESS_REFUSED" in wait_for_connection_state(shop, "sending", "refused").detail
    assert (len(depot.drain_bodies()), shop.messages().waiting) == (300, 1)
