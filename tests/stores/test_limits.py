"""Pausing, concurrency and rates."""

import asyncio
import threading

import pytest

import sendoff
from tests.stores.manual_worker import ManualWorker
from tests.support.waiting import get_queue_status, wait_until


def test_paused_queue_accepts_jobs_and_starts_none_until_resumed(app, record_call, calls):
    app.pause("default")
    app.enqueue_many([record_call.job(1), record_call.using(order_key="key").job(2)])
    record_call.using(queue="other").enqueue("other")
    app.drain()
    assert (calls, get_queue_status(app).paused) == (["other"], True)
    with app.worker():
        app.resume("default")
        wait_until(lambda: len(calls) == 3)
    assert not get_queue_status(app).paused


def test_pause_lets_the_running_job_finish(app, record_call, calls):
    @app.task(name="pause")
    def pause() -> None:
        app.pause("default")
        record_call.enqueue(1)

    pause.enqueue()
    app.drain()
    assert (calls, [job.task for job in app.jobs()]) == ([], ["note"])


@pytest.mark.stores("sqlite", "postgres")
def test_pause_outlasts_its_process_and_later_declarations(app, other_app, record_call, calls):
    other_app.pause("default")
    other_app.close()
    app.queue("default", capacity=5, global_concurrency=2, rate="10/s")
    record_call.enqueue(1)
    app.drain()
    assert calls == []
    other_app.resume("default")
    app.drain()
    assert (calls, get_queue_status(app).capacity) == ([1], 5)


def test_global_concurrency_is_shared_and_a_crash_frees_its_slots(app, record_call):
    app.queue("default", global_concurrency=3)
    ids = [handle.id for handle in app.enqueue_many(map(record_call.job, range(9)))]
    first_worker, second_worker = ManualWorker(app), ManualWorker(app)
    assert (first_worker.claim(2), second_worker.claim(), first_worker.claim()) == (
        ids[:2],
        ids[2:3],
        [],
    )
    first_worker.finish(ids[0])
    assert second_worker.claim() == ids[3:4]
    first_worker.crash()
    assert second_worker.claim() == ids[1:2]
    app.queue("default", global_concurrency=None)
    assert ManualWorker(app).claim() == ids[4:]


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_workers_fill_global_concurrency_and_never_exceed_it(app, calls, kind):
    app.queue("default", global_concurrency=3)
    running, barrier = set(), threading.Barrier(3, timeout=60)

    def wait_at_barrier(number: int) -> None:
        running.add(number)
        calls.append(len(running))
        barrier.wait()
        running.remove(number)

    async def await_at_barrier(number: int) -> None:
        await asyncio.to_thread(wait_at_barrier, number)

    task = app.task(wait_at_barrier if kind == "sync" else await_at_barrier, name="meet")
    app.enqueue_many(map(task.job, range(18)))
    with app.worker(), app.worker():
        wait_until(lambda: not app.jobs())
    assert (len(calls), max(calls)) == (18, 3)


def test_waiting_retry_holds_no_slot(app, record_call, calls):
    app.queue("default", global_concurrency=1, concurrency=1)

    @app.task(name="later")
    def later() -> None:
        raise sendoff.RetryIn(600)

    app.enqueue_many([later.job(), record_call.job(1)])
    app.drain()
    assert (calls, get_queue_status(app).scheduled) == ([1], 1)


@pytest.mark.parametrize(
    ("rate", "max_count", "period"), [("5/s", 5, 1), ("100/s", 100, 1), ("3/10m", 3, 600)]
)
def test_no_window_has_more_starts_than_the_rate(app, record_call, clock, rate, max_count, period):
    app.queue("default", rate=rate)
    app.enqueue_many(map(record_call.job, range(4 * max_count)))
    workers = [ManualWorker(app), ManualWorker(app)]
    # Idle time accumulates no tokens for a burst.
    clock.advance(10 * period)
    step_count, starts = 50, []
    for step in range(step_count + 20):
        starts.append(len(workers[step % 2].claim()))
        clock.advance(period / step_count)
    windows = [sum(starts[first : first + step_count]) for first in range(21)]
    assert 0.6 * max_count <= min(windows) <= max(windows) <= max_count


def test_worker_runs_a_rate_limited_queue_as_the_stores_time_allows(app, record_call, clock, calls):
    app.queue("default", rate="1/s")
    app.enqueue_many(map(record_call.job, range(3)))
    with app.worker():
        for started in (1, 2):
            wait_until(lambda started=started: len(app.jobs()) == 3 - started)
            assert get_queue_status(app).ready == 3 - started
            clock.advance(1.1 * (started == 1))
    assert calls == [0, 1]


def test_clock_set_back_does_not_stall_a_rate_limited_queue(app, record_call, clock):
    app.queue("default", rate="1/s")
    app.enqueue_many(map(record_call.job, range(3)))
    worker = ManualWorker(app)
    worker.claim()
    clock.advance(-3600)
    worker.claim()
    clock.advance(2)
    assert len(worker.claim()) == 1


def test_changed_rate_takes_effect(app, record_call, clock):
    app.enqueue_many(map(record_call.job, range(500)))
    started = []
    for rate in ("1/h", "1000/s", "1/h", None):
        app.queue("default", rate=rate)
        clock.advance(1)
        started.append(len(ManualWorker(app).claim(500)))
    assert started[0] == 1 < started[1] < 50
    assert started[2] == 0
    assert sum(started) == 500
