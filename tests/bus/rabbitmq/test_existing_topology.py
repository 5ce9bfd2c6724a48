"""`declare=False`, and `consume` of a queue that another program declared."""

from contextlib import closing
from typing import Any

import pika
import pytest

import sendoff
from tests.bus.systems import wait_for_connection_state
from tests.support.waiting import wait_until


def declare_legacy_queue(bus, name="legacy.orders", **arguments):
    with bus.open_channel() as channel:
        channel.exchange_declare("orders", "topic", durable=True)
        channel.queue_declare(name, durable=True, arguments=arguments)
        channel.queue_bind(name, "orders", "#")


def count_queue(bus, name):
    with bus.open_channel() as channel:
        result = channel.queue_declare(name, passive=True).method
        return result.message_count, result.consumer_count


def consume_bodies(app, calls, queue="legacy.orders", **options):
    @app.consume(queue, name=f"handle {queue}", **options)
    async def record_body(body: Any):
        calls.append(body)

    return app


def test_undeclared_exchange_is_never_created_and_is_used_once_it_exists(
    bus, shop, create_system, calls, monkeypatch
):
    monkeypatch.setattr("sendoff.bus.receiver.BIND_RETRY_INTERVAL", 0.1)
    depot, name = create_system("depot"), "Legacy.Contracts:Order"
    depot.exchange(name, declare=False).subscribe("#", name="ship")(lambda body: calls.append(body))
    shop.exchange(name, declare=False).publish("order", 1)
    with depot.worker():
        assert "no exchange" in wait_for_connection_state(depot, "receiving", "unbound").detail
        shop.drain()
        assert "no exchange" in wait_for_connection_state(shop, "sending", "refused").detail
        with bus.open_channel() as channel:
            channel.exchange_declare(name, "topic", durable=False)
        wait_for_connection_state(depot, "receiving", "connected")
        shop.drain()
        assert wait_until(lambda: calls) == [1]


def test_default_exchange_publishes_to_an_existing_queue(bus, shop, create_system, calls):
    declare_legacy_queue(bus)
    default_exchange = shop.exchange("", type="direct", declare=False)
    default_exchange.publish("legacy.orders", 1)
    default_exchange.publish("missing.queue", 2)
    shop.drain()
    consume_bodies(create_system("depot"), calls).drain()
    assert (calls, shop.messages().unroutable) == ([1], 1)


@pytest.mark.parametrize("queue_type", ["classic", "quorum"])
def test_consume_needs_only_read_permission_and_declares_nothing(bus, create_system, queue_type):
    declare_legacy_queue(bus, **{"x-queue-type": queue_type, "x-max-length": 100})
    bus.publish(b"<order/>", key="order.eu", content_type="text/xml", message_id="1")
    bus.publish(b"<order/>", key="order.eu", content_type="text/xml", message_id="1")
    bus.set_permissions(configure="^$", write="^$", read="^legacy.orders$")
    depot, received = create_system("depot"), []

    @depot.consume("legacy.orders", name="ship")
    def ship(body: str):
        received.append((body, sendoff.current().exchange, sendoff.current().routing_key))

    depot.drain()
    assert received == [("<order/>", "orders", "order.eu")]
    assert depot.messages().duplicates == 1
    assert {link.state for link in depot.messages().links} == {"connected"}
    bus.set_permissions()
    wait_until(lambda: count_queue(bus, "legacy.orders") == (0, 0))
    with pytest.raises(pika.exceptions.ChannelClosedByBroker):
        count_queue(bus, "sendoff.depot")


def test_each_queue_and_subscriber_gets_its_own_delivery_of_one_message(bus, create_system, calls):
    depot = create_system("depot")
    for queue in ("legacy.orders", "legacy.audit"):
        declare_legacy_queue(bus, queue)
        consume_bodies(depot, calls, queue)
    depot.exchange("orders").subscribe("#", name="ship")(lambda body: calls.append(-body))
    depot.drain()
    bus.publish(b"1", message_id="1")
    depot.drain()
    assert sorted(calls) == [-1, 1, 1]


def test_two_workers_keep_the_order_of_a_queue_that_allows_several_consumers(
    bus, create_system, calls
):
    declare_legacy_queue(bus)
    first, second = (consume_bodies(create_system("depot"), calls, ordered=True) for _ in range(2))
    with first.worker(), second.worker():
        bus.publish_all([("order", str(number), {}) for number in range(200)])
        wait_until(lambda: len(calls) == 200)
    assert calls == list(range(200))


def test_missing_queue_is_reported_and_pruning_removes_its_report(bus, create_system, calls):
    depot = consume_bodies(create_system("depot"), calls)
    depot.drain()
    health = wait_for_connection_state(depot, "receiving", "down")
    assert 'from queue "legacy.orders"' in health.summary and "no queue" in health.detail
    assert len(create_system("depot").prune()) == 1
    assert [link.role for link in depot.messages().links] == ["sending"]


def test_invalid_use_is_refused():
    with closing(sendoff.App("memory://", name="depot", bus="http://:token@127.0.0.1:1")) as app:
        with pytest.raises(sendoff.ConfigurationError, match="ASCII"):
            app.consume("büro")
        with pytest.raises(sendoff.ConfigurationError, match="consume"):
            app.exchange("", type="direct", declare=False).subscribe("legacy.orders")
        register = app.consume("legacy.orders")
        with pytest.raises(sendoff.ConfigurationError, match="decorator"):
            app.drain()
        register(consume_nothing)
        with pytest.raises(sendoff.ConfigurationError, match="needs RabbitMQ"):
            app.drain()


def consume_nothing(body: int):
    raise AssertionError(body)
