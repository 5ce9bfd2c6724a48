"""The guarantees of order keys for a worker that acknowledges and claims in one round trip.

On PostgreSQL such a worker leases the key and reads its next jobs ahead.
"""

from collections import defaultdict

import pytest

import sendoff
from sendoff.core.claim import AckAndClaimRequest, AckBatch, ClaimRequest, Outcome
from sendoff.core.job import JobFilter
from tests.stores.database import execute, transaction
from tests.stores.manual_worker import ManualWorker
from tests.support.waiting import get_queue_status, wait_until


@pytest.fixture
def worker(app):
    return ManualWorker(app)


@pytest.fixture
def keyed(record_call):
    return record_call.using(order_key="key")


@pytest.fixture
def start_key(app, worker, keyed):
    """Enqueue a key's jobs, and run the first. Returns the other ids, of which one is claimed."""

    def enqueue_and_start(*options):
        jobs = [keyed.using(**job_options).job(1) for job_options in ({}, *options)]
        first_id, *job_ids = (handle.id for handle in app.enqueue_many(jobs))
        assert worker.claim() == [first_id]
        assert worker.finish_and_claim(first_id) == job_ids[:1]
        return job_ids

    return enqueue_and_start


def list_states(app):
    return [job.state for job in app.jobs()]


@pytest.mark.stores("postgres")
def test_lease_lasts_until_the_key_has_no_job(url, worker, start_key):
    first, second = start_key({}, {})
    assert worker.finish_and_claim(first) == [second]
    assert execute(url, "SELECT sequence_key FROM sendoff.key_leases") == ["key"]
    assert worker.finish_and_claim(second) == []
    assert execute(url, "SELECT sequence_key FROM sendoff.key_leases") == []


def test_running_successor_holds_its_key_and_cannot_be_deleted(app, keyed, start_key):
    running, _ = start_key({}, {})
    keyed.enqueue(1)
    assert ManualWorker(app).claim() == []
    assert list_states(app) == ["running", "waiting", "waiting"]
    status = get_queue_status(app)
    assert (status.running, status.waiting, status.ready) == (1, 2, 0)
    store = app._producer.store
    for sequence_key in ("key", None):
        heads = JobFilter(queue="default", sequence_key=sequence_key, heads_only=True, limit=1)
        assert [(job.id, job.holds_key) for job in store.list_jobs(heads)] == [(running, True)]
    assert store.delete_jobs(JobFilter(running, states=("ready", "waiting"))) == []


def test_cancelled_follower_is_skipped(app, worker, record_call, start_key):
    running, cancelled, last = start_key({}, {}, {})
    assert record_call.handle(cancelled).cancel()
    assert worker.finish_and_claim(running) == [last]


def test_expired_follower_is_skipped_and_its_retry_runs_last(app, clock, worker, start_key):
    running, expired, next_id = start_key({}, {"expires": 5}, {})
    clock.advance(10)
    assert app._producer.store.run_maintenance(full_scan=False).expired_ids == [expired]
    assert app.retry(all=True) == 1
    assert worker.finish_and_claim(running) == [next_id]
    assert worker.finish_and_claim(next_id) == [expired]


def test_crash_is_charged_to_the_running_successor_only(app, worker, start_key):
    running, follower, _ = start_key({}, {}, {})
    worker.crash()
    assert [job.crashes for job in app.jobs()] == [1, 0, 0]
    other_worker = ManualWorker(app)
    assert other_worker.claim() == [running]
    assert worker.finish_and_claim(running) == []
    assert other_worker.finish_and_claim(running) == [follower]


@pytest.mark.parametrize("state", ["scheduled", "dead"])
def test_failed_successor_holds_its_key(app, clock, worker, start_key, state):
    failed, follower = start_key({}, {})
    outcome = Outcome(failed, state, 1, 5, "error", holds_key=True)
    assert worker.finish_and_claim(outcome) == []
    assert list_states(app) == [state, "waiting"]
    clock.advance(5)
    app.retry(all=True)
    assert worker.claim() == [failed]
    assert worker.finish_and_claim(failed) == [follower]


def test_paused_queue_starts_no_successor(app, worker, start_key):
    running, follower = start_key({}, {})
    app.pause("default")
    assert worker.finish_and_claim(running) == []
    app.resume("default")
    assert ManualWorker(app).claim() == [follower]


def test_key_moves_to_another_worker_if_its_worker_claims_nothing(app, worker, start_key):
    running, follower = start_key({}, {})
    worker.finish(running)
    assert ManualWorker(app).claim() == [follower]


