"""With a delivery limit of 0, the broker discards any message that a consumer returns."""

import sqlite3
from contextlib import closing

import pytest

from sendoff.bus.inbox import Inbox
from tests.bus.systems import group_numbers_by_key, publish_numbers, wait_for_connection_state
from tests.support.waiting import wait_until

MESSAGE_COUNT = 150


@pytest.fixture
def backlog(bus, shop, orders, depot):
    bus.set_policy("depot", {"delivery-limit": 0})
    publish_numbers(orders, range(MESSAGE_COUNT), keys=5)
    shop.drain()


@pytest.mark.usefixtures("backlog")
def test_full_queue_returns_no_message_with_two_workers(bus, depot):
    depot.app.queue("record", capacity=10)
    depot.app.pause("record")
    with depot.app.worker(), depot.app.worker():
        wait_for_connection_state(depot.app, "receiving", "full")
        # Nothing is unacknowledged, so the broker's consumer timeout cannot expire.
        wait_until(lambda: bus.count_consumers("depot") == 0)
        assert bus.count_backlog("depot") > 0
        depot.app.resume("record")
        depot.wait_for_bodies(MESSAGE_COUNT)
    assert depot.group_by_key() == group_numbers_by_key(MESSAGE_COUNT, keys=5)


@pytest.mark.usefixtures("backlog")
def test_restarts_with_a_full_queue_return_no_message(bus, depot):
    depot.app.queue("record", capacity=50)
    depot.app.pause("record")
    for _ in range(3):
        depot.drain_bodies()
    assert bus.count_backlog("depot") > 0
    depot.app.resume("record")
    depot.drain_bodies()
    assert depot.group_by_key() == group_numbers_by_key(MESSAGE_COUNT, keys=5)


@pytest.mark.usefixtures("backlog")
def test_store_outage_returns_no_message(depot, tmp_path, monkeypatch):
    attempts, store_messages = [], Inbox.store_messages

    def record_attempt(*arguments, **options):
        attempts.append(None)
        return store_messages(*arguments, **options)

    monkeypatch.setattr(Inbox, "store_messages", record_attempt)
    with closing(sqlite3.connect(tmp_path / "depot.db", autocommit=True)) as database:
        database.execute(
            "CREATE TRIGGER outage BEFORE INSERT ON sendoff_inbox_dedup_keys "
            "BEGIN INSERT INTO missing VALUES (1); END"
        )
        with depot.app.worker():
            wait_until(lambda: len(attempts) >= 2)
            database.execute("DROP TRIGGER outage")
            depot.wait_for_bodies(MESSAGE_COUNT)
    assert depot.group_by_key() == group_numbers_by_key(MESSAGE_COUNT, keys=5)
