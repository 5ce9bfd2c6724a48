"""The position of an order key's jobs among the other jobs of its queue."""

import asyncio

import pytest

from tests.stores.manual_worker import ManualWorker
from tests.support.waiting import wait_until


@pytest.mark.parametrize("settings", [{}, {"global_concurrency": 5}], ids=["plain", "limited"])
def test_keyed_jobs_start_before_newer_jobs(app, record_call, settings):
    app.queue("default", **settings)
    keyed = app.enqueue_many(map(record_call.using(order_key="key").job, range(3)))
    plain = app.enqueue_many(map(record_call.job, range(10)))
    worker = ManualWorker(app)
    for keyed_handle, plain_handle in zip(keyed, plain, strict=False):
        assert worker.claim(limit=2) == [keyed_handle.id, plain_handle.id]
        worker.finish(keyed_handle.id, plain_handle.id)


def test_worker_runs_keyed_and_plain_jobs_by_age(app, record_call, calls):
    app.queue("default", concurrency=1)
    app.enqueue_many(map(record_call.job, range(5)))
    app.enqueue_many(map(record_call.using(order_key="key").job, range(5, 8)))
    app.enqueue_many(map(record_call.job, range(8, 1000)))
    app.drain()
    assert calls[:6] == list(range(6))
    assert calls.index(7) < calls.index(999)


def test_new_worker_takes_keys_from_a_busy_worker(app):
    app.queue("default", concurrency=8)

    @app.task(name="step")
    async def step() -> None:
        await asyncio.sleep(0.01)

    def count_busy_workers():
        return len({job.worker for job in app.jobs(state="running")})

    app.enqueue_many(step.using(order_key=str(number % 40)).job() for number in range(10_000))
    with app.worker():
        wait_until(lambda: len(app.jobs(state="running")) > 8)
        with app.worker():
            wait_until(lambda: count_busy_workers() == 2)
