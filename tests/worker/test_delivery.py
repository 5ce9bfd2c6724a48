"""A job stays until its success is stored, and only the holder of its claim can finish it."""

import asyncio
from contextvars import ContextVar
from decimal import Decimal

import pytest

import sendoff
from sendoff.core.claim import Deregistration
from tests.support.waiting import get_queue_status, wait_until


def test_job_stays_stored_until_its_handler_has_succeeded(app, latch):
    handle = app.task(latch.hold, name="hold").enqueue()
    with app.worker():
        latch.wait_for(1)
        assert [(job.id, job.state) for job in app.jobs()] == [(handle.id, "running")]
        assert not handle.cancel()
        latch.open()
        wait_until(lambda: not app.jobs())


def test_success_is_stored_while_its_concurrent_jobs_still_run(app, record_call, latch):
    hold = app.task(latch.hold, name="hold")
    app.enqueue_many([hold.job(), record_call.job(1), hold.job(), record_call.job(2)])
    with app.worker():
        wait_until(lambda: [job.task for job in app.jobs()] == ["hold", "hold"])
        latch.open()


def test_two_workers_run_each_job_once(app, record_call, calls):
    @app.task
    async def record_async(value: int):
        await asyncio.sleep(0)
        calls.append(value)

    with app.worker(), app.worker():
        app.enqueue_many((record_call if n % 3 else record_async).job(n) for n in range(3000))
        wait_until(lambda: not app.jobs(limit=1))
    assert sorted(calls) == list(range(3000))


@pytest.mark.parametrize("late", ["success", "failure"])
def test_worker_that_lost_its_claim_cannot_finish_the_job(app, latch, calls, late):
    @app.task(keep=60)
    def finish_late() -> str:
        if latch.arrivals:
            raise sendoff.Snooze(3600)
        latch.hold()
        if late == "failure":
            raise sendoff.Permanent
        return "stale"

    app.queue("default", concurrency=1)
    finish_late.enqueue()
    with app.worker():
        latch.wait_for(1)
        # As a peer does when this worker has sent no heartbeat for a whole lease.
        store = app._producer.store
        [worker] = store.list_workers()
        store.deregister_worker(Deregistration(worker.id, crashed=True))
        app.drain()
        latch.open()
    [job] = app.jobs()
    assert (job.state, job.result, job.attempts) == ("scheduled", None, 0)


def test_kept_job_has_its_result_until_keep_has_passed(app, clock):
    @app.task(keep=60)
    async def total(prices: list[Decimal]) -> Decimal:
        return sum(prices)

    handle = total.enqueue([Decimal("0.10"), Decimal("0.20")])
    with pytest.raises(sendoff.ResultTimeout, match="still ready"):
        handle.result(timeout=0)
    app.drain()
    clock.advance(59)
    app.drain()
    assert handle.result() == asyncio.run(total.handle(handle.id).aresult()) == Decimal("0.30")
    clock.advance(2)
    app.drain()
    assert app.jobs() == []
    with pytest.raises(sendoff.NoResult):
        handle.result()


def test_result_without_keep_raises_at_once(record_call):
    with pytest.raises(sendoff.NoResult, match="keep="):
        record_call.enqueue(1).result()


def test_result_that_cannot_be_stored_ends_the_job_without_repeating_it(app, calls):
    @app.task(keep=60, retry=sendoff.Retry(base=0))
    def opaque():
        calls.append("ran")
        return object()

    handle = opaque.enqueue()
    app.drain()
    with pytest.raises(sendoff.JobFailed, match=r"the result of .*opaque"):
        handle.result()
    assert calls == ["ran"]


def test_each_handler_sees_its_own_job_and_its_own_context(app, calls):
    leftover = ContextVar("leftover", default=None)

    def record_job():
        job = sendoff.current()
        calls.append((job.id, job.attempt, job.headers, leftover.get()))
        leftover.set(job.id)

    @app.task
    async def record_job_async():
        await asyncio.sleep(0)
        await asyncio.to_thread(record_job)

    tasks = [app.task(record_job), record_job_async] * 20
    handles = app.enqueue_many(task.using(headers={"n": n}).job() for n, task in enumerate(tasks))
    app.drain()
    assert sorted(calls) == [(handle.id, 1, {"n": n}, None) for n, handle in enumerate(handles)]
    with pytest.raises(sendoff.Error, match="only inside a handler"):
        sendoff.current()


def test_only_the_faulty_item_of_a_batch_fails(app, calls):
    @app.batch(size=10, retry=sendoff.Retry(attempts=1))
    def record(numbers: list[int]):
        if 3 in numbers:
            raise ValueError("three")
        calls.extend(numbers)

    handles = app.enqueue_many(map(record.job, range(10)))
    app.drain()
    assert sorted(calls) == [0, 1, 2, 4, 5, 6, 7, 8, 9]
    assert [job.id for job in app.jobs()] == [handles[3].id]
    assert get_queue_status(app).dead == 1
