"""A message reaches each subscriber that matches, once."""

import asyncio
from dataclasses import dataclass
from decimal import Decimal

import pytest

import sendoff
from sendoff.core.job import InsertBatch, JobAttributes
from sendoff.core.message import OUTBOX, WHOLE_QUEUE_KEY
from tests.stores.database import atransaction, transaction
from tests.support.waiting import wait_until


@dataclass
class Order:
    id: int
    total: Decimal


def test_each_type_of_exchange_routes_by_its_rule(app, subscribe_recorder, calls):
    direct, topic, fanout, headers = (
        app.exchange(exchange_type, type=exchange_type)
        for exchange_type in ("direct", "topic", "fanout", "headers")
    )
    subscribe_recorder(direct, "exact", "a.*", "b")
    subscribe_recorder(topic, "twice", "a.*", "#.x")
    subscribe_recorder(fanout, "everything")
    subscribe_recorder(headers, "all", headers={"zone": "eu", "size": 1})
    subscribe_recorder(headers, "any", headers={"zone": "eu", "rush": None}, match="any")
    for exchange in direct, topic, fanout:
        exchange.publish_many((key, key) for key in ("a.x", "b"))
    for number, table in enumerate([{"zone": "eu", "size": 1}, {"rush": False}, {"size": 1}]):
        headers.using(headers=table).publish(number)
    app.drain()
    assert {name: sorted(bodies) for name, bodies in calls.items()} == {
        "exact": ["b"],
        "twice": ["a.x"],
        "everything": ["a.x", "b"],
        "all": [0],
        "any": [0, 1],
    }
    assert app.messages() == sendoff.MessageStatus(unroutable=3)


def test_each_subscriber_decodes_the_body_by_its_own_annotation(
    app, orders, subscribe_recorder, calls
):
    @orders.subscribe("order.#", queue="logistics")
    async def ship(order: Order) -> None:
        job = sendoff.current()
        calls["ship"] = [
            order,
            job.exchange,
            job.routing_key,
            job.headers,
            job.order_key,
            job.queue,
        ]

    subscribe_recorder(orders, "plain", "#")
    options = {"headers": {"trace": "a\0b"}, "order_key": "order:1"}
    asyncio.run(orders.using(**options).apublish("order.é", Order(1, Decimal("9.50"))))
    app.drain()
    assert calls == {
        "ship": [Order(1, Decimal("9.50")), "orders", "order.é", *options.values(), "logistics"],
        "plain": [{"id": 1, "total": "9.50"}],
    }


def test_each_delivery_has_its_own_retries_and_dead_letter(
    app, clock, orders, subscribe_recorder, calls
):
    @orders.subscribe("#", retry=sendoff.Retry(attempts=2))
    def fail_always(order: str) -> None:
        raise ValueError(order)

    subscribe_recorder(orders, "succeeding", "#")
    orders.publish("key", "not an order")
    for _ in range(2):
        app.drain()
        clock.advance(10)
    [dead] = app.jobs()
    assert (dead.state, dead.attempts, dead.queue) == ("dead", 2, dead.task)
    assert "not an order" in dead.payload
    assert (calls, app.messages().dead) == ({"succeeding": ["not an order"]}, 1)


@pytest.mark.stores("sqlite", "postgres")
def test_message_commits_or_rolls_back_with_its_transaction(app, url, subscribe_recorder, calls):
    orders = app.exchange("orders", ordered=True)
    subscribe_recorder(orders, "ship", "#")

    async def publish_async():
        async with atransaction(url) as tx:
            await orders.using(tx=tx).apublish("key", 0)
            await tx.rollback()
            await orders.using(tx=tx).apublish("key", 4)
            await orders.apublish_many([("key", 5)], tx=tx)

    with transaction(url) as tx:
        orders.using(tx=tx).publish("key", 0)
        orders.using(tx=tx).publish_many([("key", 0)])
        orders.publish_many([("key", 0)], tx=tx)
        tx.rollback()
        orders.using(tx=tx).publish("key", 1)
        orders.publish_many([("key", 2), orders.using(priority=5).message("key", 3)], tx=tx)
    asyncio.run(publish_async())
    app.drain()
    assert calls == {"ship": [1, 2, 3, 4, 5]}


@pytest.mark.stores("postgres")
def test_open_transaction_blocks_no_other_message(app, url, orders, subscribe_recorder, calls):
    subscribe_recorder(orders, "ship", "#")
    with transaction(url) as tx:
        orders.using(tx=tx).publish("key", "slow")
        orders.publish("key", "fast")
        app.drain()
        assert calls == {"ship": ["fast"]}
    app.drain()
    assert calls == {"ship": ["fast", "slow"]}


def test_drain_follows_a_chain_of_messages(app, orders, calls):
    @orders.subscribe("#")
    def count_down(number: int) -> None:
        calls["count"].append(number)
        if number:
            orders.publish("key", number - 1)

    orders.publish("key", 3)
    app.drain()
    assert (calls["count"], app.jobs()) == ([3, 2, 1, 0], [])


