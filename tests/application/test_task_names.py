"""Aliases of renamed tasks, and enqueues by name from code that cannot import a task."""

import asyncio
import sqlite3
from contextlib import closing
from uuid import UUID, uuid4

import pytest

import sendoff
from sendoff.core.job import InsertBatch, JobAttributes

durable = pytest.mark.stores("sqlite", "postgres")
in_memory = pytest.mark.stores("memory")


@pytest.fixture
def create_app(url):
    apps = []

    def create_app(name=None):
        apps.append(sendoff.App(url, name=name))
        return apps[-1]

    yield create_app
    for app in apps:
        app.close()


def define_send_invoice(app, **options):
    @app.task(name="invoices.send", keep=60, **options)
    def send_invoice(account: UUID) -> str:
        return f"{app.name} {account.hex}"

    return send_invoice


@durable
def test_jobs_of_an_alias_run_in_their_old_queue_and_key_order(app, create_app, calls):
    old_task = create_app().task(lambda label: None, name="billing.send", queue="billing", keep=60)
    old_handle = old_task.using(order_key="a").enqueue("old")

    @app.task(name="invoices.send", aliases=["billing.send"], keep=60)
    def send_invoice(label: str) -> str:
        calls.append(label)
        return label

    send_invoice.using(order_key="a", queue="billing").enqueue("new")
    assert [job.task for job in app.jobs()] == ["billing.send", "invoices.send"]
    app.drain()
    assert calls == ["old", "new"]
    assert send_invoice.handle(old_handle.id).result(0) == "old"


@in_memory
def test_failure_callback_runs_for_a_job_of_an_alias(app, calls):
    charge = app.task(lambda: 1 / 0, name="new", aliases=["old"], retry=sendoff.Retry(attempts=1))
    charge.on_failure(name="refund")(lambda failed: calls.append(failed.task))
    app._state.store.prepare()
    app._state.store.insert_jobs([InsertBatch(JobAttributes("old", "default"), ["{}"])])
    app.drain()
    assert calls == ["old"]


@in_memory
def test_app_handle_reads_the_typed_result_of_any_task(app):
    @app.task(keep=60)
    def create_id() -> UUID:
        return UUID(int=7)

    handle = app.handle(create_id.enqueue().id)
    assert handle.get_state() == "ready"
    app.drain()
    assert handle.result(0) == UUID(int=7)
    with pytest.raises(sendoff.NoResult, match="job 99 of any task is not stored"):
        app.handle(99).result()


@in_memory
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "old"}, '"old" is a name or an alias of both'),
        ({"name": "other", "aliases": ["old"]}, '"old" is a name or an alias of both'),
        ({"name": "other", "aliases": ["new"]}, '"new" is a name or an alias of both'),
        ({"name": "other", "aliases": "older"}, "pass a list of names"),
    ],
)
def test_conflicting_or_invalid_aliases_are_refused(app, options, message):
    app.task(lambda: None, name="new", aliases=["old"])
    with pytest.raises(sendoff.ConfigurationError, match=message):
        app.task(lambda: None, **options)


@in_memory
def test_subscriber_cannot_have_aliases(app):
    with pytest.raises(sendoff.ConfigurationError, match="keep its earlier name with name="):
        app.exchange("orders").subscribe("#", name="new", aliases=["old"])(lambda body: None)


@durable
def test_enqueue_by_name_uses_the_defaults_that_a_worker_has_stored(create_app):
    billing, web, account = create_app("billing"), create_app("web"), uuid4()
    send_invoice = define_send_invoice(billing, queue="invoices", priority=3)
    billing.drain()
    handle = web.enqueue_by_name("invoices.send", {"account": account}, idempotency_key="a")
    assert send_invoice.using(idempotency_key="a").enqueue(account).admission == "duplicate"
    assert [(job.queue, job.priority) for job in billing.jobs()] == [("invoices", 3)]
    billing.drain()
    assert handle.result(0) == f"billing {account.hex}"


@durable
def test_job_of_a_task_that_no_worker_has_declared_waits_for_one(create_app, caplog):
    account = uuid4()
    handle = asyncio.run(create_app("web").aenqueue_by_name("invoices.send", {"account": account}))
    assert "no worker has declared the task 'invoices.send'" in caplog.text
    define_send_invoice(billing := create_app("billing"), queue="invoices")
    billing.drain()
    assert handle.result(0) == f"billing {account.hex}"


@pytest.mark.stores("sqlite")
def test_name_that_several_apps_declare_needs_app_name(app, create_app):
    for name in ("billing", "crm"):
        define_send_invoice(owner := create_app(name))
        owner.drain()
    arguments = {"account": uuid4()}
    with pytest.raises(sendoff.InvalidJob, match=r"\(billing, crm\): select one with app_name="):
        app.enqueue_by_name("invoices.send", arguments)
    app.enqueue_by_name("invoices.send", arguments, app_name="crm")
    assert [job.app for job in app.jobs()] == ["crm"]


@pytest.mark.stores("sqlite")
def test_enqueue_by_name_commits_and_rolls_back_with_its_transaction(app, url):
    with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection:
        for label, end_transaction in [("lost", connection.rollback), ("kept", connection.commit)]:
            connection.execute("BEGIN IMMEDIATE")
            app.enqueue_by_name("record", {"label": label}, tx=connection)
            end_transaction()
    assert [job.payload for job in app.jobs()] == ['{"label":"kept"}']


@in_memory
@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("invoices.send", {"account": 7}, "account"),
        ("billing.send", {}, "account"),
        ("remote", [7], "must be a dict by parameter name"),
        ("remote", {"value": object()}, "cannot be stored as JSON"),
        ("remote", {"values": [float("nan")]}, "nan would arrive as None"),
        ("remote", {"text": "x" * 2**21}, "over the limit"),
        ("sendoff:publish:orders", {}, "reserved"),
        (None, {}, "name"),
    ],
)
def test_invalid_enqueue_by_name_stores_nothing(app, name, arguments, message):
    define_send_invoice(app, aliases=["billing.send"])
    with pytest.raises(sendoff.InvalidJob, match=message):
        app.enqueue_by_name(name, arguments)
    assert app.jobs() == []


@pytest.mark.stores("sqlite")
def test_suspended_workflow_continues_under_its_alias(app, create_app):
    def approve(workflow: sendoff.Workflow) -> int:
        return workflow.wait_for_signal("approval", int)

    (old_app := create_app()).workflow(approve, name="old")
    job_id = create_app().enqueue_by_name("old").id
    old_app.drain()
    handle = app.workflow(approve, name="new", aliases=["old"]).handle(job_id)
    handle.send_signal("approval", 7)
    app.drain()
    assert handle.result(0) == 7
