"""cancel(interrupt=True), and the flags of `current()`."""

import asyncio
import threading
from random import Random

import pytest

import sendoff
from sendoff.app import cancellation
from sendoff.core.claim import Outcome
from tests.stores.database import transaction
from tests.stores.manual_worker import ManualWorker
from tests.support.waiting import wait_until


@pytest.fixture
def unresponsive_worker(app, monkeypatch):
    monkeypatch.setattr(cancellation, "RESPONSE_TIMEOUT", 0)
    return ManualWorker(app)


@pytest.mark.parametrize("error", [None, ValueError, sendoff.Permanent])
def test_sync_handler_keeps_its_key_until_it_stops_and_is_not_retried(app, latch, calls, error):
    app.queue("default", concurrency=1 if error else 2)

    @app.task(retry=sendoff.Retry(attempts=5), keep=60)
    def export_rows(index: int):
        calls.append(index)
        if index == 0:
            wait_until(lambda: sendoff.current().is_cancelled)
            latch.hold()
            calls.append("stopped")
            if error:
                raise error("stopped")

    first, second = (export_rows.using(order_key="key").enqueue(index) for index in range(2))
    with app.worker():
        wait_until(lambda: calls)
        assert first.cancel() is False
        assert first.cancel(interrupt=True) is True
        latch.wait_for(1)
        states = [(job.state, job.is_cancelled) for job in app.jobs()]
        assert states == [("running", True), ("waiting", False)]
        latch.open()
        second.result(30)
    assert (calls, app.jobs(first.id)) == ([0, "stopped", 1], [])
    assert (first.cancel(interrupt=True), second.cancel(interrupt=True)) == (False, False)


def test_async_handler_is_cancelled_and_its_thread_is_awaited(app, latch, calls):
    @app.task
    async def export_rows():
        try:
            await asyncio.to_thread(latch.hold)
        except asyncio.CancelledError:
            calls.append(sendoff.current().is_cancelled)
            raise

    handle = export_rows.enqueue()
    with app.worker():
        latch.wait_for(1)
        assert asyncio.run(handle.acancel(interrupt=True)) is True
        wait_until(lambda: calls)
        assert app.jobs()[0].state == "running"
        latch.open()
        wait_until(lambda: not app.jobs())
    assert calls == [True]


def test_filter_counts_running_and_unstarted_jobs_of_one_partition(app, calls):
    app.queue("default", partition_concurrency=2)

    @app.task
    async def export_rows(index: int):
        calls.append(index)
        await asyncio.Event().wait()

    app.enqueue_many(export_rows.using(partition_key="a").job(index) for index in range(5))
    other = export_rows.using(partition_key="b").enqueue(9)
    with app.worker(grace=0):
        wait_until(lambda: len(calls) == 3)
        assert app.cancel(partition_key="a", interrupt=True) == 5
        wait_until(lambda: [job.id for job in app.jobs()] == [other.id])


def test_other_jobs_of_an_interrupted_batch_run_again(app, calls):
    @app.batch(size=3, retry=sendoff.Retry(attempts=1))
    def index_rows(rows: list[int]):
        calls.append(rows)
        if 1 in rows:
            wait_until(lambda: sendoff.current().is_cancelled)

    handles = app.enqueue_many(map(index_rows.job, range(3)))
    with app.worker():
        wait_until(lambda: calls)
        assert handles[1].cancel(interrupt=True) is True
        wait_until(lambda: not app.jobs())
    assert sorted(row for rows in calls[1:] for row in rows) == [0, 2]


@pytest.mark.parametrize("ending", ["crash", "retry"])
def test_interruption_outlives_an_unresponsive_worker(
    app, record_call, unresponsive_worker, ending
):
    first, second = (record_call.using(order_key="key").enqueue(index) for index in range(2))
    assert unresponsive_worker.claim() == [first.id]
    assert first.cancel(interrupt=True) is True
    assert ManualWorker(app).claim() == []
    if ending == "crash":
        unresponsive_worker.crash()
    else:
        retry = Outcome(first.id, "scheduled", 1, 3600, "Error", holds_key=True)
        unresponsive_worker.finish_and_claim(retry, limit=0)
    assert ManualWorker(app).claim() == [second.id]


