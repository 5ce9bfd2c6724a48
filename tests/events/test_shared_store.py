"""Apps that share a store keep their jobs, deliveries, keys and subscriptions apart."""

import sqlite3
from contextlib import closing

import psycopg
import pytest

import sendoff
from sendoff.monitoring import worker_info
from tests.monitoring.helpers import (
    running_worker,
    take_snapshot,
    wait_for_explanation,
    wait_for_finding,
)

UNNAMED_APP = """
    import sendoff

    app = sendoff.App()

    @app.exchange("orders").subscribe("#")
    def handle_order(number: int) -> None:
        print(__name__, number)
"""


@pytest.fixture
def create_app_with_task(create_app, calls):
    """Returns an App and its task. Every App's task has the same name."""

    def create(name, **options):
        app = create_app(name)

        @app.task(name="tasks.send", **options)
        def send(value: int) -> None:
            if value < 0:
                raise sendoff.Permanent
            calls[name].append(value)

        return app, send

    return create


def test_worker_runs_its_own_jobs_and_those_with_no_app(create_app_with_task, calls):
    (billing, send_billing), (forum, _) = (
        create_app_with_task("billing"),
        create_app_with_task("forum"),
    )
    unnamed, send_unnamed = create_app_with_task(None)
    send_billing.enqueue(1)
    send_billing.using(order_key="a").enqueue(2)
    unnamed.drain()
    send_unnamed.enqueue(3)
    forum.drain()
    assert calls == {"forum": [3]}
    billing.drain()
    assert sorted(calls["billing"]) == [1, 2]


def test_app_lists_and_changes_only_its_own_jobs(app, create_app_with_task):
    (billing, send), (forum, _) = create_app_with_task("billing"), create_app_with_task("forum")
    dead = send.enqueue(-1)
    billing.drain()
    pending = send.enqueue(1)
    assert (forum.jobs(), forum.jobs(dead.id), forum.jobs(state="dead")) == ([], [], [])
    assert (forum.retry(), forum.purge(all=True), forum.purge(dead.id)) == (0, 0, 0)
    assert (forum.cancel(task="tasks.send"), forum.cancel(pending.id)) == (0, 0)
    assert [job.app for job in app.jobs()] == ["billing", "billing"]
    assert (billing.cancel(all=True), billing.purge(all=True)) == (1, 1)


def test_job_with_no_app_is_cancelled_by_an_app_that_has_or_names_its_task(
    app, create_app_with_task
):
    forum, _ = create_app_with_task("forum")
    for name in "tasks.send", "tasks.invoice":
        app.task(lambda: None, name=name).enqueue()
    assert (forum.cancel(all=True), forum.cancel(queue="default")) == (1, 0)
    assert forum.cancel(task="tasks.invoice") == 1


def test_idempotency_key_belongs_to_its_app_unless_it_has_none(create_app_with_task):
    tasks = {name: create_app_with_task(name)[1] for name in ("billing", "forum", None)}

    def enqueue_all(key, *names):
        return [tasks[name].using(idempotency_key=key).enqueue(1).admission for name in names]

    assert enqueue_all("a", "billing", "forum") == ["accepted", "accepted"]
    assert enqueue_all("a", "billing", "forum", None) == ["duplicate"] * 3
    assert enqueue_all("b", None, "billing") == ["accepted", "duplicate"]


def test_cancel_frees_only_its_own_idempotency_key(create_app_with_task):
    tasks = [
        create_app_with_task(name)[1].using(idempotency_key="a") for name in ("billing", "forum")
    ]
    cancelled, _ = [task.enqueue(1) for task in tasks]
    assert cancelled.cancel()
    assert [task.enqueue(1).admission for task in tasks] == ["accepted", "duplicate"]