def test_idempotency_key_gives_one_message_on_each_exchange(app, orders, subscribe_recorder, calls):
    subscribe_recorder(orders, "ship", "#")
    first = orders.using(idempotency_key="once").publish("key", 1)
    app.drain()
    second = orders.using(idempotency_key="once").publish("key", 2)
    other_exchange = app.exchange("other").using(idempotency_key="once").publish("key", 3)
    app.drain()
    assert (second.admission, second.id, other_exchange.admission) == (
        "duplicate",
        first.id,
        "accepted",
    )
    assert calls == {"ship": [1]}


def test_message_can_be_cancelled_until_it_is_routed(app, orders, subscribe_recorder, calls):
    subscribe_recorder(orders, "ship", "#")
    early, late = orders.publish_many([("key", 1), ("key", 2)])
    assert early.cancel()
    app.drain()
    assert (late.cancel(), calls) == (False, {"ship": [2]})
    with pytest.raises(sendoff.NoResult):
        late.result()


def test_delayed_message_goes_to_subscribers_added_before_it_is_due(
    app, clock, orders, subscribe_recorder, calls
):
    subscribe_recorder(orders, "early", "#")
    orders.using(delay=60, order_key="key").publish("key", "later")
    orders.using(order_key="key").publish("key", "now")
    app.drain()
    assert (calls, app.messages().waiting) == ({"early": ["now"]}, 1)
    subscribe_recorder(orders, "late", "#")
    with app.worker():
        clock.advance(60)
        wait_until(lambda: calls == {"early": ["now", "later"], "late": ["later"]})


@pytest.mark.parametrize("waiting_queue", [OUTBOX, "ship", "sendoff:siding:for:ship"])
def test_message_expires_wherever_it_waits(
    app, clock, orders, subscribe_recorder, calls, waiting_queue
):
    subscribe_recorder(orders, "ship", "#")
    app.queue("ship", capacity=1 if "siding" in waiting_queue else None)
    app.pause(paused := OUTBOX if waiting_queue == OUTBOX else "ship")
    keyed = orders.using(order_key="key")
    orders.publish_many(keyed.using(expires=60 if n == 2 else 99).message("", n) for n in (1, 2, 3))
    app.drain()
    clock.advance(61)
    app.resume(paused)
    app.drain()
    [dead] = app.jobs()
    assert (calls, dead.state, dead.queue) == ({"ship": [1, 3]}, "dead", waiting_queue)
    assert app.retry() == 1
    app.drain()
    assert calls == {"ship": [1, 3, 2]}


def test_scheduled_message_is_published_once_per_run(
    app, store, clock, create_app, subscribe_recorder, calls
):
    # SQLite's test clock reaches only the first App.
    versions = [app] if store == "sqlite" else [app, create_app()]
    for version in versions:
        subscribe_recorder(orders := version.exchange("orders"), "report", "daily")
        version.cron("0 6 * * *", orders.message("daily", "tick"))
    for _ in range(3):
        for version in versions:
            version.drain()
        clock.advance(86400)
    assert calls == {"report": ["tick", "tick"]}


def test_priority_of_a_message_replaces_the_subscribers(app, orders, subscribe_recorder):
    subscribe_recorder(orders, "ship", "#", priority=5)
    app.pause("ship")
    orders.publish("key", 1)
    orders.using(priority=0).publish("key", 2)
    app.drain()
    assert [job.priority for job in app.jobs()] == [5, 0]


def test_unroutable_message_holds_no_key_and_can_be_replayed(
    app, subscribe_recorder, calls, caplog
):
    orders = app.exchange("orders", ordered=True)
    subscribe_recorder(orders, "ship", "known")
    orders.publish_many([("new", 1), ("known", 2), ("new", 3), ("never", 4)])
    app.drain()
    assert (calls, app.messages().unroutable) == ({"ship": [2]}, 3)
    assert not any(queue.held_keys for queue in app.status())
    assert 'no subscriber of exchange "orders" matches "new"' in caplog.text

    subscribe_recorder(orders, "audit", "new")
    assert app.replay() == 3
    app.drain()
    assert (calls, app.messages().unroutable) == ({"ship": [2], "audit": [1, 3]}, 1)


def test_exchange_may_drop_what_matches_no_subscriber(app):
    app.exchange("orders", unroutable="drop").publish("key", 1)
    app.drain()
    assert app.jobs() == []


def test_row_in_the_outbox_that_is_no_message_stops_nothing(app, orders, subscribe_recorder, calls):
    subscribe_recorder(orders, "ship", "#")
    app._get_store().insert_jobs(
        [InsertBatch(JobAttributes("stray", OUTBOX, order_key=WHOLE_QUEUE_KEY), ["{}"])]
    )
    orders.publish("key", 1)
    app.drain()
    [dead] = app.jobs(state="dead")
    assert calls == {"ship": [1]}
    assert "not a message" in dead.failures[0].error
