"""Which jobs leave a record in the history, and what the record has."""

import asyncio
import json
import sqlite3
import threading
from contextlib import closing
from datetime import timedelta

import pytest

import sendoff
from sendoff.monitoring.explain import explain_job
from sendoff.monitoring.snapshot import StoreSnapshot
from sendoff.testing import Sandbox
from tests.history.rows import list_recorded_ids
from tests.stores.database import transaction
from tests.support.waiting import wait_until


def list_states(app, **conditions):
    return {job.id: job.state for job in app.search_jobs(**conditions)}


def test_success_leaves_a_record_with_the_jobs_attributes(app, record_call):
    options = {"order_key": "a", "partition_key": "acme", "headers": {"region": "eu"}}
    handle = record_call.using(priority=3, **options).enqueue("ada@example.com")
    assert handle.get_state() in ("ready", "waiting")
    app.drain()

    [job] = app.search_jobs("ada@example.com")
    assert (job.id, job.task, job.queue, job.state) == (handle.id, "note", "default", "done")
    assert (job.order_key, job.partition_key, job.priority, job.attempts) == ("a", "acme", 3, 1)
    assert json.loads(job.payload) == {"value": "ada@example.com"}
    assert json.loads(job.headers) == {"region": "eu"}
    assert job.created_at <= job.started_at < job.finished_at <= app._get_store().get_time()
    assert handle.get_state() == asyncio.run(handle.aget_state()) == "done"
    assert app.jobs() == []
    assert app.status()[0].done == 0


def test_cancellation_leaves_a_record(app, record_call):
    handle = record_call.using(delay=60, order_key="a").enqueue("ada@example.com")
    assert handle.cancel()

    [job] = app.search_jobs("ada@example.com")
    assert (job.state, job.attempts, job.started_at, job.order_key) == ("cancelled", 0, None, "a")
    assert job.due_at == pytest.approx(job.created_at + 60, abs=0.01)
    assert job.finished_at >= job.created_at
    assert handle.get_state() == "cancelled"


def test_record_has_the_attempts_and_the_last_failure(app):
    @app.task(retry=sendoff.Retry(base=0.001))
    def fail_twice() -> None:
        if (attempt := sendoff.current().attempt) < 3:
            raise ValueError(f"failure {attempt}")

    handle = fail_twice.enqueue()
    with app.worker():
        wait_until(lambda: handle.get_state() == "done")

    [job] = app.search_jobs("failure 2")
    assert job.attempts == 3
    assert [(failure.attempt, failure.error) for failure in job.failures] == [
        (2, "ValueError: failure 2")
    ]


def test_purged_job_leaves_no_record(app):
    @app.task
    def fail() -> None:
        raise sendoff.Permanent("no")

    handle = fail.enqueue()
    app.drain()
    assert list_states(app) == {handle.id: "dead"}
    app.purge(handle.id)
    assert list_states(app) == {}
    assert handle.get_state() is None


def test_record_outlasts_the_result_and_expires_after_24_hours(app, clock):
    @app.task(keep=60)
    def compute() -> int:
        return 7

    handle = compute.enqueue()
    app.drain()
    [job] = app.search_jobs()
    assert (job.result, job.is_history) == ("7", False)
    assert job.started_at is not None

    clock.advance(timedelta(hours=23).total_seconds())
    app._get_store().run_maintenance(full_scan=False)
    [job] = app.search_jobs()
    assert (job.result, job.is_history) == (None, True)

    clock.advance(timedelta(hours=2).total_seconds())
    assert handle.get_state() is None
    assert app.search_jobs() == []


@pytest.mark.parametrize("setting", ["app", "task"])
def test_history_false_keeps_no_record(url, setting):
    app = sendoff.App(url, history=setting != "app")
    private = app.task(lambda: None, name="private", history=setting != "task")
    public = app.task(lambda: None, name="public")
    cancelled, *handles = private.enqueue(), private.enqueue(), public.enqueue()
    assert cancelled.cancel()
    app.drain()
    assert list_states(app) == ({handles[1].id: "done"} if setting == "task" else {})
    app.close()


@pytest.mark.stores("sqlite", "postgres")
def test_record_commits_and_rolls_back_with_complete(app, url):
    @app.task(retry=sendoff.Retry(base=0.001))
    def complete() -> None:
        with transaction(url) as tx:
            sendoff.current().complete(tx=tx)
            if sendoff.current().attempt == 1:
                tx.rollback()

    handle = complete.enqueue()
    with app.worker():
        wait_until(lambda: handle.get_state() == "done")
    assert list_recorded_ids(app) == [handle.id]
    assert app.search_jobs()[0].attempts == 2


def test_each_job_of_a_large_drain_has_one_record(app, record_call):
    @app.batch(size=10)
    def handle_batch(values: list[int]) -> None: ...

    jobs = [record_call.job(index) for index in range(500)]
    jobs += [record_call.using(order_key=str(index % 3)).job(index) for index in range(60)]
    handles = app.enqueue_many([*jobs, *map(handle_batch.job, range(25))])
    app.drain()
    assert list_recorded_ids(app) == [handle.id for handle in handles]


@pytest.mark.parametrize("final_state", ["done", "cancelled"])
def test_replaced_handle_has_the_state_of_its_ended_replacement(app, record_call, final_state):
    debounced = record_call.using(debounce_key="draft")
    *replaced, latest = [debounced.enqueue(value) for value in range(3)]
    app._get_store().merge_debounced_jobs()
    if final_state == "cancelled":
        assert latest.cancel()
        assert replaced[0].get_state() == "cancelled"
    app.drain()

    assert [handle.get_state() for handle in replaced] == [final_state] * 2
    assert list_states(app) == {latest.id: final_state}
    explanation = explain_job(StoreSnapshot(app._get_store()), replaced[0].id)
    assert explanation.text.startswith(f"was replaced by job {latest.id}, which ")


def test_interrupted_job_has_one_record(app):
    @app.task
    async def wait_forever() -> None:
        started.set()
        await asyncio.Event().wait()

    started, handle = threading.Event(), wait_forever.enqueue()
    with app.worker():
        assert started.wait(30)
        assert handle.get_state() == "running"
        assert handle.cancel(interrupt=True)
        wait_until(lambda: handle.get_state() == "cancelled")
    assert list_recorded_ids(app) == [handle.id]


@pytest.mark.stores("memory")
def test_sandbox_records_its_own_time_and_no_rolled_back_job(app, record_call):
    with Sandbox(app) as sandbox, closing(sqlite3.connect(":memory:")) as connection:
        connection.execute("BEGIN")
        rolled_back = record_call.using(tx=connection).enqueue(1)
        connection.rollback()
        handle = record_call.using(delay=60).enqueue(2)
        sandbox.advance(60)
        assert rolled_back.get_state() is None
        [job] = app.search_jobs()
        assert (job.id, job.finished_at) == (handle.id, sandbox.now.timestamp())
        sandbox.advance(timedelta(hours=25))
        assert handle.get_state() is None
