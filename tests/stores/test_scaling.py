"""The cost of a store operation must not grow with rows that it has no use for."""

import pytest
from msgspec import to_builtins

import sendoff
from sendoff.core.claim import AckAndClaimRequest, ClaimRequest
from sendoff.core.job import MAX_FAILURE_COUNT
from tests.stores.database import execute, transaction
from tests.stores.manual_worker import ManualWorker
from tests.stores.work_counts import count_postgres_buffers, count_sqlite_steps

pytestmark = pytest.mark.stores("sqlite", "postgres")


def get_store(app):
    return app._state.get_checked_store()


def name_table(url, name):
    return f"sendoff_{name}" if url.startswith("sqlite") else f"sendoff.{name}"


def run_full_maintenance(app):
    while get_store(app).run_maintenance(full_scan=True).has_more:
        pass


def test_expired_keys_of_pending_jobs_are_not_scanned_again(app, url, clock, calls):
    @app.task(idempotency_window=1)
    def remind(index: int) -> None:
        calls.append(index)

    def enqueue_reminders(count):
        return app.enqueue_many(
            remind.using(idempotency_key=str(index), delay=86400).job(index)
            for index in range(count)
        )

    first_handle = enqueue_reminders(3000)[0]
    clock.advance(10)
    run_full_maintenance(app)
    if url.startswith("sqlite"):
        assert count_sqlite_steps(get_store(app), lambda: run_full_maintenance(app)) < 3000
    else:
        assert count_postgres_buffers(url, "run_maintenance", {"full_scan": True}) < 300
    assert enqueue_reminders(1)[0].id == first_handle.id

    clock.advance(86400)
    app.drain()
    assert len(calls) == 3000
    assert enqueue_reminders(1)[0].id != first_handle.id
    clock.advance(3700)
    run_full_maintenance(app)
    assert execute(url, f"SELECT count(*) FROM {name_table(url, 'idempotency_keys')}") == [1]


@pytest.mark.stores("postgres")
@pytest.mark.parametrize(("capacity", "overflow"), [(1_000_000, "reject"), (1000, "shed")])
def test_keyed_bulk_enqueue_updates_few_rows(app, url, record_call, capacity, overflow):
    for queue in "ab":
        app.queue(queue, capacity=capacity, overflow=overflow)
        record_call.using(queue=queue).enqueue(0)
    jobs = [
        record_call.using(queue="ab"[index % 2], order_key=str(index)).job(index)
        for index in range(6000)
    ]
    with transaction(url) as tx:
        handles = app.enqueue_many(jobs, tx=tx)
        [update_count] = tx.execute(
            "SELECT sum(n_tup_upd) FROM pg_stat_xact_user_tables"
        ).fetchone()
    stored_count = sum(handle.id is not None for handle in handles)
    assert stored_count == min(6000, 2 * (capacity - 1))
    assert sum(status.shed for status in app.status()) == 6000 - stored_count
    # A slot of the small queue holds one permit, so each accepted job updates one.
    assert update_count < (100 if overflow == "reject" else stored_count + 100)
    free_counts = execute(url, "SELECT sum(free) FROM sendoff.capacity_permits")
    assert free_counts == [2 * (capacity - 1) - stored_count]


@pytest.mark.parametrize("attempt_count", [12, MAX_FAILURE_COUNT + 7])
def test_repeated_errors_are_stored_once_and_read_whole(app, url, attempt_count):
    def build_message(attempt):
        return f"error {attempt % 2}"

    @app.task(retry=sendoff.Retry(attempts=attempt_count, base=0))
    def fail() -> None:
        raise ValueError(build_message(sendoff.current().attempt))

    fail.enqueue()
    app.drain()
    [job] = app.jobs(state="dead")
    assert len(job.failures) == min(attempt_count, MAX_FAILURE_COUNT)
    for failure in job.failures:
        assert failure.error.startswith(f"ValueError: {build_message(failure.attempt)}")
    [stored] = execute(url, f"SELECT CAST(failures AS text) FROM {name_table(url, 'jobs')}")
    # The first failure, and the latest of each of the two errors.
    assert stored.count("ValueError: error") == 3 * job.failures[0].error.count("ValueError: error")


@pytest.mark.parametrize(("burst_priority", "urgent_priority"), [(0, 100), (-5, 0), (3, 4)])
def test_urgent_job_starts_first_in_a_burst_of_due_jobs(
    app, clock, record_call, burst_priority, urgent_priority
):
    app.enqueue_many([record_call.using(delay=10, priority=burst_priority).job(0)] * 6000)
    record_call.using(delay=1000, priority=1000).enqueue(1)
    urgent = record_call.using(delay=11, priority=urgent_priority).enqueue(2)
    clock.advance(20)
    assert ManualWorker(app).claim(1) == [urgent.id]


@pytest.fixture(params=["unknown task", "other App"])
def foreign_backlog(request, url):
    """20,000 ready jobs that `app` cannot run, in two priorities."""
    is_other_app = request.param == "other App"
    other = sendoff.App(url, name="other" if is_other_app else None)

    @other.task(name="note" if is_other_app else "export")
    def export() -> None: ...

    other.enqueue_many(export.using(priority=index // 10_000).job() for index in range(20_000))
    yield other
    other.close()


def claim_jobs(app, limit):
    request = ClaimRequest(1, "default", ("note", "unused"), limit, app="")
    [result] = get_store(app).ack_and_claim(AckAndClaimRequest(1, [], [request])).claim_results
    return result


@pytest.mark.stores("sqlite")
def test_sqlite_claim_does_not_read_foreign_jobs(app, url, record_call, foreign_backlog):
    assert not claim_jobs(app, 10).jobs
    handles = app.enqueue_many([record_call.job(0)] * 5000)
    urgent = record_call.using(priority=1).enqueue(1)
    jobs = []
    assert count_sqlite_steps(get_store(app), lambda: jobs.extend(claim_jobs(app, 3).jobs)) < 15_000
    assert [job.id for job in jobs] == [urgent.id, handles[0].id, handles[1].id]

    execute(url, "DELETE FROM sendoff_jobs")
    run_full_maintenance(app)
    assert not execute(url, "SELECT name FROM sqlite_master WHERE name GLOB '*ready_by_task'")


@pytest.mark.stores("sqlite")
def test_sqlite_partitioned_claim_does_not_read_foreign_jobs(app, record_call, foreign_backlog):
    assert not claim_jobs(app, 10).jobs
    app.enqueue_many(record_call.using(partition_key=key).job(0) for key in "a" * 3000 + "b" * 3000)
    jobs = []
    assert count_sqlite_steps(get_store(app), lambda: jobs.extend(claim_jobs(app, 4).jobs)) < 15_000
    assert sorted(job.partition_key for job in jobs) == [*"aabb"]


@pytest.mark.stores("postgres")
def test_postgres_cursors_skip_foreign_jobs(app, url, record_call, foreign_backlog):
    cursors = to_builtins(claim_jobs(app, 10).cursors)
    record_call.enqueue(1)
    claim = to_builtins(ClaimRequest(2, "default", ("note",), 10, app="")) | {"cursors": cursors}
    request = {"worker_id": 1, "ack_batches": [], "claim_requests": [claim]}
    assert len(cursors) == 2
    assert count_postgres_buffers(url, "ack_and_claim", request) < 150
    app.drain()
    assert not app.jobs(after=20_000)
