"""Claims serve a queue's partitions round-robin, within each partition's limits."""

from collections import Counter

import pytest

from sendoff.core.claim import MAX_CLAIM_BYTES
from tests.stores.database import execute, transaction
from tests.stores.manual_worker import ManualWorker


@pytest.fixture
def add_jobs(app, record_call):
    """Enqueues `count` jobs in the partition `key`, and returns their ids."""

    def add_jobs(key, count=1, argument=0, **options):
        task = record_call.using(partition_key=key, **options)
        return [handle.id for handle in app.enqueue_many(task.job(argument) for _ in range(count))]

    return add_jobs


def get_keys(app, job_ids):
    keys = {job.id: job.partition_key or "-" for job in app.jobs(limit=10_000)}
    return "".join(keys[job_id] for job_id in job_ids)


@pytest.mark.parametrize("limit", [1, 2, 5, 100])
def test_partitions_are_served_round_robin(app, add_jobs, limit):
    for key, count in {"a": 6, "b": 1, None: 3, "c": 4}.items():
        add_jobs(key, count)
    worker = ManualWorker(app)
    job_ids = [job_id for claim in iter(lambda: worker.claim(limit), []) for job_id in claim]
    assert get_keys(app, job_ids) == "-abc-ac-acacaa"


def test_new_partition_starts_within_one_round_of_a_backlog(app, add_jobs):
    app.queue("default", global_concurrency=1, capacity=50_000)
    add_jobs("large", 20_000)
    add_jobs("other", 10)
    worker = ManualWorker(app)
    [running_id] = worker.claim()
    [new_id] = add_jobs("a new one")
    worker.finish(running_id)
    worker.finish(*worker.claim())
    assert worker.claim() == [new_id]


def test_priority_applies_within_a_partition(app, add_jobs):
    [low], [high], [other] = add_jobs("b"), add_jobs("b", priority=9), add_jobs("a", priority=-9)
    assert ManualWorker(app).claim() == [other, high, low]


@pytest.mark.stores("postgres")
@pytest.mark.parametrize("locked_index", [0, 1, 2])
def test_claim_skips_a_locked_job_without_exceeding_concurrency(app, url, add_jobs, locked_index):
    app.queue("default", partition_concurrency=3)
    a_ids, b_ids = add_jobs("a", 5), add_jobs("b", 5)
    locked_id = a_ids.pop(locked_index)
    with transaction(url) as connection:
        connection.execute("SELECT FROM sendoff.jobs WHERE id = %s FOR UPDATE", [locked_id])
        job_ids = ManualWorker(app).claim()
    assert (job_ids[::2], job_ids[1::2]) == (a_ids[:3], b_ids[:3])


def test_concurrency_holds_across_workers_and_crashes(app, add_jobs):
    app.queue("default", partition_concurrency=2)
    app.configure_partition("default", "b", concurrency=3)
    for key in ("a", "b", None):
        add_jobs(key, 5)
    first, second = ManualWorker(app), ManualWorker(app)
    first_ids = first.claim(3)
    assert get_keys(app, first_ids) == "-ab"
    assert Counter(get_keys(app, second.claim())) == {"-": 4, "a": 1, "b": 2}
    assert second.claim() == []
    assert second.last_result.has_more
    statuses = app._producer.store.list_partitions("default")
    assert [(status.key, status.running, status.throttled_by) for status in statuses] == [
        ("a", 2, "concurrency"),
        ("b", 3, "concurrency"),
    ]
    first.crash()
    assert sorted(second.claim()) == sorted(first_ids)
    second.finish(first_ids[1])
    assert get_keys(app, second.claim()) == "a"


def test_waiting_and_delayed_jobs_hold_no_slot(app, add_jobs):
    app.queue("default", partition_concurrency=2)
    head, follower = add_jobs("a", 2, order_key="first")
    add_jobs("a", delay=3600)
    [other_head] = add_jobs("a", order_key="second")
    [last_head] = add_jobs("a", order_key="third")
    worker = ManualWorker(app)
    assert worker.claim() == [head, other_head]
    worker.finish(head)
    assert worker.claim() == [follower]
    worker.finish(follower)
    assert worker.claim() == [last_head]


def test_paused_partition_keeps_its_jobs_until_it_is_resumed(app, add_jobs):
    app.configure_partition("default", "a", paused=True)
    paused_ids, other_ids = add_jobs("a", 2), add_jobs("b", 2)
    worker = ManualWorker(app)
    assert worker.claim() == other_ids
    assert not worker.last_result.has_more
    app.reset_partition("default", "a")
    assert worker.claim() == paused_ids


def test_rate_holds_for_each_partition(app, clock, add_jobs):
    app.queue("default", partition_rate="10/s")
    app.configure_partition("default", "b", rate="40/s")
    add_jobs("a", 100), add_jobs("b", 200), add_jobs(None, 100)
    workers, job_ids, elapsed = [ManualWorker(app), ManualWorker(app)], [], 0
    while elapsed < 3:
        workers.reverse()
        job_ids += workers[0].claim(1000)
        assert workers[1].claim(1000) == []
        assert workers[1].last_result.is_limited
        delay = workers[1].last_result.due_in + 0.005
        clock.advance(delay)
        elapsed += delay
    assert Counter(get_keys(app, job_ids)) == pytest.approx({"a": 30, "b": 120, "-": 100}, rel=0.05)


def test_queue_rate_is_shared_by_the_partitions(app, clock, add_jobs):
    app.queue("default", rate="1/s")
    add_jobs("a", 3), add_jobs("b", 3)
    worker, job_ids = ManualWorker(app), []
    for _ in range(4):
        job_ids += worker.claim() + worker.claim()
        clock.advance(1.1)
    assert get_keys(app, job_ids) == "abab"


def test_claim_stops_at_its_size_limit(app, add_jobs):
    for key in "abcdefghij":
        add_jobs(key, argument="x" * (MAX_CLAIM_BYTES // 9))
    worker = ManualWorker(app)
    assert get_keys(app, worker.claim()) == "abcdefgh"
    assert worker.last_result.has_more
    assert get_keys(app, worker.claim()) == "ij"


def test_scan_of_throttled_partitions_is_bounded_and_resumes(app, record_call, add_jobs):
    app.queue("default", partition_concurrency=1)
    app.enqueue_many(
        record_call.using(partition_key=f"key {index % 2500}").job(0) for index in range(5000)
    )
    assert len(ManualWorker(app).claim(5000)) == 2500
    new_ids = add_jobs("new")
    worker = ManualWorker(app)
    claims = [worker.claim(10, full_scan=False) for _ in range(3)]
    assert claims[0] == []
    assert new_ids in claims


@pytest.mark.stores("sqlite", "postgres")
def test_empty_partition_leaves_no_row(app, store, url, clock, add_jobs):
    def count_rows(table):
        prefix = "sendoff." if store == "postgres" else "sendoff_"
        return execute(url, f"SELECT count(*) FROM {prefix}{table}")[0]

    app.queue("default", partition_rate="1/s")
    app.configure_partition("default", "a", concurrency=1, rate="2/s")
    add_jobs("a"), add_jobs("b")
    worker = ManualWorker(app)
    worker.finish(*worker.claim())
    app._producer.store.run_maintenance(full_scan=False)
    assert count_rows("partition_buckets") == 2
    clock.advance(2)
    app._producer.store.run_maintenance(full_scan=False)
    app.reset_partition("default", "a")
    assert (count_rows("partition_buckets"), count_rows("partition_overrides")) == (0, 0)
