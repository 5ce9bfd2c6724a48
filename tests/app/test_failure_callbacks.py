"""on_failure: one durable job for each death, whatever its reason."""

import asyncio
from datetime import date

import pytest

import sendoff
from sendoff.core.claim import Outcome
from sendoff.core.failure_callbacks import FailureCallback
from sendoff.core.outcome import MAX_CRASHES, UNDECODABLE_TIMEOUT
from tests.stores.manual_worker import ManualWorker
from tests.support.waiting import get_queue_status

ONCE = sendoff.Retry(attempts=1)


@pytest.fixture
def failures(app):
    """The arguments of a callback for every task."""
    failures = []

    @app.on_failure
    def record_failure(failed: sendoff.FailedJob) -> None:
        failures.append(failed)

    return failures


def test_callback_receives_the_failed_job_once_for_each_death(app, calls):
    @app.task(name="ship", retry=sendoff.Retry(attempts=2))
    def ship(order_id: int, day: date, note: str):
        raise sendoff.RetryIn(0) if sendoff.current().attempt == 1 else ValueError("no 'stock'")

    @ship.on_failure
    async def refund(failed: sendoff.FailedJob) -> None:
        calls.append(failed)

    arguments = {"order_id": 7, "day": date(2030, 1, 2), "note": '\0"\\é'}
    handle = ship.using(headers={"tenant": "acme"}).enqueue(**arguments)
    app.drain()
    [failed] = calls
    assert (failed.id, failed.task, failed.reason) == (handle.id, "ship", "error")
    assert (failed.arguments, failed.headers) == (arguments, {"tenant": "acme"})
    assert failed.error.startswith("ValueError: no 'stock'\nTraceback")
    app.retry(handle.id)
    app.drain()
    assert (calls[1].id, len(calls), [job.state for job in app.jobs()]) == (handle.id, 2, ["dead"])


def test_timeout_is_reported(app, failures):
    @app.task(timeout=0.01, retry=ONCE)
    async def ship():
        await asyncio.Event().wait()

    ship.enqueue()
    app.drain()
    assert [failed.reason for failed in failures] == ["timeout"]


def test_crash_limit_is_reported(app, record_call, failures):
    record_call.enqueue(1)
    for index in range(MAX_CRASHES):
        worker = ManualWorker(app)
        assert worker.claim(isolated=index >= 2)
        worker.crash()
    app.drain()
    assert [(failed.reason, failed.arguments) for failed in failures] == [("crash", {"value": 1})]


def test_undecodable_arguments_are_passed_as_plain_json(app, clock, record_call, failures):
    del app._state.registry.definitions["note"]

    @app.task(name="note")
    def record_date(value: date): ...

    record_call.enqueue("soon")
    app.drain()
    clock.advance(UNDECODABLE_TIMEOUT + 1)
    app.drain()
    assert [(item.reason, item.arguments) for item in failures] == [
        ("undecodable", {"value": "soon"})
    ]


def test_expiry_is_reported_by_maintenance_that_lacks_the_task(app, clock, record_call, failures):
    app.drain()
    handle = record_call.using(expires=10).enqueue(1)
    clock.advance(11)
    assert app._get_store().run_maintenance(full_scan=False).expired_ids == [handle.id]
    app.drain()
    assert [(failed.id, failed.reason) for failed in failures] == [(handle.id, "expired")]


@pytest.mark.stores("sqlite", "postgres")
def test_callbacks_belong_to_their_app_and_its_current_code(url, clock, app):
    def run_app(name, calls=None):
        named_app = sendoff.App(url, name=name)
        named_app._state.store.clock = lambda: clock.now.timestamp()
        ship = named_app.task(lambda: None, name="ship")
        if calls is not None:
            ship.on_failure(lambda failed: calls.append(failed.reason), name="refund")
        named_app.drain()
        ship.using(delay=5, expires=10).enqueue()
        named_app.close()
        clock.advance(11)

    calls = []
    for name, app_calls in [("shop", calls), ("crm", None), ("shop", calls), ("shop", None)]:
        run_app(name, app_calls)
    assert (calls, len(app.jobs(state="dead")), app.jobs(task="refund")) == (["expired"], 3, [])


