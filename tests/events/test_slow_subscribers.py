"""A slow or full subscriber delays no other, and keeps the order of each key."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

import sendoff
from sendoff.core.message import OUTBOX
from tests.support.waiting import get_queue_status, wait_until


def publish_numbers(exchange, numbers):
    exchange.publish_many(("key", number) for number in numbers)


@pytest.mark.parametrize("overflow", ["block", "reject"])
def test_only_the_deliveries_for_a_full_queue_wait(app, subscribe_recorder, calls, overflow):
    orders = app.exchange("orders", ordered=True)
    subscribe_recorder(orders, "fast", "#")
    subscribe_recorder(orders, "slow", "#", queue="slow")
    app.queue("slow", capacity=3, overflow=overflow)
    app.pause("slow")
    for numbers in range(10), range(10, 12):
        publish_numbers(orders, numbers)
        app.drain()
    assert calls == {"fast": [*range(12)]}
    assert app.messages() == sendoff.MessageStatus(waiting=9, received=3)
    assert {job.attempts for job in app.jobs()} == {0}

    app.resume("slow")
    publish_numbers(orders, [12])
    app.drain()
    assert (calls["slow"], app.jobs()) == ([*range(13)], [])


def test_shedding_queue_drops_only_its_own_deliveries(app, orders, subscribe_recorder, calls):
    subscribe_recorder(orders, "all", "#")
    subscribe_recorder(orders, "some", "#")
    app.queue("some", capacity=3, overflow="shed")
    publish_numbers(orders, range(10))
    app.drain()
    assert (sorted(calls["all"]), sorted(calls["some"])) == ([*range(10)], [0, 1, 2])
    assert (get_queue_status(app, "some").shed, app.jobs()) == (7, [])


def test_subscribers_that_share_a_queue_with_capacity_one_both_get_a_delivery(
    app, orders, subscribe_recorder, calls
):
    subscribe_recorder(orders, "one", "#", queue="shared")
    subscribe_recorder(orders, "other", "#", queue="shared")
    app.queue("shared", capacity=1)
    publish_numbers(orders, range(3))
    app.drain()
    assert calls == {"one": [0, 1, 2], "other": [0, 1, 2]}


def test_full_overflow_queue_holds_the_outbox_and_loses_nothing(
    app, orders, subscribe_recorder, calls
):
    subscribe_recorder(orders, "slow", "#")
    app.queue("slow", capacity=1)
    app.queue("sendoff:siding:for:slow", capacity=2)
    app.pause("slow")
    publish_numbers(orders, range(8))
    app.drain()
    assert get_queue_status(app, OUTBOX).waiting == 5
    app.resume("slow")
    app.drain()
    assert calls == {"slow": [*range(8)]}


def test_bounded_outbox_refuses_publishers_until_it_is_routed(app, orders, subscribe_recorder):
    subscribe_recorder(orders, "ship", "#")
    app.queue(OUTBOX, capacity=2, overflow="reject")
    publish_numbers(orders, range(2))
    with pytest.raises(sendoff.QueueFull):
        orders.publish("key", 2)
    app.drain()
    assert orders.publish("key", 2).admission == "accepted"


def test_dead_delivery_in_a_named_queue_holds_its_key_only_there(
    app, orders, subscribe_recorder, calls
):
    @orders.subscribe("#", queue="failing")
    def fail_first_event(event: str) -> None:
        if event == "a1":
            raise sendoff.Permanent("no")
        calls["failing"].append(event)

    subscribe_recorder(orders, "succeeding", "#")
    for event in "a1", "a2", "b1":
        orders.using(order_key=event[0]).publish("key", event)
    app.drain()
    assert (sorted(calls["succeeding"]), calls["failing"]) == (["a1", "a2", "b1"], ["b1"])
    app.purge(all=True)
    app.drain()
    assert calls["failing"] == ["b1", "a2"]


def test_exchange_is_one_key_if_the_publisher_or_the_subscriber_is_ordered(
    app, create_app, subscribe_recorder
):
    subscribe_recorder(app.exchange("ours", ordered=True), "first", "#")
    subscribe_recorder(app.exchange("theirs"), "second", "#")
    publisher = create_app()
    publisher.exchange("ours").using(order_key="own").publish("key", 1)
    publisher.exchange("theirs", ordered=True).using(order_key="own").publish("key", 2)
    app.drain(queues=["none"])
    assert sorted(job.order_key for job in app.jobs()) == ["exchange:ours", "exchange:theirs"]


def test_concurrent_workers_give_each_subscriber_each_key_once_and_in_order(
    app, create_app, subscribe_recorder, calls
):
    keys, numbers = "abcd", range(40)
    app.queue("bounded", capacity=7)
    app.status()

    def publish_key(key):
        keyed = app.exchange("orders").using(order_key=key)
        for start in numbers[::2]:
            keyed.publish_many((key, [key, number]) for number in (start, start + 1))

    with ExitStack() as workers, ThreadPoolExecutor() as producers:
        for worker_app in create_app(), create_app(), create_app():
            for name in "unbounded", "bounded":
                subscribe_recorder(worker_app.exchange("orders"), name, "*")
            workers.enter_context(worker_app.worker())
        list(producers.map(publish_key, keys))
        wait_until(lambda: not app.jobs(limit=1), timeout=90)
    expected = [[key, number] for key in keys for number in numbers]
    for name in "unbounded", "bounded":
        assert sorted(calls[name], key=lambda body: body[0]) == expected
