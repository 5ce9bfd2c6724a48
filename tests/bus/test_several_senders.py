"""`max_senders`, which divides an outbox between workers by order key."""

from contextlib import ExitStack, closing

import pytest

import sendoff
from sendoff.app.client import get_state
from sendoff.bus.outbox_lease import LEASE_DURATION, ShardedOutboxLease
from sendoff.core.job import JobFilter
from sendoff.core.message import decode_message, get_bus_outbox
from tests.bus.systems import group_numbers_by_key, publish_numbers
from tests.support.clock import Clock

OUTBOX = get_bus_outbox("shop")


def list_bodies(batch):
    return [int(bytes(decode_message(job.payload).body)) for job in batch.jobs]


@pytest.mark.parametrize("count", [40, 400])
def test_workers_lease_disjoint_keys_and_take_over_from_a_dead_one(url, count):
    with closing(sendoff.App(url, name="shop", bus="amqp://unused.invalid/")) as shop:
        clock = Clock(shop, url)
        publish_numbers(shop.exchange("orders"), range(count), keys=20)
        store = get_state(shop).store
        leases = [ShardedOutboxLease(store, OUTBOX, worker_id, 3) for worker_id in range(1, 5)]
        *batches, surplus = (lease.lease_batch(1000, [], []) for lease in leases)
        assert (surplus.jobs, surplus.is_leased_by_other) == ([], True)
        bodies = [list_bodies(batch) for batch in batches]
        assert all(shard and shard == sorted(shard) for shard in bodies)
        assert sorted(body for shard in bodies for body in shard) == list(range(count))
        assert sum(len({body % 20 for body in shard}) for shard in bodies) == 20
        assert store.delete_jobs(JobFilter(queue=OUTBOX)) == []

        clock.advance(LEASE_DURATION + 1)
        assert list_bodies(leases[-1].lease_batch(1000, [], [])) == bodies[0]


@pytest.mark.parametrize("worker_count", [1, 3])
def test_every_message_arrives_in_key_order(create_system, depot, monkeypatch, worker_count):
    monkeypatch.setattr("sendoff.bus.sender.BATCH_SIZE", 50)
    shops = [create_system("shop", max_senders=3) for _ in range(worker_count)]
    with ExitStack() as workers:
        for app in (*shops, depot.app):
            workers.enter_context(app.worker())
        publish_numbers(shops[0].exchange("orders"), range(600), keys=30)
        depot.wait_for_bodies(600)
    assert depot.group_by_key() == group_numbers_by_key(600, keys=30)
