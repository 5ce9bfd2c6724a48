"""Subscriptions are stored under an App's name, and are removed only by pruning."""

import pytest

from tests.support.waiting import wait_until


@pytest.fixture
def deploy_app(create_app, subscribe_recorder):
    """Starts and stops a worker of an App whose one subscriber has these patterns."""

    def deploy_app(system, subscriber, *patterns, **options):
        version = create_app(system)
        subscribe_recorder(version.exchange("orders"), subscriber, *patterns, **options)
        version.drain()
        return version

    return deploy_app


def list_deliveries(app):
    return sorted((job.task, job.queue) for job in app.jobs())


def test_publisher_needs_no_subscriber_and_sees_each_new_one(app, orders, deploy_app, calls):
    logistics = deploy_app("logistics", "ship", "#")
    with app.worker():
        orders.publish("key", 1)
        wait_until(lambda: list_deliveries(app) == [("ship", "ship")])
        fraud = deploy_app("fraud", "screen", "#")
        orders.publish("key", 2)
        wait_until(lambda: not app.messages().waiting)
    logistics.drain()
    fraud.drain()
    assert (sorted(calls["ship"]), calls["screen"]) == ([1, 2], [2])


def test_new_version_only_adds_and_takes_old_bindings_to_its_queue(app, orders, deploy_app):
    deploy_app("shop", "gone", "old")
    deploy_app("shop", "ship", "old")
    deploy_app("shop", "ship", "new", queue="moved")
    orders.publish_many([("old", 1), ("new", 2)])
    app.drain()
    assert list_deliveries(app) == [("gone", "gone"), ("ship", "moved"), ("ship", "moved")]


def test_prune_removes_only_its_own_stale_bindings_and_leaves_their_deliveries(
    app, orders, deploy_app
):
    deploy_app("fraud", "screen", "old")
    deploy_app("shop", "gone", "old", "kept")
    latest = deploy_app("shop", "ship", "kept")
    orders.publish("old", 1)
    app.drain()
    pruned = [
        (subscription.destination.task, subscription.binding.pattern)
        for subscription in latest.prune()
    ]
    assert (pruned, latest.prune()) == ([("gone", "kept"), ("gone", "old")], [])

    orders.publish_many([("old", 2), ("kept", 3)])
    app.drain()
    assert [task for task, _ in list_deliveries(app)] == ["gone", "screen", "screen", "ship"]


def test_deliveries_in_a_overflow_queue_outlive_their_subscription(
    app, create_app, orders, deploy_app, calls
):
    old = deploy_app("shop", "gone", "#")
    app.queue("gone", capacity=1)
    orders.publish_many(("key", number) for number in range(3))
    app.drain()
    assert len(create_app("shop").prune()) == 1
    assert app.cancel(queue="gone") == 1
    app.drain()
    assert [(job.queue, job.state) for job in app.jobs(task="gone")] == [("gone", "ready")]
    old.drain()
    assert calls == {"gone": [1, 2]}


def test_one_function_subscribes_to_several_exchanges(app, orders, calls):
    @orders.subscribe("a", queue="audit")
    @app.exchange("news", type="fanout").subscribe(priority=3)
    def audit(body: int) -> None:
        calls["audit"].append(body)

    orders.publish("a", 1)
    app.exchange("news", type="fanout").publish(2)
    app.drain(queues=["none"])
    assert [(job.queue, job.priority) for job in app.jobs()] == [("audit", 3)] * 2
    app.drain()
    assert sorted(calls["audit"]) == [1, 2]