def test_callback_bypasses_the_held_key_and_the_capacity_of_its_queue(app, failures):
    app.queue("orders", ordered=True, capacity=2)

    @app.task(queue="orders", retry=ONCE)
    def ship():
        raise ValueError

    @ship.on_failure(retry=ONCE, name="refund")
    def refund(failed):
        raise ValueError

    app.enqueue_many([ship.job(), ship.job()])
    app.drain()
    assert [failed.task for failed in failures] == [ship.name]
    assert [(job.queue, job.state) for job in app.jobs(task="refund")] == [("orders", "dead")]
    assert get_queue_status(app, "orders").waiting == 1
    ship.using(block_for=0).enqueue()
    with pytest.raises(sendoff.QueueFull):
        ship.using(block_for=0).enqueue()


def test_repeated_acknowledgement_inserts_one_callback_job(app, record_call):
    handle, worker = record_call.enqueue(1), ManualWorker(app)
    worker.claim()
    callbacks = (FailureCallback("refund", "callbacks", "default", 5, None),)
    outcome = Outcome(handle.id, "dead", 1, error="Error", reason="error", callbacks=callbacks)
    worker.finish_and_claim(outcome)
    worker.finish_and_claim(outcome)
    assert [(job.queue, job.priority) for job in app.jobs(task="refund")] == [("callbacks", 5)]


def test_subscriber_and_batch_report_their_input(app, failures):
    orders = app.exchange("orders")

    @orders.subscribe("order.*", retry=ONCE)
    def index_order(day: date):
        raise ValueError

    @app.batch(size=5, retry=ONCE)
    def index_rows(rows: list[int]):
        assert 2 not in rows

    orders.using(headers={"region": "eu"}).publish("order.created", date(2030, 1, 2))
    app.enqueue_many(map(index_rows.job, range(3)))
    app.drain()
    assert {failed.task: (failed.arguments, failed.headers) for failed in failures} == {
        index_rows.name: ({"rows": 2}, {}),
        f"{__name__}.index_order": ({"day": date(2030, 1, 2)}, {"region": "eu"}),
    }


@pytest.mark.stores("memory")
def test_function_shared_by_registry_tasks_and_the_app_runs_once_for_each_death(app, calls):
    registry = sendoff.TaskRegistry()
    first, second = (registry.task(lambda: 1 / 0, name=name, retry=ONCE) for name in "ab")

    @registry.on_failure
    @first.on_failure
    @second.on_failure
    def refund(failed):
        calls.append(failed.task)

    app.include_registry(registry)
    app.enqueue_many([first.job(), second.job()])
    app.drain()
    assert sorted(calls) == ["a", "b"]


@pytest.mark.stores("memory")
def test_invalid_callback_is_refused(app, record_call):
    with pytest.raises(sendoff.ConfigurationError, match="must take one argument"):
        app.on_failure(lambda: None, name="refund")
    with pytest.raises(sendoff.ConfigurationError, match="is a task already"):
        app.on_failure(record_call)
    with pytest.raises(sendoff.ConfigurationError, match="two tasks are named"):
        app.on_failure(print, name="note")
    record_call.on_failure(print, name="refund")
    with pytest.raises(sendoff.ConfigurationError, match="different options"):
        app.on_failure(print, name="refund", priority=1)


def test_sensitive_arguments_reach_only_the_callback(app, failures):
    @app.task(retry=ONCE, sensitive=["card"])
    def charge(card: str, email: str):
        raise ValueError

    charge.using(headers={"card": "4242"}).enqueue("4242", "ada@example.com")
    app.drain()
    assert (failures[0].arguments["card"], failures[0].headers) == ("4242", {"card": "4242"})
    records = app.search_jobs("")
    assert len(records) == 2
    assert "4242" not in str([(job.payload, job.headers) for job in records])


def test_callback_masks_only_the_sensitive_arguments(app):
    @app.task(retry=ONCE, sensitive=["card"])
    def charge(card: str, email: str):
        raise ValueError

    @app.exchange("orders").subscribe("#", retry=ONCE, sensitive=["card"])
    def bill(order: dict[str, str]):
        raise ValueError

    @app.on_failure(name="refund", retry=sendoff.Retry(attempts=2, base=0))
    def refund(failed):
        if sendoff.current().attempt == 1:
            raise RuntimeError(failed.arguments)

    charge.enqueue("4242", "ada@example.com")
    app.exchange("orders").publish("new", {"card": "4242", "email": "ada@example.com"})
    app.drain()
    records = app.search_jobs("ada@example.com", task="refund", state="done")
    assert len(records) == 2
    for job in records:
        assert '"card":"***","email":"ada@example.com"' in job.payload
        assert "{'card': '***', 'email': 'ada@example.com'}" in job.failures[0].error