@pytest.mark.stores("postgres")
def test_sql_enqueue_names_an_app_and_gets_its_defaults(app, url, create_app_with_task):
    for name in "billing", "forum":
        named_app, _ = create_app_with_task(name, queue=name)
        config = named_app._state.build_worker_config(None, 0, drain=True)
        worker_info.store_task_info(named_app._get_store(), config.handlers, name)
    with psycopg.connect(url) as connection:
        for name in "billing", "forum":
            connection.execute("SELECT sendoff.enqueue('tasks.send', app => %s)", [name])
    assert [(job.app, job.queue) for job in app.jobs()] == [("billing",) * 2, ("forum",) * 2]


def test_each_app_gets_its_delivery_and_does_not_wait_for_the_other(create_app, calls):
    apps = {name: create_app(name) for name in ("billing", "forum")}

    def subscribe_app(name):
        orders = apps[name].exchange("orders")
        orders.subscribe("#", name="tasks.handle")(lambda body: calls[name].append(body))
        apps[name].drain()

    for name in apps:
        subscribe_app(name)
    apps["billing"].exchange("orders").using(order_key="a").publish_many([("a", 1), ("a", 2)])
    apps["forum"].drain()
    assert calls == {"forum": [1, 2]}
    apps["billing"].drain()
    assert calls["billing"] == [1, 2]


@pytest.mark.stores("sqlite")
def test_why_and_doctor_name_the_app_that_has_no_worker(app, create_app_with_task):
    (_, send), (forum, _) = create_app_with_task("billing"), create_app_with_task("forum")
    job = send.enqueue(1)
    with running_worker(forum):
        assert 'no live worker of App "billing"' in wait_for_explanation(app, job, "no-worker")
        assert 'name="billing"' in wait_for_finding(app, "unserved-app").remedy


@pytest.mark.parametrize("first_write", ["publish", "publish_many", "enqueue"])
def test_first_write_stores_subscriptions_and_reading_does_not(
    app, orders, subscribe_recorder, first_write
):
    subscribe_recorder(orders, "ship", "#")
    task = app.task(lambda: None, name="task")
    assert (app.status(), app.jobs(), take_snapshot(app).subscriptions) == ([], [], [])
    {
        "publish": lambda: orders.publish("key", 1),
        "publish_many": lambda: orders.publish_many([("key", 1)]),
        "enqueue": task.enqueue,
    }[first_write]()
    assert [subscription.destination.task for subscription in take_snapshot(app).subscriptions] == [
        "ship"
    ]


@pytest.mark.stores("sqlite", "postgres")
def test_subscriptions_are_stored_after_the_first_transaction_rolls_back(
    app, url, orders, subscribe_recorder
):
    subscribe_recorder(orders, "ship", "#")
    is_sqlite = url.startswith("sqlite")
    connection = (
        sqlite3.connect(url.removeprefix("sqlite:///")) if is_sqlite else psycopg.connect(url)
    )
    with closing(connection):
        for end_transaction in connection.rollback, connection.commit:
            connection.execute("CREATE TABLE IF NOT EXISTS orders (id integer)")
            connection.execute("INSERT INTO orders VALUES (1)")
            orders.using(tx=connection).publish("key", 1)
            end_transaction()
    assert [subscription.destination.task for subscription in take_snapshot(app).subscriptions] == [
        "ship"
    ]


@pytest.mark.stores("sqlite")
def test_unnamed_app_prunes_only_what_its_own_module_stored(app, url, project):
    project.use_store(url)
    for module in "billing", "shop":
        project.write_file(f"{module}.py", UNNAMED_APP)
        assert project.run_sendoff("routes", f"{module}:app", "--apply").returncode == 0
    project.write_file("shop.py", UNNAMED_APP.replace("handle_order", "ship_the_order"))
    assert "billing.handle_order" in project.run_sendoff("routes", "shop:app", "--prune").stderr
    tasks = [subscription.destination.task for subscription in take_snapshot(app).subscriptions]
    assert tasks == ["billing.handle_order", "shop.ship_the_order"]
    project.run_sendoff("routes", "shop:app", "--remove", "billing.handle_order")
    assert [subscription.destination.task for subscription in take_snapshot(app).subscriptions] == [
        "shop.ship_the_order"
    ]