def test_keys_beyond_the_claim_limit_go_to_other_workers(app, worker, record_call):
    jobs = [record_call.using(order_key=key).job(1) for key in "abc" * 3]
    job_ids = [handle.id for handle in app.enqueue_many(jobs)]
    assert worker.finish_and_claim(*worker.claim()) == job_ids[3:6]
    assert worker.finish_and_claim(*job_ids[3:6], limit=1) == job_ids[6:7]
    assert ManualWorker(app).claim() == job_ids[7:]


@pytest.mark.parametrize("order_key", [None, "other"])
def test_successor_does_not_overtake_a_higher_priority(worker, record_call, start_key, order_key):
    running, follower = start_key({}, {})
    urgent = record_call.using(priority=1, order_key=order_key).enqueue(1).id
    assert worker.finish_and_claim(running, limit=1) == [urgent]
    assert worker.finish_and_claim(urgent, limit=1) == [follower]


def test_delayed_job_is_not_overtaken_by_a_later_job(clock, worker, keyed, start_key):
    running, follower, delayed = start_key({}, {}, {"delay": 5})
    clock.advance(10)
    later = keyed.enqueue(1).id
    for finished, expected in ((running, follower), (follower, delayed), (delayed, later)):
        assert worker.finish_and_claim(finished) == [expected]


@pytest.mark.stores("postgres")
def test_late_commit_waits_for_the_lease_and_precedes_later_jobs(
    app, url, worker, keyed, start_key
):
    with transaction(url) as tx:
        late = keyed.using(tx=tx).enqueue(1).id
        [running] = start_key({})
    later = keyed.enqueue(1).id
    assert ManualWorker(app).claim() == []
    assert worker.finish_and_claim(running) == [late]
    assert worker.finish_and_claim(late) == [later]


@pytest.mark.parametrize("ordered", [True, False])
def test_leased_key_keeps_its_order_when_ordered_changes(app, worker, keyed, start_key, ordered):
    app.queue("default", ordered=not ordered)
    running, follower = start_key({}, {})
    app.queue("default", ordered=ordered)
    later = keyed.enqueue(1).id
    assert ManualWorker(app).claim() == []
    assert worker.finish_and_claim(running) == [follower]
    assert worker.finish_and_claim(follower) == [later]


@pytest.mark.stores("sqlite", "postgres")
def test_successor_completes_in_a_transaction(app, url, calls):
    @app.task(name="step", retry=sendoff.Retry(attempts=2, base=0.001))
    def step(number: int) -> None:
        job = sendoff.current()
        if number % 3 == 2:
            with transaction(url) as tx:
                job.complete(tx=tx)
                if number == 5 and job.attempt == 1:
                    tx.rollback()
        calls.append(number)

    app.enqueue_many(map(step.using(order_key="key").job, range(9)))
    with app.worker():
        wait_until(lambda: not app.jobs())
    assert sorted(calls) == [0, 1, 2, 3, 4, 5, 5, 6, 7, 8]


def test_long_keys_keep_their_order_across_workers_and_failures(app):
    numbers_by_key = defaultdict(list)

    @app.task(name="step")
    async def step(number: int) -> None:
        job = sendoff.current()
        if number % 397 == 0 and job.attempt == 1:
            raise sendoff.RetryIn(0.001)
        numbers_by_key[job.order_key].append(number)

    with app.worker(), app.worker(), app.worker():
        for start in range(0, 4000, 1000):
            numbers = range(start, start + 1000)
            app.enqueue_many(step.using(order_key=str(each % 40)).job(each) for each in numbers)
        wait_until(lambda: not app.jobs())
    assert numbers_by_key == {str(key): list(range(key, 4000, 40)) for key in range(40)}


def test_leased_key_does_not_starve_a_partition(worker, record_call, start_key):
    running, *followers = start_key({}, {}, {}, {})
    partitioned = record_call.using(partition_key="tenant").enqueue(1).id
    claimed_ids = worker.finish_and_claim(running, limit=1)
    claimed_ids += worker.finish_and_claim(*claimed_ids, limit=1)
    assert set(claimed_ids) == {followers[0], partitioned}


def test_isolated_claim_in_the_same_round_trip_starts_no_second_job(app, keyed):
    first, second, _ = (handle.id for handle in app.enqueue_many(map(keyed.job, range(3))))
    store = app._producer.store
    store.register_worker(0, "manual")

    def claim(ack_batches, *requests):
        response = store.ack_and_claim(AckAndClaimRequest(0, ack_batches, [*requests], None, True))
        return [job.id for result in response.claim_results for job in result.jobs]

    assert claim([], ClaimRequest(1, "default", ("note",), 10)) == [first]
    keyed.enqueue(3)
    isolated = ClaimRequest(2, "default", ("note",), 10, isolated=True)
    ordinary = ClaimRequest(3, "default", ("note",), 10)
    assert claim([AckBatch(1, "default", [first])], isolated, ordinary) == [second]
