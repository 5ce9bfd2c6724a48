"""Delivery on every transport when nothing fails."""

import json
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal

import pytest

import sendoff
from tests.bus.systems import (
    RecordingSubscriber,
    group_numbers_by_key,
    publish_numbers,
    wait_for_connection_state,
)
from tests.support.clock import Clock
from tests.support.waiting import wait_until


@dataclass
class Order:
    total: Decimal
    placed: datetime
    note: str


def test_message_arrives_typed_with_all_its_attributes(create_system, url):
    shop, calls = create_system("shop", url), []
    orders = shop.exchange("orders")

    @orders.subscribe("order.*")
    def ship(order: Order):
        calls.append((order, sendoff.current()))

    order = Order(Decimal("1.10"), datetime(2030, 1, 1, tzinfo=UTC), "é\0\n")
    headers = {"text": "é\0", "whole": 2**62, "real": 0.1, "yes": True, "nothing": None}
    orders.using(headers=headers, order_key="o:1").publish("order.é", order)
    shop.drain()
    [(received, job)] = calls
    assert (received, job.headers) == (order, headers)
    assert (job.routing_key, job.order_key, job.source) == ("order.é", "o:1", "shop")
    assert shop.messages().sent == 1


def test_each_system_gets_one_delivery_of_what_it_subscribes_to(create_system, shop, orders):
    logistics = RecordingSubscriber(create_system("logistics"), "order.eu.*", "*.eu.#").join_bus()
    fraud = RecordingSubscriber(create_system("fraud"), "order.*.large").join_bus()
    orders.publish_many(
        (key, key) for key in ("order.eu.large", "order.eu.small", "order.us.large")
    )
    shop.drain()
    assert logistics.drain_bodies() == ["order.eu.large", "order.eu.small"]
    assert fraud.drain_bodies() == ["order.eu.large", "order.us.large"]


def test_rolled_back_message_is_never_sent(shop, orders, depot, tmp_path):
    shop.status()
    with closing(sqlite3.connect(tmp_path / "shop.db")) as connection:
        orders.using(tx=connection).publish("order", "rolled back")
        connection.rollback()
        orders.using(tx=connection).publish("order", "committed")
        connection.commit()
    shop.drain()
    assert depot.drain_bodies() == ["committed"]


@pytest.mark.stores("sqlite", "postgres")
def test_keys_stay_in_order_with_two_workers_at_each_end(create_system, url):
    shop, depot = create_system("shop", url), RecordingSubscriber(create_system("depot", url))
    with depot.app.worker(), depot.app.worker(), shop.worker(), shop.worker():
        for start in range(0, 1200, 300):
            publish_numbers(shop.exchange("orders"), range(start, start + 300), keys=50)
        depot.wait_for_bodies(1200)
    assert depot.group_by_key() == group_numbers_by_key(1200, keys=50)


def test_messages_without_a_key_arrive_in_the_order_published(shop, orders, depot):
    depot.app.queue("record", concurrency=1)
    orders.publish_many(("order", number) for number in range(1500))
    shop.drain()
    assert depot.drain_bodies() == list(range(1500))


def test_ordered_exchange_is_one_key(shop, depot):
    shop.exchange("orders", ordered=True).publish_many(("order", number) for number in range(20))
    shop.drain()
    depot.drain_bodies()
    assert depot.group_by_key() == {"exchange:orders": list(range(20))}


def test_priority_and_expiry_travel_with_the_message(shop, orders, depot):
    depot.app.pause("record")
    deadline = datetime(2100, 1, 1, tzinfo=UTC)
    orders.using(priority=7, expires=deadline).publish("order", 1)
    shop.drain()
    depot.drain_bodies()
    [delivery] = depot.app.jobs()
    assert (delivery.priority, delivery.expires_at) == (7, deadline.timestamp())


def test_partition_key_travels_with_the_message(shop, orders, depot):
    depot.app.pause("record")
    orders.using(partition_key="acme", order_key="order:1").publish("order", 1)
    shop.drain()
    depot.drain_bodies()
    [delivery] = depot.app.jobs()
    assert (delivery.partition_key, delivery.order_key) == ("acme", "order:1")


def test_delayed_message_waits_in_the_outbox_and_an_expired_one_is_not_sent(shop, orders, depot):
    clock = Clock(shop, "sqlite")
    orders.using(expires=30).publish("order", "stale")
    orders.using(delay=120).publish("order", "delayed")
    clock.advance(60)
    shop.drain()
    assert (shop.messages().waiting, shop.messages().dead) == (1, 1)
    clock.advance(60)
    shop.drain()
    assert depot.drain_bodies() == ["delayed"]


