"""The bus, the network or a worker fails, on every transport."""

import signal
import sqlite3
from contextlib import closing

import pytest

from harness import Proxy
from tests.bus.systems import (
    RecordingSubscriber,
    group_numbers_by_key,
    publish_numbers,
    wait_for_connection_state,
)
from tests.support.clock import Clock
from tests.support.waiting import wait_until

SERVICE = """
    import signal, sys
    import sendoff
    from sendoff.bus import sender

    sender.LEASE_DURATION = 1  # The next sender waits this long.
    name, bus = sys.argv[1:]
    app = sendoff.App(f"sqlite:///{name}.db", name=name, bus=bus)
    if name == "depot":
        app.exchange("orders").subscribe("#", name="record", queue="record")(lambda body: None)
    with app.worker():
        signal.pause()
"""


def test_outage_counts_no_attempts_and_never_fails_publish(bus, shop, orders, depot, caplog):
    clock = Clock(shop, "sqlite")
    with depot.app.worker(), shop.worker():
        with bus.outage():
            wait_for_connection_state(depot.app, "receiving", "down")
            wait_for_connection_state(shop, "sending", "down")
            publish_numbers(orders, range(50), keys=5)
            clock.advance(365 * 86400)
            assert {(job.state, job.attempts) for job in shop.jobs()} == {("waiting", 0)}
        depot.wait_for_bodies(50)
        wait_for_connection_state(shop, "sending", "connected")
    assert depot.group_by_key() == group_numbers_by_key(50, keys=5)
    # One line from each of the three connections, regardless of the number of attempts.
    assert [": down" in line for line in caplog.messages if "through" in line] == [True] * 3
    assert {record.name for record in caplog.records} == {"sendoff"}


def test_drain_with_the_bus_down_runs_local_jobs_and_returns(bus, depot):
    calls = []
    depot.app.task(lambda: calls.append(True), name="local").enqueue()
    depot.app.exchange("orders").publish("order", 1)
    with bus.outage():
        assert depot.drain_bodies() == []
    assert (calls, depot.app.messages().waiting) == ([True], 1)
    assert depot.drain_bodies() == [1]


def test_killed_bus_loses_nothing_and_keeps_keys_in_order(bus, create_system, shop, orders, depot):
    stopped = RecordingSubscriber(create_system("stopped")).join_bus()
    publish_numbers(orders, range(2000), keys=20)
    with depot.app.worker(), shop.worker():
        depot.wait_for_bodies(100)
        bus.crash()
        depot.wait_for_bodies(2000)
        wait_until(lambda: shop.messages().sent == 2000)
    stopped.drain_bodies()
    assert depot.group_by_key() == stopped.group_by_key() == group_numbers_by_key(2000, keys=20)


def test_broken_connections_repeat_nothing_and_reorder_nothing(bus, create_system):
    with Proxy(bus.port) as proxy:
        shop = create_system("shop", bus=proxy.get_proxied_url(bus.get_url("shop")))
        depot = RecordingSubscriber(
            create_system("depot", bus=proxy.get_proxied_url(bus.get_url("depot")))
        )
        with depot.app.worker(), shop.worker():
            # The bus stores this message, and the sender never receives the confirm.
            reply_dropped = proxy.cut_reply_to(b"1234")
            for start in range(0, 1500, 500):
                publish_numbers(shop.exchange("orders"), range(start, start + 500), keys=50)
                depot.wait_for_bodies(start + 50)
                proxy.cut()
            depot.wait_for_bodies(1500)
            wait_until(lambda: shop.messages().sent == 1500)
        depot.drain_bodies()
    assert reply_dropped.is_set()
    assert depot.group_by_key() == group_numbers_by_key(1500, keys=50)


def test_outbox_keeps_what_the_bus_has_not_confirmed_and_shutdown_does_not_wait(
    bus, create_system, depot
):
    with Proxy(bus.port) as proxy:
        shop = create_system("shop", bus=proxy.get_proxied_url(bus.get_url("shop")))
        orders = shop.exchange("orders")
        with shop.worker():
            orders.publish("order", 1)
            wait_until(lambda: shop.messages().sent == 1)
            proxy.silence()
            orders.publish("order", 2)
        assert shop.messages().waiting == 1
        shop.drain()
    assert depot.drain_bodies() == [1, 2]


def test_inbox_acknowledges_nothing_that_it_could_not_store(bus, depot, tmp_path):
    with closing(sqlite3.connect(tmp_path / "depot.db", autocommit=True)) as database:
        database.execute(
            "CREATE TRIGGER broken BEFORE INSERT ON sendoff_inbox_dedup_keys "
            "BEGIN INSERT INTO missing VALUES (1); END"
        )
        bus.send_event(b"1", id="1")
        with depot.app.worker():
            bus.send_event(b"2", id="2")
        wait_until(lambda: bus.count_backlog("depot") == 2)
        database.execute("DROP TRIGGER broken")
    assert depot.drain_bodies() == [1, 2]


@pytest.mark.parametrize("killed_system", ["shop", "depot"])
def test_worker_killed_mid_stream_loses_and_repeats_nothing(
    bus, shop, orders, depot, project, killed_system
):
    def count_processed():
        return shop.messages().sent if killed_system == "shop" else depot.app.messages().received

    depot.app.pause("record")
    publish_numbers(orders, range(2000), keys=20)
    if killed_system == "depot":
        shop.drain()
    worker = project.start_python(
        project.write_file("service.py", SERVICE), killed_system, bus.get_url(killed_system)
    )
    wait_until(count_processed)
    worker.signal_group(signal.SIGKILL)
    depot.app.resume("record")
    with depot.app.worker(), shop.worker():
        depot.wait_for_bodies(2000)
        wait_until(lambda: shop.messages().sent == 2000 and not bus.count_backlog("depot"))
    assert depot.group_by_key() == group_numbers_by_key(2000, keys=20)
