"""A worker's guarantees while one round trip is in flight and it makes another."""

import asyncio
import threading
from collections import defaultdict
from math import inf

import pytest

import sendoff
from sendoff.errors import OutcomeUnknown
from sendoff.worker import poller
from tests.support.waiting import wait_until
from tests.worker.helpers import count_unattempted_jobs

pytestmark = pytest.mark.stores("postgres")

CLAIM_SIZE = 300
JOB_COUNT = 5 * CLAIM_SIZE


class DelayedResponse:
    """Delays the response of the second round trip until `resume` is set."""

    def __init__(self, ack_and_claim):
        self.resume = threading.Event()
        self.is_lost = False
        self.job_ids = []
        self.acknowledged_count = 0
        self._ack_and_claim = ack_and_claim

    def __call__(self, request):
        response = self._ack_and_claim(request)
        self.acknowledged_count += sum(len(batch.finished_ids) for batch in request.ack_batches)
        if [claim.claim_token for claim in request.claim_requests] == [2]:
            self.job_ids = [job.id for job in response.claim_results[0].jobs]
            assert self.resume.wait(60)
            if self.is_lost:
                raise OutcomeUnknown("the response was lost")
        return response

    def wait_for_overlap(self):
        wait_until(lambda: self.job_ids and self.acknowledged_count)


@pytest.fixture
def delayed(app, monkeypatch):
    monkeypatch.setattr(poller.PrefetchController, "get_claim_size", lambda *_: CLAIM_SIZE)
    monkeypatch.setattr(poller, "MAX_BUFFER_AGE", inf)
    app.queue("default", concurrency=1)
    store = app._producer.store
    monkeypatch.setattr(store, "ack_and_claim", delayed := DelayedResponse(store.ack_and_claim))
    yield delayed
    delayed.resume.set()


def test_jobs_start_oldest_first(app, record_call, calls, delayed):
    app.enqueue_many(map(record_call.job, range(JOB_COUNT)))
    with app.worker():
        delayed.wait_for_overlap()
        assert calls == list(range(len(calls)))
        delayed.resume.set()
        wait_until(lambda: not app.jobs())
    assert calls == list(range(JOB_COUNT))


@pytest.mark.parametrize("key_count", [2 * CLAIM_SIZE, JOB_COUNT])
def test_lost_response_loses_no_job_and_keeps_key_order(
    app, record_call, calls, delayed, key_count
):
    app.enqueue_many(
        record_call.using(order_key=str(number % key_count)).job(number)
        for number in range(JOB_COUNT)
    )
    with app.worker():
        delayed.wait_for_overlap()
        delayed.is_lost = True
        delayed.resume.set()
        wait_until(lambda: not app.jobs())

    def get_key(number):
        return number % key_count

    assert sorted(calls, key=get_key) == sorted(range(JOB_COUNT), key=get_key)


def test_stop_releases_the_claim_in_flight(app, record_call, calls, delayed):
    app.enqueue_many(map(record_call.job, range(JOB_COUNT)))
    with app.worker():
        delayed.wait_for_overlap()
        delayed.resume.set()
    assert count_unattempted_jobs(app) == len(app.jobs(limit=JOB_COUNT)) == JOB_COUNT - len(calls)


def test_job_of_the_claim_in_flight_can_be_cancelled(
    app, record_call, calls, latch, delayed, monkeypatch
):
    def list_requests_and_resume(worker_id=None):
        if (requests := list_requests(worker_id)) and worker_id is not None:
            delayed.resume.set()
        return requests

    store = app._producer.store
    list_requests = store.list_cancellation_requests
    monkeypatch.setattr(store, "list_cancellation_requests", list_requests_and_resume)
    jobs = list(map(record_call.job, range(JOB_COUNT)))
    jobs.insert(CLAIM_SIZE - 1, app.task(latch.hold, name="hold").job())
    app.enqueue_many(jobs)
    with app.worker():
        delayed.wait_for_overlap()
        assert record_call.handle(delayed.job_ids[-1]).cancel()
        latch.open()
        wait_until(lambda: not app.jobs())
    assert len(calls) == JOB_COUNT - 1


def test_partitions_that_are_claimed_in_groups_keep_their_order_and_limit(app, monkeypatch):
    monkeypatch.setattr(poller.PrefetchController, "get_claim_size", lambda *_: 2500)
    monkeypatch.setattr(poller, "MAX_BUFFER_AGE", inf)
    partition_count, numbers_by_partition, running_keys = 700, defaultdict(list), set()
    app.queue("default", partition_concurrency=1)

    @app.task(retry=sendoff.Retry(attempts=1))
    async def record(number: int) -> None:
        key = sendoff.current().partition_key
        assert key not in running_keys
        running_keys.add(key)
        await asyncio.sleep(0)
        numbers_by_partition[int(key)].append(number)
        running_keys.remove(key)

    numbers = range(5 * partition_count)
    app.enqueue_many(
        record.using(partition_key=str(number % partition_count)).job(number) for number in numbers
    )
    app.drain()
    assert numbers_by_partition == {
        index: list(numbers[index::partition_count]) for index in range(partition_count)
    }
