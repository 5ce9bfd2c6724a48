"""An order key holds across an App's subscribers, and across changes of their topology."""

import random
import threading
from contextlib import ExitStack

import pytest

import sendoff
from tests.support.waiting import get_queue_status, wait_until

CHANGES = ("created", "changed", "cancelled")


@pytest.fixture
def calls():
    return []


@pytest.fixture
def deploy_archive(create_app, calls):
    """Returns a new version of one App, with a subscriber for each of `changes`."""

    def deploy(changes=CHANGES, ordered=False, **options_by_change):
        app = create_app("archive")
        documents = app.exchange("documents", ordered=ordered)
        for change in changes:
            options = {"name": change} | options_by_change.get(change, {})
            documents.subscribe(change, **options)(lambda body: calls.append(body))
        return app, documents

    return deploy


def publish_changes(documents, key, changes=CHANGES):
    documents.using(order_key=key).publish_many((change, f"{key} {change}") for change in changes)


def route_messages(app):
    app.drain(queues=["none"])


def test_key_waits_for_another_subscriber_and_other_messages_do_not(deploy_archive, calls):
    app, documents = deploy_archive()
    app.pause("created")
    publish_changes(documents, "a")
    publish_changes(documents, "b", ["cancelled", "changed"])
    app.drain()
    documents.publish("changed", "unkeyed")
    app.drain()
    assert calls == ["b cancelled", "b changed", "unkeyed"]
    first, second, third = app.jobs()
    assert [job.queue for job in (first, second, third)] == list(CHANGES)
    assert (first.blocked_by, second.blocked_by, third.blocked_by) == (None, first.id, first.id)

    app.resume("created")
    app.drain()
    assert calls[3:] == [f"a {change}" for change in CHANGES]


def test_subscriber_with_a_named_queue_is_not_blocked(deploy_archive, calls):
    app, documents = deploy_archive(created={"queue": "created"})
    app.pause("created")
    publish_changes(documents, "a")
    app.drain()
    assert calls == ["a changed", "a cancelled"]


def test_subscribers_of_one_message_finish_before_the_next_message(app):
    calls, orders = [], app.exchange("orders", ordered=True)
    for name in "first", "second":
        orders.subscribe("#", name=name)(lambda body: calls.append(body))
    orders.publish_many(("key", number) for number in range(4))
    app.drain()
    assert calls == [0, 0, 1, 1, 2, 2, 3, 3]


@pytest.mark.parametrize("outcome", ["purge", "retry", "continue", "keep", "cancel", "expire"])
def test_every_outcome_of_a_delivery_unblocks_the_other_subscribers(app, clock, calls, outcome):
    documents = app.exchange("documents")
    errors = [sendoff.Permanent()] if outcome in ("purge", "retry", "continue") else []
    options = {"continue": {"on_dead": "continue"}, "keep": {"keep": 60}}.get(outcome, {})

    @documents.subscribe("created", name="created", **options)
    def handle_created(body: str) -> None:
        if errors:
            raise errors.pop()

    documents.subscribe("changed", name="changed")(lambda body: calls.append(body))
    documents.using(order_key="a", expires=60).publish("created", "created")
    documents.using(order_key="a").publish("changed", "changed")
    app.drain(queues=["changed"])
    assert calls == []
    if outcome == "cancel":
        assert app.cancel(task="created") == 1
    elif outcome == "expire":
        clock.advance(61)
    app.drain()
    if outcome in ("purge", "retry"):
        assert calls == []
        assert getattr(app, outcome)(task="created") == 1
        app.drain()
    assert calls == ["changed"]


def test_full_queue_does_not_let_another_subscriber_overtake(deploy_archive, calls):
    app, documents = deploy_archive()
    app.queue("created", capacity=1)
    app.pause("created")
    for key in "abc":
        publish_changes(documents, key)
        app.drain()
    assert (calls, get_queue_status(app, "created").waiting) == ([], 1)
    app.resume("created")
    app.drain()
    assert sorted(calls, key=lambda body: body[0]) == [
        f"{key} {change}" for key in "abc" for change in CHANGES
    ]


@pytest.mark.parametrize("capacity", [100, 1])
@pytest.mark.parametrize(
    ("old_options", "new_options"),
    [({}, {"queue": "new"}), ({"queue": "old"}, {}), ({"queue": "old"}, {"queue": "new"})],
)
def test_key_keeps_its_order_when_a_subscriber_changes_queue(
    deploy_archive, calls, old_options, new_options, capacity
):
    old_queue = old_options.get("queue", "changed")
    old_app, documents = deploy_archive(changed=old_options)
    old_app.queue(old_queue, capacity=capacity)
    old_app.pause(old_queue)
    documents.using(order_key="a").publish_many(("changed", number) for number in range(3))
    old_app.drain()
    new_app, documents = deploy_archive(changed=new_options)
    documents.using(order_key="a").publish_many(("changed", number) for number in range(3, 6))
    new_app.drain()
    assert calls == []
    new_app.resume(old_queue)
    new_app.drain()
    assert calls == list(range(6))


@pytest.mark.parametrize("was_ordered", [False, True])
def test_key_keeps_its_order_when_its_exchange_changes_ordered(deploy_archive, calls, was_ordered):
    old_app, documents = deploy_archive(ordered=was_ordered)
    old_app.pause("created")
    publish_changes(documents, "a", ["created", "changed"])
    route_messages(old_app)
    new_app, documents = deploy_archive(ordered=not was_ordered)
    publish_changes(documents, "a", ["cancelled"])
    new_app.drain()
    assert calls == []
    new_app.resume("created")
    new_app.drain()
    assert calls == [f"a {change}" for change in CHANGES]


def test_later_messages_wait_for_a_pruned_subscriber(deploy_archive, calls):
    old_app, documents = deploy_archive()
    publish_changes(documents, "a", ["created"])
    route_messages(old_app)
    new_app, documents = deploy_archive(["changed"])
    new_app.prune()
    publish_changes(documents, "a", ["changed"])
    new_app.drain()
    assert calls == []
    assert new_app.cancel(task="created") == 1
    new_app.drain()
    assert calls == ["a changed"]


@pytest.mark.stores("sqlite", "postgres")
def test_concurrent_workers_handle_each_key_in_order_and_one_at_a_time(create_app):
    keys, message_count = "abcd", 30
    calls, overlaps = [], []
    locks = {key: threading.Lock() for key in keys}

    def handle_message(body):
        if locks[body[0]].acquire(blocking=False):
            calls.append(body)
            locks[body[0]].release()
        else:
            overlaps.append(body)

    changes = random.Random(1).choices(CHANGES, k=message_count)
    with ExitStack() as workers:
        for change in CHANGES:
            app = create_app("archive")
            documents = app.exchange("documents")
            for pattern in CHANGES:
                documents.subscribe(pattern, name=pattern)(lambda body: handle_message(body))
            workers.enter_context(app.worker(queues=[change]))
        for number, change in enumerate(changes):
            for key in keys:
                documents.using(order_key=key).publish(change, [key, number])
        wait_until(lambda: not app.jobs(limit=1), timeout=90)
    expected = [[key, number] for key in keys for number in range(message_count)]
    assert (sorted(calls, key=lambda body: body[0]), overlaps) == (expected, [])
