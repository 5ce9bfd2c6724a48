"""Duplicates, bad messages and a full inbox, on every transport."""

import pytest
from msgspec import json
from msgspec.structs import replace

from sendoff.bus import health
from sendoff.bus.receiver import INITIAL_PREFETCH_COUNT
from tests.bus.systems import (
    RecordingSubscriber,
    group_numbers_by_key,
    list_undecodable,
    publish_numbers,
    wait_for_connection_state,
)
from tests.support.clock import Clock
from tests.support.waiting import get_queue_status, wait_until

DAY = 86400


def test_batch_of_new_duplicate_new_gives_each_subscriber_each_message_once(
    bus, create_system, url
):
    app = create_system("depot", url)
    first, second = (
        RecordingSubscriber(app, name="first"),
        RecordingSubscriber(app, name="second").join_bus(),
    )
    bus.send_event(b"1", id="one")
    app.drain()
    for data, message_id in (b"2", "two"), (b"1", "one"), (b"3", "three"), (b"3", "three"):
        bus.send_event(data, id=message_id)
    app.drain()
    assert sorted(first.bodies) == sorted(second.bodies) == [1, 2, 3]
    assert app.messages().duplicates == 2
    assert bus.count_backlog("depot") == 0


def test_identity_is_the_source_together_with_the_id(bus, depot):
    long_id = "x" * 500
    pairs = [
        ("a", "1"),
        ("b", "1"),
        ("a", "b1"),
        ("ab", "1"),
        ("a", f"{long_id}1"),
        ("a", f"{long_id}2"),
    ]
    for number, (source, message_id) in enumerate(pairs * 2):
        bus.send_event(b"%d" % number, source=source, id=message_id)
    assert sorted(depot.drain_bodies()) == list(range(len(pairs)))


def test_inbox_keeps_dedup_keys_for_thirty_days_of_being_connected(bus, create_system, url):
    depot = RecordingSubscriber(create_system("depot", url))
    clock = Clock(depot.app, url)

    def count_deliveries_after(*, disconnected=0, connected=0):
        clock.advance(disconnected)
        # Days of connection would take too many reports, so the stored total is advanced.
        store = depot.app._get_store()
        report = next(stored for stored in health.read_health(store) if stored.role == "receiving")
        advanced = replace(report, connected=report.connected + connected)
        store.write_entries(health.SECTION, {"depot receiving": json.encode(advanced).decode()})
        # Storing any message prunes the expired deduplication keys.
        bus.send_event(b'"other"', id=f"{disconnected} {connected}")
        depot.drain_bodies()
        bus.send_event(b'"same"', id="same")
        return depot.drain_bodies().count("same")

    depot.join_bus()
    assert count_deliveries_after() == 1
    assert count_deliveries_after(disconnected=90 * DAY) == 1
    assert count_deliveries_after(connected=29.9 * DAY) == 1
    assert count_deliveries_after(connected=0.2 * DAY) == 2


def test_only_time_spent_connected_is_counted(bus, create_system, monkeypatch):
    monkeypatch.setattr(health, "REPORT_INTERVAL", 0)
    depot = RecordingSubscriber(create_system("depot"))
    clock = Clock(depot.app, "sqlite")

    def get_connected_seconds_after(seconds, state):
        wait_for_connection_state(depot.app, "receiving", state)
        clock.advance(seconds)
        wait_until(
            lambda: (
                wait_for_connection_state(depot.app, "receiving", state).at == clock.now.timestamp()
            )
        )
        return wait_for_connection_state(depot.app, "receiving", state).connected

    with depot.app.worker():
        assert get_connected_seconds_after(20, "connected") == 20
        with bus.outage():
            assert get_connected_seconds_after(20, "down") == 20
        assert get_connected_seconds_after(5, "connected") == 25


@pytest.mark.stores("sqlite", "postgres")
def test_full_inbox_leaves_the_backlog_on_the_bus_until_there_is_capacity(
    bus, create_system, shop, orders, url
):
    depot, other = (
        RecordingSubscriber(create_system("depot", url)),
        RecordingSubscriber(create_system("other")),
    )
    depot.app.queue("record", capacity=20, overflow="reject")
    depot.app.pause("record")
    with depot.app.worker(), other.app.worker(), shop.worker():
        publish_numbers(orders, range(200), keys=10)
        other.wait_for_bodies(200)
        assert (
            '"record" is full' in wait_for_connection_state(depot.app, "receiving", "full").detail
        )
        # The messages that were prefetched wait in the overflow queue.
        wait_until(lambda: bus.count_backlog("depot") + depot.app.messages().waiting == 180)
        assert depot.app.messages().waiting <= INITIAL_PREFETCH_COUNT
        assert depot.app.messages().received == 20
        depot.app.resume("record")
        depot.wait_for_bodies(200)
    assert depot.group_by_key() == group_numbers_by_key(200, keys=10)


def test_drain_takes_a_whole_backlog_through_a_small_queue(shop, orders, depot):
    depot.app.queue("record", capacity=5)
    orders.publish_many(("order", number) for number in range(60))
    shop.drain()
    assert sorted(depot.drain_bodies()) == list(range(60))


def test_queue_that_sheds_does_not_pause_the_inbox(bus, shop, orders, depot):
    depot.app.queue("record", capacity=5, overflow="shed")
    depot.app.pause("record")
    orders.publish_many(("order", number) for number in range(60))
    shop.drain()
    depot.drain_bodies()
    assert (get_queue_status(depot.app, "record").shed, bus.count_backlog("depot")) == (55, 0)


def test_body_that_does_not_fit_the_subscriber_fails_only_that_delivery(bus, depot):
    @depot.app.exchange("orders").subscribe("#", queue="strict")
    def handle_number(number: int): ...

    bus.send_event(b'"text"', id="1")
    assert depot.drain_bodies() == ["text"]
    [delivery] = depot.app.jobs(queue="strict")
    assert (delivery.state, list_undecodable(depot.app)) == ("scheduled", [])
