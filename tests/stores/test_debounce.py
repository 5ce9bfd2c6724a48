"""Enqueues of one task and debounce key collapse into one job with the latest arguments."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import sendoff
from sendoff.core import debounce
from sendoff.monitoring.explain import explain_job
from sendoff.monitoring.snapshot import StoreSnapshot
from tests.stores.database import connect, execute, transaction
from tests.stores.manual_worker import ManualWorker
from tests.support.latch import latch  # noqa: F401
from tests.support.waiting import wait_until

LIST_ADVISORY_WAITS = (
    "SELECT pid FROM pg_stat_activity "
    "WHERE datname = current_database() AND wait_event = 'advisory'"
)

durable_stores = pytest.mark.stores("sqlite", "postgres")
postgres_only = pytest.mark.stores("postgres")


@pytest.fixture
def debounced(record_call, clock):
    return record_call.using(debounce_key="doc:1", debounce_delay=5, debounce_max_delay=12)


@pytest.fixture
def immediate(record_call):
    return record_call.using(debounce_key="doc:1")


def merge_jobs(app):
    while app._get_store().run_maintenance(full_scan=False).has_more:
        pass


def count_rows(url, table):
    separator = "_" if url.startswith("sqlite") else "."
    return execute(url, f"SELECT count(*) FROM sendoff{separator}{table}")[0]


def explain(app, handle):
    return explain_job(StoreSnapshot(app._get_store()), handle.id)


def test_the_latest_arguments_run_once_after_the_delay(app, enqueue, debounced, clock, calls):
    enqueue(debounced.job(1), debounced.job(2))
    clock.advance(4)
    app.drain()
    enqueue(debounced.job(3))
    clock.advance(4.9)
    app.drain()
    assert calls == []
    clock.advance(0.2)
    app.drain()
    assert (calls, app.jobs()) == ([3], [])


@pytest.mark.parametrize("merges_each_enqueue", [True, False])
def test_the_max_delay_counts_from_the_first_enqueue(app, debounced, clock, merges_each_enqueue):
    worker = ManualWorker(app)
    for value in range(4):
        handle = debounced.enqueue(value)
        if merges_each_enqueue:
            assert worker.claim() == []
        clock.advance(2.9)
    assert worker.claim() == []
    clock.advance(0.5)
    assert worker.claim() == [handle.id]

    worker.finish(handle.id)
    handle = debounced.enqueue(4)
    clock.advance(4.9)
    assert worker.claim() == []
    clock.advance(0.2)
    assert worker.claim() == [handle.id]


def test_the_options_of_the_latest_enqueue_apply(app, debounced, calls, record_call):
    record_call.enqueue("plain")
    debounced.using(queue="other").enqueue(1)
    merge_jobs(app)
    debounced.using(debounce_delay=0, priority=5).enqueue(2)
    assert ManualWorker(app).claim(limit=1) == [app.jobs()[-1].id]
    assert [job.queue for job in app.jobs()] == ["default", "default"]


def test_a_backlog_cannot_starve_a_hot_key(app, debounced, record_call, clock):
    worker = ManualWorker(app)
    debounced.enqueue(1)
    clock.advance(20)
    record_call.enqueue("backlog")
    merge_jobs(app)
    clock.advance(1)
    latest = debounced.enqueue(2)
    assert worker.claim(limit=1) == [latest.id]


def test_keys_and_tasks_are_separate(app, immediate, record_call, calls):
    other_task = app.task(lambda value: calls.append(value), name="other")
    immediate.enqueue("first key")
    immediate.using(debounce_key="doc:2").enqueue("second key")
    immediate.using(debounce_key=None).enqueue("no key")
    record_call.using(order_key="doc:1").enqueue("order key")
    other_task.using(debounce_key="doc:1").enqueue("other task")
    app.drain()
    assert len(calls) == 5


@durable_stores
def test_apps_are_separate(url, calls):
    with (
        closing(sendoff.App(url, name="a")) as first,
        closing(sendoff.App(url, name="b")) as second,
    ):
        for app in first, second:
            task = app.task(lambda value: calls.append(value), name="shared")
            task.using(debounce_key="key").enqueue(len(app.jobs()))
        first.drain()
        second.drain()
    assert len(calls) == 2


def test_enqueues_during_a_run_cause_one_run_after_it(app, immediate):
    first_worker, second_worker = ManualWorker(app), ManualWorker(app)
    running = immediate.enqueue(1)
    assert first_worker.claim() == [running.id]
    immediate.enqueue(2)
    assert second_worker.claim() == []
    latest = immediate.enqueue(3)
    assert second_worker.claim() == []
    first_worker.finish(running.id)
    assert second_worker.claim() == [latest.id]
    assert len(app.jobs()) == 1


def test_a_batch_of_finished_jobs_unblocks_every_key(app, calls):
    @app.batch(size=50)
    def save(keys: list[int]) -> None:
        calls.extend(keys)
        app.enqueue_many(build_job(key, key + 100) for key in keys if key < 100)
        merge_jobs(app)

    def build_job(key, value):
        return save.using(debounce_key=str(key)).job(value)

    app.enqueue_many(build_job(key, key) for key in range(50))
    app.drain()
    assert sorted(calls) == [*range(50), *range(100, 150)]


def test_a_crash_does_not_lose_the_latest_arguments(app, immediate, calls):
    worker = ManualWorker(app)
    immediate.enqueue(1)
    worker.claim()
    immediate.enqueue(2)
    merge_jobs(app)
    worker.crash()
    app.drain()
    assert calls[-1] == 2


def test_a_newer_enqueue_replaces_a_retry(app, clock, calls):
    @app.task(retry=sendoff.Retry(attempts=5))
    def save(value: int) -> None:
        calls.append(value)
        if value == 1:
            debounced.enqueue(2)
            merge_jobs(app)
            raise sendoff.RetryIn(3600)

    debounced = save.using(debounce_key="key", debounce_delay=5, debounce_max_delay=6)
    debounced.enqueue(1)
    clock.advance(5)
    app.drain()
    clock.advance(4)
    app.drain()
    assert calls == [1]
    clock.advance(1)
    app.drain()
    assert (calls, app.jobs()) == ([1, 2], [])


def test_a_dead_job_blocks_nothing_and_is_retried_only_while_it_is_the_latest(app):
    @app.task(name="note")
    def fail(value: int) -> None:
        raise sendoff.Permanent("no")

    debounced, worker = fail.using(debounce_key="key"), ManualWorker(app)
    dead = debounced.enqueue(1)
    app.drain()
    app.retry(dead.id)
    app.drain()
    assert [len(job.failures) for job in app.jobs(state="dead")] == [2]

    latest = debounced.enqueue(2)
    assert worker.claim() == [latest.id]
    worker.finish(latest.id)
    assert [job.id for job in app.jobs()] == [dead.id]
    app.retry(dead.id)
    assert app.jobs() == []


def test_an_ordered_queue_still_runs_one_job_at_a_time(app, immediate, record_call):
    app.queue("default", ordered=True)
    worker = ManualWorker(app)
    first = record_call.enqueue(0)
    assert worker.claim() == [first.id]
    immediate.enqueue(1)
    assert worker.claim() == []
    latest = immediate.enqueue(2)
    assert worker.claim() == []
    worker.finish(first.id)
    assert worker.claim() == [latest.id]


@durable_stores
def test_a_rolled_back_enqueue_changes_nothing(app, url, debounced, clock, calls):
    debounced.enqueue("committed")
    clock.advance(4)
    with transaction(url) as tx:
        debounced.using(tx=tx).enqueue("rolled back")
        tx.rollback()
    clock.advance(1)
    app.drain()
    assert calls == ["committed"]


@postgres_only
@pytest.mark.parametrize(
    ("before_commit", "expected"),
    [(lambda app: None, ["slow"]), (merge_jobs, ["slow"]), (sendoff.App.drain, ["fast", "slow"])],
    ids=["unmerged", "merged", "finished"],
)
def test_the_last_commit_wins(app, url, immediate, calls, before_commit, expected):
    immediate.enqueue("earlier")
    with transaction(url) as tx:
        immediate.using(tx=tx).enqueue("slow")
        immediate.enqueue("fast")
        before_commit(app)
    app.drain()
    assert calls == expected


@postgres_only
def test_open_transactions_block_neither_each_other_nor_workers(app, url, immediate, calls):
    immediate.enqueue("committed")
    with closing(connect(url)) as first, closing(connect(url)) as second:
        immediate.using(tx=first).enqueue("first")
        immediate.using(tx=second).enqueue("second")
        app.drain()
        second.commit()
        first.commit()
    app.drain()
    assert calls == ["committed", "first"]


@postgres_only
def test_a_claim_during_a_merge_does_not_take_the_outdated_job(app, url, immediate):
    worker = ManualWorker(app)
    immediate.enqueue(1)
    merge_jobs(app)
    latest = immediate.enqueue(2)
    with ThreadPoolExecutor() as pool:
        with transaction(url) as tx:
            tx.execute("SELECT pg_advisory_xact_lock(sendoff.get_lock_key('debounce', ''))")
            claim = pool.submit(worker.claim)
            wait_until(lambda: claim.done() or execute(url, LIST_ADVISORY_WAITS))
        assert claim.result() == [latest.id]


@postgres_only
def test_a_locked_job_is_merged_after_its_lock_is_released(app, url, immediate, calls):
    locked = immediate.enqueue(1)
    merge_jobs(app)
    with transaction(url) as tx:
        tx.execute("SELECT FROM sendoff.jobs WHERE id = %s FOR UPDATE", [locked.id])
        immediate.enqueue(2)
        merge_jobs(app)
    app.drain()
    assert calls == [2]


@pytest.mark.parametrize("is_merged", [True, False])
def test_a_replaced_handle_leads_to_its_replacement(app, debounced, is_merged):
    handles = [debounced.enqueue(value) for value in range(3)]
    if is_merged:
        merge_jobs(app)
    explanation = explain(app, handles[0])
    assert explanation.reason == "replaced"
    assert f"replaced by job {handles[2].id}" in explanation.text
    assert app.cancel(handles[1].id) == 1
    assert app.jobs() == []
    assert not handles[0].cancel()
    assert "was cancelled" in explain(app, handles[0]).text


def test_every_handle_gets_the_result_of_its_replacement(app, clock):
    @app.task(keep=60)
    def double(value: int) -> int:
        return value * 2

    handles = []
    for value in range(4):
        handles.append(double.using(debounce_key="key").enqueue(value))
        merge_jobs(app)
    app.drain()
    later = double.using(debounce_key="key").enqueue(10)
    app.drain()
    assert [handle.result(0) for handle in handles] == [6] * 4
    assert asyncio.run(double.handle(handles[1].id).aresult(0)) == 6
    assert later.result(0) == 20


def test_handles_survive_the_merge_of_two_bursts(app, immediate):
    worker = ManualWorker(app)
    handles = app.enqueue_many(immediate.job(value) for value in range(3))
    worker.claim()
    handles += app.enqueue_many(immediate.job(value) for value in range(2))
    merge_jobs(app)
    worker.crash()
    latest = immediate.enqueue(9)
    merge_jobs(app)
    assert all(f"job {latest.id}," in explain(app, handle).text for handle in handles)


def test_replaced_jobs_release_their_capacity(app, immediate, calls):
    app.queue("default", capacity=3, overflow="reject")
    for value in range(10):
        immediate.enqueue(value)
    app.drain()
    assert calls == [9]


def test_a_debounced_job_is_never_shed(app, immediate, calls):
    app.queue("default", capacity=2, overflow="shed")
    assert {immediate.enqueue(value).admission for value in range(5)} == {"accepted"}
    immediate.using(debounce_key="doc:2").enqueue("other")
    with pytest.raises(sendoff.QueueFull):
        immediate.enqueue(5)
    app.drain()
    assert set(calls) == {4, "other"}


def test_a_burst_larger_than_a_merge_batch_runs_once(app, immediate, calls, monkeypatch):
    monkeypatch.setattr(debounce, "MERGE_BATCH_SIZE", 7)
    app.enqueue_many(immediate.job(value) for value in range(50))
    app.drain()
    assert calls == [49]


@durable_stores
def test_a_hot_key_leaves_a_bounded_number_of_rows(app, url, immediate, monkeypatch):
    monkeypatch.setattr(debounce, "MAX_REFERENCE_COUNT", 10)
    app.pause("default")
    handles = []
    for _ in range(20):
        handles += app.enqueue_many(immediate.job(value) for value in range(4))
        merge_jobs(app)
        assert count_rows(url, "jobs") == count_rows(url, "debounced_jobs") == 1
        assert count_rows(url, "replaced_jobs") <= 21
    assert {explain(app, handles[index]).reason for index in (0, -10)} == {"replaced"}
    app.resume("default")
    app.drain()
    assert count_rows(url, "debounced_jobs") == count_rows(url, "replaced_jobs") == 0


def test_a_busy_worker_merges_and_then_runs_the_latest(app, latch, calls):  # noqa: F811
    app.queue("default", concurrency=1)

    @app.task
    def save(value: int) -> None:
        latch.hold()
        calls.append(value)

    debounced = save.using(debounce_key="key")
    with app.worker():
        debounced.enqueue(0)
        latch.wait_for(1)
        app.enqueue_many(debounced.job(value) for value in range(1, 20))
        wait_until(lambda: len(app.jobs()) == 2)
        latch.open()
        wait_until(lambda: not app.jobs())
    assert calls == [0, 19]


@pytest.mark.stores("memory")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"order_key": "a"}, "`debounce_key` and `order_key` are mutually exclusive"),
        ({"idempotency_key": "a"}, "`debounce_key` and `idempotency_key`"),
        ({"delay": 1}, "pass debounce_delay instead"),
        ({"debounce_max_delay": 4}, "debounce_max_delay=4 is less than debounce_delay=5"),
        ({"expires": 5}, "would expire before it is due"),
        ({"debounce_delay": -1}, "debounce_delay"),
        ({"debounce_key": ""}, "debounce_key"),
        ({"debounce_delay": 1, "debounce_key": None}, "require `debounce_key`"),
        ({"debounce_key": None, "debounce_delay": 1}, "require `debounce_key`"),
    ],
)
def test_invalid_options_are_refused(debounced, options, message):
    with pytest.raises(sendoff.InvalidJob, match=message):
        debounced.using(**options)


@pytest.mark.stores("memory")
def test_messages_cannot_be_debounced(app):
    with pytest.raises(sendoff.InvalidJob, match="debounce_key"):
        app.exchange("documents").using(debounce_key="key")
