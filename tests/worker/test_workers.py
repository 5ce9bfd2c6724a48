"""A worker inside the application's process: running, draining and stopping."""

import asyncio
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest

import sendoff
from tests.support.waiting import await_until, get_queue_status, wait_until
from tests.worker.helpers import count_unattempted_jobs


def test_worker_runs_jobs_as_they_come_and_leaves_no_thread(
    app, record_call, calls, worker_threads
):
    record_call.enqueue("before")
    with app.worker():
        wait_until(lambda: calls == ["before"])
        record_call.using(queue="unheard of").enqueue("during")
        wait_until(lambda: calls == ["before", "during"])
        assert worker_threads()
    record_call.enqueue("after")
    wait_until(lambda: not worker_threads())
    assert count_unattempted_jobs(app) == len(app.jobs()) == 1


@pytest.mark.parametrize("entry_point", ["worker", "adrain"])
def test_async_handlers_share_the_callers_loop_and_sync_ones_do_not_block_it(
    app, latch, entry_point
):
    @app.task
    async def release():
        await await_until(lambda: latch.arrivals)
        loops.append(asyncio.get_running_loop())
        latch.open()

    async def main():
        await app.aenqueue_many([hold.job(), release.job()])
        if entry_point == "adrain":
            await app.adrain()
        else:
            async with app.worker():
                await await_until(lambda: loops)
        assert loops == [asyncio.get_running_loop()]

    loops, hold = [], app.task(latch.hold, name="hold")
    asyncio.run(main())
    assert app.jobs() == []


def test_drain_runs_the_jobs_that_jobs_enqueue(app, calls):
    @app.task
    def count_down(number: int):
        calls.append(number)
        if number:
            count_down.using(queue=f"queue {number}").enqueue(number - 1)

    app.drain()
    count_down.enqueue(5)
    app.drain()
    assert (calls, app.jobs()) == ([5, 4, 3, 2, 1, 0], [])


def test_worker_serves_only_the_queues_that_it_is_given(app, record_call, calls):
    app.enqueue_many(
        record_call.using(queue=queue).job(queue) for queue in ("default", "mail", "sms")
    )
    app.drain(queues=["mail"])
    with app.worker(queues=["sms"]):
        wait_until(lambda: len(calls) > 1)
    assert (calls, count_unattempted_jobs(app)) == (["mail", "sms"], 1)


def test_worker_warns_of_a_queue_that_nothing_has(app, record_call, caplog):
    record_call.using(queue="mail").enqueue("hello")
    app.drain(queues=["default", "mail", "mial"])
    assert caplog.messages == ["no task or job has queue 'mial': did you mean 'mail'?"]


@pytest.mark.parametrize("kind", ["hold", "ahold"])
def test_each_queue_runs_twenty_jobs_at_once_by_default(app, latch, kind):
    app.queue("narrow", concurrency=3)
    hold = app.task(getattr(latch, kind), name="hold")
    app.enqueue_many([hold.job("wide"), hold.using(queue="narrow").job("narrow")] * 30)
    with app.worker():
        latch.wait_for(23)
        assert [queue.running for queue in app.status()] == [20, 3]
        assert sorted(latch.arrivals) == ["narrow"] * 3 + ["wide"] * 20
        latch.open()


@pytest.mark.parametrize("kind", ["hold", "ahold"])
def test_stopping_finishes_running_jobs_and_releases_the_rest(app, record_call, calls, latch, kind):
    app.queue("default", concurrency=1)
    hold = app.task(getattr(latch, kind), name="hold")
    app.enqueue_many(hold.job() if n == 500 else record_call.job(n) for n in range(1000))
    with ThreadPoolExecutor() as pool, app.worker() as worker:
        latch.wait_for(1)
        running = worker._worker
        stopping = pool.submit(
            wait_until, lambda: running.was_stopped and count_unattempted_jobs(app) == 499
        )
        stopping.add_done_callback(lambda _: latch.open())
    assert calls == list(range(500))
    assert count_unattempted_jobs(app) == len(app.jobs(limit=1000)) == 499


def test_async_job_that_exceeds_the_grace_period_is_cancelled_without_counting_an_attempt(
    app, latch, calls
):
    @app.task
    async def wait_forever():
        try:
            await latch.ahold()
        finally:
            await asyncio.sleep(0)
            calls.append("cleaned up")

    wait_forever.enqueue()
    with app.worker(grace=0.01):
        latch.wait_for(1)
    assert (calls, count_unattempted_jobs(app)) == (["cleaned up"], 1)


def test_sync_job_that_exceeds_the_grace_period_is_not_started_twice(app, latch):
    app.task(latch.hold, name="hold").enqueue()
    with app.worker(grace=0):
        latch.wait_for(1)
    app.drain()
    assert get_queue_status(app).running == 1
    latch.open()
    wait_until(lambda: not app.jobs())
    assert len(latch.arrivals) == 1


def test_cancelled_adrain_releases_its_jobs(app, latch, worker_threads):
    async def main():
        draining = asyncio.create_task(app.adrain())
        await await_until(lambda: latch.arrivals)
        draining.cancel()
        with pytest.raises(asyncio.CancelledError):
            await draining

    app.task(latch.ahold, name="hold").enqueue()
    asyncio.run(main())
    assert count_unattempted_jobs(app) == 1
    wait_until(lambda: not worker_threads())


@pytest.mark.stores("memory")
def test_error_in_the_body_stops_the_worker_which_can_start_again(
    app, record_call, calls, worker_threads
):
    worker = app.worker()
    with pytest.raises(KeyError), worker:
        raise KeyError
    wait_until(lambda: not worker_threads())
    with worker:
        with pytest.raises(sendoff.Error, match="running already"):
            worker.__enter__()
        record_call.enqueue("again")
        wait_until(lambda: calls == ["again"])


@pytest.mark.stores("memory")
def test_async_handler_behind_a_plain_decorator_is_awaited(app, calls):
    async def handler(user: int):
        await asyncio.sleep(0)
        calls.append((user, sendoff.current().attempt))

    app.task(functools.wraps(handler)(lambda *arguments: handler(*arguments))).enqueue(7)
    app.drain()
    assert calls == [(7, 1)]