def test_job_that_died_before_the_interruption_can_be_retried(
    app, record_call, unresponsive_worker, calls
):
    handle = record_call.enqueue(1)
    unresponsive_worker.claim()
    handle.cancel(interrupt=True)
    unresponsive_worker.finish_and_claim(Outcome(handle.id, "dead", 1, error="Error"))
    assert app.retry(handle.id) == 1
    app._get_store().run_maintenance(full_scan=False)
    app.drain()
    assert calls == [1]


@pytest.mark.stores("sqlite", "postgres")
def test_complete_is_refused_after_an_interruption(app, url, calls):
    @app.task(keep=60)
    def export_rows():
        job = sendoff.current()
        assert export_rows.handle(job.id).cancel(interrupt=True)
        try:
            with transaction(url) as tx:
                job.complete(tx=tx)
        except sendoff.JobCancelled as error:
            calls.append(str(error))

    handle = export_rows.enqueue()
    app.drain()
    assert (calls, app.jobs()) == ([f"job {handle.id} was cancelled while it ran"], [])


@pytest.mark.stores("sqlite", "postgres")
def test_cancellation_in_a_transaction_applies_only_if_it_commits(app, url, calls):
    @app.task
    async def export_rows():
        calls.append("started")
        await asyncio.Event().wait()

    running, delayed = export_rows.enqueue(), export_rows.using(delay=600).enqueue()
    with app.worker(grace=0):
        wait_until(lambda: calls)
        with transaction(url) as tx:
            assert (running.cancel(tx=tx), delayed.cancel(tx=tx)) == (False, True)
            assert running.cancel(interrupt=True, tx=tx) is True
            tx.rollback()
        assert [job.is_cancelled for job in app.jobs()] == [False, False]
        with transaction(url) as tx:
            export_rows.using(tx=tx).enqueue()
            assert app.cancel(task=export_rows.name, interrupt=True, tx=tx) == 3
            tx.commit()
        wait_until(lambda: not app.jobs())
    assert calls == ["started"]


@pytest.mark.stores("memory")
def test_handler_sees_that_its_worker_is_stopping(app, calls):
    started = threading.Event()

    @app.task
    def export_rows():
        job = sendoff.current()
        calls.append(job.is_stopping)
        started.set()
        wait_until(lambda: job.is_stopping)
        raise sendoff.Snooze(0)

    export_rows.enqueue()
    with app.worker():
        assert started.wait(30)
    assert (calls, [job.attempts for job in app.jobs()]) == ([False], [0])


@pytest.mark.stores("memory")
def test_only_the_final_attempt_is_the_last(app, calls):
    @app.task(retry=sendoff.Retry(attempts=3))
    def export_rows():
        calls.append(sendoff.current().is_last_attempt)
        raise sendoff.RetryIn(0)

    export_rows.enqueue()
    app.drain()
    assert calls == [False, False, True]


def test_count_is_exact_while_jobs_succeed_retry_and_die(app, calls):
    rng = Random(16)

    @app.task(retry=sendoff.Retry(attempts=3, base=0.01))
    async def export_rows(duration: float, fails: bool):
        calls.append(duration)
        await asyncio.sleep(duration)
        assert not fails

    jobs = [export_rows.job(rng.uniform(0, 0.2), rng.random() < 0.5) for _ in range(300)]
    handles = app.enqueue_many(jobs)
    with app.worker():
        wait_until(lambda: len(calls) > 50)
        cancelled_count = app.cancel(all=True, interrupt=True)
        wait_until(lambda: all(job.state == "dead" for job in app.jobs(limit=300)))
    assert [handle.get_state() for handle in handles].count("cancelled") == cancelled_count
