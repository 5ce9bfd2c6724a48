import asyncio
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest

import sendoff
from tests.stores.database import transaction
from tests.stores.manual_worker import ManualWorker
from tests.support.waiting import get_queue_status, wait_until


@pytest.fixture
def errors():
    """What `step` raises for a name, one at each attempt, before it succeeds."""
    return defaultdict(list)


@pytest.fixture
def make_step(app, calls, errors):
    def step(name: str) -> None:
        if errors[name]:
            raise errors[name].pop(0)
        calls.append(name)

    return lambda **options: app.task(step, name="step", **options).using(order_key="key")


def test_key_runs_in_the_order_enqueued_whatever_the_priorities(app, record_call, enqueue, calls):
    jobs = [record_call.using(order_key="key", priority=number).job(number) for number in range(6)]
    enqueue(*jobs[:3])
    for job in jobs[3:]:
        enqueue(job)
    app.drain()
    assert calls == list(range(6))


def test_next_job_starts_only_once_the_one_before_is_stored_as_finished(app, calls):
    @app.task(name="look")
    async def record_states() -> None:
        await asyncio.sleep(0)
        calls.append((sendoff.current().order_key, [job.state for job in app.jobs()]))

    app.enqueue_many(record_states.using(order_key="key").job() for _ in range(3))
    app.drain()
    assert calls == [
        ("key", ["running", *["waiting"] * waiting_count]) for waiting_count in (2, 1, 0)
    ]


def test_keys_keep_their_order_across_workers_and_retries(app):
    done = defaultdict(list)

    @app.task(name="step")
    def step(number: int) -> None:
        job = sendoff.current()
        if number % 4 == 0 and job.attempt == 1:
            raise sendoff.RetryIn(0.01)
        done[job.order_key].append(number)

    keys = [step.using(order_key=key) for key in "abcde"]
    with app.worker(), app.worker(), app.worker():
        for number in range(12):
            app.enqueue_many(task.job(number) for task in keys)
        wait_until(lambda: not app.jobs())
    assert done == {key: list(range(12)) for key in "abcde"}


@pytest.mark.parametrize("error", [OSError(), sendoff.Snooze(30)], ids=["retry", "snooze"])
def test_postponed_job_keeps_its_position_while_other_keys_run(
    app, clock, make_step, errors, calls, error
):
    step = make_step()
    errors["first"].append(error)
    step.enqueue("first")
    app.drain()
    step.using(priority=9).enqueue("second")
    step.using(order_key="other").enqueue("other key")
    step.using(queue="other").enqueue("other queue")
    step.using(order_key=None).enqueue("no key")
    app.drain()
    assert sorted(calls) == ["no key", "other key", "other queue"]
    clock.advance(30)
    app.drain()
    assert calls[3:] == ["first", "second"]


def test_crashed_workers_job_keeps_its_position_and_its_key_moves_to_another(app, record_call):
    first, second = (
        record_call.using(order_key="key", priority=priority).enqueue(1).id for priority in (0, 9)
    )
    first_worker, second_worker = ManualWorker(app), ManualWorker(app)
    assert (first_worker.claim(), second_worker.claim()) == ([first], [])
    first_worker.crash()
    assert second_worker.claim() == [first]
    first_worker.finish(first)
    assert second_worker.claim() == []
    second_worker.finish(first)
    assert second_worker.claim() == [second]


@pytest.mark.parametrize(("method_name", "order"), [("retry", "abc"), ("purge", "bc")])
def test_dead_job_visibly_holds_its_key(app, make_step, errors, calls, method_name, order):
    step = make_step()
    errors["a"].append(sendoff.Permanent())
    app.enqueue_many(map(step.job, "ab"))
    app.drain()
    step.enqueue("c")
    app.drain()
    queue = get_queue_status(app)
    assert (calls, queue.held_keys, queue.dead, queue.waiting) == ([], 1, 1, 2)
    assert [job.holds_key for job in app.jobs()] == [True, False, False]
    assert getattr(app, method_name)(all=True) == 1
    app.drain()
    assert (calls, get_queue_status(app).held_keys) == (list(order), 0)


def test_on_dead_continue_frees_the_key_and_a_manual_retry_runs_last(app, make_step, errors, calls):
    step = make_step(on_dead="continue")
    errors["a"].append(sendoff.Permanent())
    app.enqueue_many(map(step.job, "ab"))
    app.drain()
    assert (calls, get_queue_status(app).held_keys) == (["b"], 0)
    step.enqueue("c")
    app.retry()
    app.drain()
    assert calls == list("bca")


def test_delayed_job_is_ordered_by_its_due_time(app, record_call, clock, calls):
    keyed_task = record_call.using(order_key="key")
    keyed_task.using(delay=10).enqueue("delayed")
    keyed_task.enqueue("at once")
    app.drain()
    assert calls == ["at once"]
    clock.advance(9)
    keyed_task.enqueue("before")
    clock.advance(2)
    keyed_task.enqueue("after")
    app.drain()
    assert calls[1:] == ["before", "delayed", "after"]


def test_delayed_job_keeps_its_position_when_thousands_become_due_with_it(
    app, record_call, clock, calls
):
    keyed_task = record_call.using(order_key="key")
    app.enqueue_many(map(record_call.using(delay=5).job, range(3000)))
    keyed_task.using(delay=6).enqueue("delayed")
    clock.advance(10)
    keyed_task.enqueue("after")
    app.drain()
    assert [value for value in calls if isinstance(value, str)] == ["delayed", "after"]