def test_stopped_receiver_delays_no_other(bus, create_system, shop, orders, depot):
    running = RecordingSubscriber(create_system("running"))
    with running.app.worker(), shop.worker():
        publish_numbers(orders, range(300), keys=30)
        running.wait_for_bodies(300)
        wait_until(lambda: shop.messages().sent == 300)
    assert bus.count_backlog("depot") == 300
    depot.drain_bodies()
    assert depot.group_by_key() == running.group_by_key() == group_numbers_by_key(300, keys=30)


def test_message_that_matches_no_subscriber_is_kept_holds_no_key_and_can_be_replayed(
    create_system, shop, orders
):
    early = RecordingSubscriber(create_system("early"), "known").join_bus()
    orders.using(order_key="k").publish_many([("unknown", 1), ("known", 2)])
    shop.drain()
    assert (early.drain_bodies(), shop.messages().unroutable) == ([2], 1)
    late = RecordingSubscriber(create_system("late"), "unknown").join_bus()
    assert shop.replay() == 1
    shop.drain()
    assert (late.drain_bodies(), shop.messages().unroutable) == ([1], 0)


def test_exchange_may_drop_what_matches_no_subscriber(shop):
    shop.exchange("orders", unroutable="drop").publish("order", 1)
    shop.drain()
    assert shop.jobs() == []


# The second pattern is bound on a broker with the same routing key as "#.b.#".
@pytest.mark.parametrize("old_pattern", ["a.*", "#.#.#.b.#"])
def test_pruned_subscription_is_unbound_and_the_others_stay(
    create_system, shop, orders, old_pattern
):
    RecordingSubscriber(create_system("depot"), old_pattern, name="old").join_bus()
    depot = RecordingSubscriber(create_system("depot"), "#.b.#").join_bus()
    assert [subscription.binding.pattern for subscription in depot.app.prune()] == [old_pattern]
    orders.publish_many([("a.x", "old"), ("b", "new")])
    shop.drain()
    assert shop.messages().unroutable == 1
    assert depot.drain_bodies() == ["new"]


def test_running_worker_does_not_bind_a_pruned_subscription_again(
    create_system, shop, orders, monkeypatch
):
    RecordingSubscriber(create_system("depot"), "old", name="old").join_bus()
    depot = RecordingSubscriber(create_system("depot"), "new")
    with depot.app.worker(), shop.worker():
        depot.app.prune()
        monkeypatch.setattr("sendoff.bus.receiver.BIND_INTERVAL", 0)
        for count in (1, 2):
            orders.publish("new", count)
            depot.wait_for_bodies(count)
        orders.publish("old", 0)
        wait_until(lambda: shop.messages().unroutable == 1)


def test_each_side_shows_its_delivery_statuses_for_an_hour(create_system, url, tmp_path):
    shop = create_system("shop", url)
    clock = Clock(shop, url)
    orders = shop.exchange("orders")

    @orders.subscribe("#", queue="shipping")
    def ship(is_valid: bool):
        if not is_valid:
            raise sendoff.Permanent

    def get_status_counts():
        counts = shop.messages()
        return counts.waiting, counts.sent, counts.received, counts.applied, counts.dead

    orders.publish_many([("order", True), ("order", False)])
    assert get_status_counts() == (2, 0, 0, 0, 0)
    shop.pause("shipping")
    shop.drain()
    assert get_status_counts() == (0, 2, 2, 0, 0)
    shop.resume("shipping")
    shop.drain()
    clock.advance(3590)
    shop.drain()
    assert get_status_counts() == (0, 2, 0, 1, 1)
    clock.advance(20)
    shop.drain()
    assert get_status_counts() == (0, 0, 0, 0, 1)


def test_commands_show_one_id_at_both_ends(shop, orders, depot, project):
    orders.publish("order.eu", "x" * 2000)
    shop.drain()
    depot.drain_bodies()
    wait_for_connection_state(shop, "sending", "connected")

    def get_message_record(name):
        output = project.run_sendoff("jobs", "--json", "--url", f"sqlite:///{name}.db").stdout
        return json.loads(output)["jobs"][0]["message"]

    expected = {"exchange": "orders", "routing_key": "order.eu", "source": "shop"}
    expected["id"] = depot.jobs[0].message_id
    assert get_message_record("shop") == expected | {"passage": "sent"}
    assert get_message_record("depot") == expected | {"passage": "applied"}
    status = project.run_sendoff("status", "--url", "sqlite:///shop.db").stdout
    assert "0 waiting, 1 sent" in status
    assert "shop sending through" in status


def test_subscriber_that_has_joined_the_bus_still_receives_from_a_publisher_that_has_not(
    create_system, depot, tmp_path
):
    publisher = create_system("shop", f"sqlite:///{tmp_path}/depot.db", bus=None)
    publisher.exchange("orders").publish("order", 1)
    assert depot.drain_bodies() == [1]
