"""Short jobs are prefetched, and released if a slow job occupies their slot."""

import pytest

from tests.support.waiting import wait_until
from tests.worker.helpers import count_unattempted_jobs

COUNT_BEFORE, COUNT_AFTER = 500, 2000


@pytest.fixture
def stalled_worker(app, record_call, latch):
    """A worker whose only slot runs a slow job, and that has released its prefetched jobs."""
    app.queue("default", concurrency=1)
    jobs = list(map(record_call.job, range(COUNT_BEFORE + COUNT_AFTER)))
    jobs.insert(COUNT_BEFORE, app.task(latch.hold, name="hold").job())
    app.enqueue_many(jobs)
    with app.worker():
        latch.wait_for(1)
        wait_until(lambda: count_unattempted_jobs(app) == COUNT_AFTER)
        yield
        latch.open()


def test_slow_job_does_not_keep_prefetched_jobs_from_other_workers(app, stalled_worker, calls):
    with app.worker():
        wait_until(lambda: len(calls) >= COUNT_BEFORE + COUNT_AFTER)
    assert sorted(calls) == list(range(COUNT_BEFORE + COUNT_AFTER))


def test_jobs_that_were_released_keep_their_position(stalled_worker, calls, latch):
    latch.open()
    wait_until(lambda: len(calls) >= COUNT_BEFORE + COUNT_AFTER)
    assert calls == list(range(COUNT_BEFORE + COUNT_AFTER))