@pytest.mark.stores("postgres")
def test_workers_that_race_for_a_key_with_many_delayed_jobs_claim_its_head(app, record_call, clock):
    workers = [ManualWorker(app) for _ in range(3)]
    barrier = threading.Barrier(len(workers), timeout=60)

    def claim(worker):
        barrier.wait()
        return worker.claim()

    with ThreadPoolExecutor(len(workers)) as pool:
        for key in "abc":
            handles = app.enqueue_many(
                map(record_call.using(order_key=key, delay=5).job, range(2510))
            )
            clock.advance(5)
            claimed = wait_until(lambda: [id for ids in pool.map(claim, workers) for id in ids])
            assert claimed == [handles[0].id]


def test_clock_set_back_does_not_reorder_a_key(app, record_call, clock, calls):
    for number in range(3):
        record_call.using(order_key="key").enqueue(number)
        clock.advance(-3600)
    app.drain()
    assert calls == [0, 1, 2]


def test_expired_or_cancelled_job_frees_its_key(app, clock, make_step, errors, calls):
    step = make_step()
    errors["expires"].append(sendoff.RetryIn(600))
    errors["cancelled"].append(sendoff.RetryIn(600))
    step.using(expires=10).enqueue("expires")
    step.using(expires=10).enqueue("expires while waiting")
    cancelled = step.enqueue("cancelled")
    step.enqueue("last")
    app.drain()
    clock.advance(11)
    app.drain()
    assert [job.state for job in app.jobs()] == ["dead", "dead", "scheduled", "waiting"]
    assert cancelled.cancel()
    app.drain()
    assert calls == ["last"]


def test_ordered_queue_is_one_key(app, record_call):
    app.queue("default", ordered=True)
    tasks = [
        record_call,
        record_call.using(order_key="a", priority=1),
        record_call.using(order_key="b"),
        record_call,
    ]
    worker = ManualWorker(app)
    for id in [task.enqueue(1).id for task in tasks]:
        assert worker.claim() == [id]
        worker.finish(id)


@pytest.mark.parametrize("ordered", [True, False])
def test_key_keeps_its_order_when_its_queue_changes_ordered(app, record_call, ordered):
    ids = []
    for setting in (not ordered, ordered):
        app.queue("default", ordered=setting)
        ids += [record_call.using(order_key="key").enqueue(1).id for _ in range(2)]
    worker = ManualWorker(app)
    for id in ids:
        assert worker.claim() == [id]
        worker.finish(id)


def test_switching_ordered_off_frees_keys_that_have_no_job_from_before_the_switch(app, record_call):
    app.queue("default", ordered=True)
    old = record_call.using(order_key="a").enqueue(1)
    app.queue("default", ordered=False)
    _, *new = (record_call.using(order_key=key).enqueue(1).id for key in "abc")
    assert sorted(ManualWorker(app).claim()) == [old.id, *new]


def test_jobs_without_a_key_start_oldest_first_within_a_priority(app, record_call, calls):
    app.queue("default", concurrency=1)
    priorities = [0, 5, -5] * 10
    for number, priority in enumerate(priorities):
        record_call.using(priority=priority).enqueue(number)
    app.drain()
    assert calls == sorted(range(30), key=lambda number: -priorities[number])


@pytest.mark.stores("sqlite", "postgres")
def test_transaction_keeps_its_order_and_its_rollback_leaves_no_gap(app, url, record_call, calls):
    with transaction(url) as tx:
        keyed_task = record_call.using(order_key="key", tx=tx)
        keyed_task.enqueue("rolled back")
        tx.rollback()
        for number in range(3):
            keyed_task.using(priority=number).enqueue(number)
    app.drain()
    assert calls == [0, 1, 2]


@pytest.mark.stores("postgres")
def test_open_transaction_stalls_no_worker_and_strands_no_job(app, url, record_call, calls):
    keyed_task = record_call.using(order_key="key")
    keyed_task.enqueue("before")
    with transaction(url) as tx:
        keyed_task.using(tx=tx).enqueue("slow")
        keyed_task.enqueue("meanwhile")
        app.drain()
        assert calls == ["before", "meanwhile"]
    keyed_task.enqueue("after")
    app.drain()
    assert calls[2:] == ["slow", "after"]


@pytest.mark.stores("postgres")
def test_job_that_becomes_due_during_a_claim_is_not_overtaken(app, record_call, url, clock):
    delayed = record_call.using(order_key="key", delay=5).enqueue("delayed")
    worker = ManualWorker(app)
    with ThreadPoolExecutor() as threads, transaction(url) as tx:
        tx.execute("LOCK sendoff.pending_keys")
        claiming = threads.submit(worker.claim)
        blocked = "SELECT 1 FROM pg_locks WHERE NOT granted AND relation = %s::regclass"
        wait_until(lambda: tx.execute(blocked, ["sendoff.pending_keys"]).fetchall())
        clock.advance(10)
        record_call.using(order_key="key", tx=tx).enqueue("later")
        tx.commit()
    assert claiming.result() + worker.claim() == [delayed.id]
