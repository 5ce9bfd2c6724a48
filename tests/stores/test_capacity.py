import asyncio
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

import sendoff
from tests.stores.database import atransaction, transaction
from tests.stores.manual_worker import ManualWorker
from tests.support.waiting import get_queue_status

# Longer than any test may take, so a call that wrongly waits fails its test.
LONG_TIMEOUT = 1000


def get_admissions(handles):
    return [handle.admission for handle in handles]


def fill_queue(task):
    """Enqueue `task` until the queue rejects it, and return the number accepted."""
    for accepted_count in range(50):
        try:
            task.enqueue("filler")
        except sendoff.QueueFull:
            return accepted_count
    raise AssertionError("the queue has no capacity limit")


def test_reject_fails_the_whole_call_and_reports_retry_after(app, record_call, enqueue, calls):
    app.queue("default", capacity=3, overflow="reject")
    blocking_task = record_call.using(block_for=LONG_TIMEOUT)
    enqueue(record_call.job(1), record_call.job(2))
    with pytest.raises(sendoff.QueueFull, match="cannot accept 2 more jobs"):
        enqueue(blocking_task.job("rejected"), blocking_task.using(priority=1).job("rejected"))
    enqueue(record_call.job(3))
    with pytest.raises(sendoff.QueueFull, match=r'"default" is full \(3 of 3 jobs\)') as raised:
        enqueue(blocking_task.job("rejected"))
    assert raised.value.queue == "default"
    assert raised.value.retry_after >= 1
    app.drain()
    assert sorted(calls) == [1, 2, 3]
    assert get_admissions(enqueue(*map(record_call.job, range(3)))) == ["accepted"] * 3


def test_shed_drops_counts_and_logs_what_does_not_fit(app, record_call, enqueue, calls, caplog):
    app.queue("default", capacity=2, overflow="shed")
    handles = (
        enqueue(*map(record_call.job, range(3)))
        + enqueue(record_call.job(3))
        + enqueue(record_call.job(4))
    )
    assert get_admissions(handles) == ["accepted"] * 2 + ["shed"] * 3
    assert [handle.id for handle in handles[2:]] == [None] * 3
    assert get_queue_status(app).shed == 3
    app.drain()
    assert sorted(calls) == [0, 1]
    app.close()
    logged = [record.args[1] for record in caplog.records if "shed" in record.msg]
    assert sum(logged) == 3
    assert len(logged) < 3


def test_block_fails_at_its_deadline_or_immediately_if_the_jobs_can_never_fit(
    app, record_call, enqueue
):
    app.queue("default", capacity=1)
    with pytest.raises(sendoff.QueueFull, match="2 can never fit"):
        enqueue(*map(record_call.using(block_for=LONG_TIMEOUT).job, range(2)))
    [first] = enqueue(record_call.job(1))
    with pytest.raises(sendoff.QueueFull, match="is full"):
        enqueue(record_call.using(block_for=0.02).job(2))
    assert [job.id for job in app.jobs()] == [first.id]


def test_block_waits_for_capacity_except_in_a_sqlite_transaction(
    app, record_call, enqueue, store, request
):
    app.queue("default", capacity=1, overflow="block")
    first = record_call.enqueue(1)
    job = record_call.using(block_for=60).job(2)
    if store == "sqlite" and request.node.callspec.params["enqueue"].endswith("tx"):
        with pytest.raises(sendoff.QueueFull):
            enqueue(record_call.using(block_for=LONG_TIMEOUT).job(2))
        return
    with ThreadPoolExecutor() as pool:
        blocked = pool.submit(enqueue, job)
        assert not wait([blocked], timeout=0.1).done
        first.cancel()
        assert [handle.id for handle in blocked.result()] == [job.id for job in app.jobs()]


def test_blocked_coroutine_blocks_no_other_and_can_be_cancelled(app, record_call, calls):
    app.queue("full", capacity=1)
    full = record_call.using(queue="full", block_for=LONG_TIMEOUT)

    async def main():
        await full.aenqueue("first")
        blocked = asyncio.create_task(full.aenqueue("blocked"))
        await asyncio.gather(*map(record_call.aenqueue, range(20)))
        assert not blocked.done()
        blocked.cancel()
        with pytest.raises(asyncio.CancelledError):
            await blocked

    asyncio.run(main())
    assert (get_queue_status(app, "full").ready, get_queue_status(app).ready) == (1, 20)


@pytest.mark.stores("postgres")
def test_cancelling_a_blocked_coroutine_leaves_its_transaction_usable(
    app, url, record_call, read_rows
):
    app.queue("default", capacity=1)
    record_call.enqueue(1)

    async def main():
        async with atransaction(url) as tx:
            for number in range(20):
                with pytest.raises(TimeoutError):
                    async with asyncio.timeout(number / 1000):
                        await record_call.using(tx=tx, block_for=LONG_TIMEOUT).aenqueue(2)
                await tx.execute(f"INSERT INTO app_rows VALUES ({number})")

    asyncio.run(main())
    assert read_rows() == list(range(20))


@pytest.mark.parametrize("overflow", ["reject", "shed"])
def test_coroutines_that_share_a_commit_fill_the_queue_exactly(app, record_call, overflow):
    app.queue("default", capacity=7, overflow=overflow)

    async def main():
        return await asyncio.gather(*map(record_call.aenqueue, range(40)), return_exceptions=True)

    results = asyncio.run(main())
    ids = [
        result.id for result in results if not isinstance(result, sendoff.QueueFull) and result.id
    ]
    assert sorted(ids) == [job.id for job in app.jobs()]
    assert len(ids) == 7
    assert get_queue_status(app).shed == (33 if overflow == "shed" else 0)


def test_burst_through_a_small_blocking_queue_loses_nothing(app, record_call, calls):
    app.queue("default", capacity=5)
    with app.worker(), ThreadPoolExecutor(4) as pool:
        list(pool.map(record_call.using(block_for=60).enqueue, range(60)))
    app.drain()
    assert sorted(calls) == list(range(60))


def test_capacity_counts_jobs_that_are_neither_finished_nor_dead(app, record_call, clock):
    app.queue("default", capacity=6, overflow="reject")

    @app.task(name="end", keep=60)
    def end_job(outcome: str) -> None:
        if outcome != "kept":
            raise sendoff.Permanent if outcome == "dead" else sendoff.RetryIn(60)

    app.enqueue_many(map(end_job.job, ["kept", "dead", "retry"]))
    app.drain()
    app.enqueue_many(
        record_call.using(order_key="key").job(name) for name in ["running", "waiting"]
    )
    record_call.using(delay=60).enqueue("scheduled")
    ManualWorker(app).claim()
    assert fill_queue(record_call) == 2


def test_manual_retry_is_never_rejected_and_counts_against_new_jobs(app, record_call):
    app.queue("default", capacity=2, overflow="reject")

    @app.task(name="fail")
    def fail() -> None:
        raise sendoff.Permanent

    app.enqueue_many([fail.job(), fail.job()])
    app.drain()
    assert fill_queue(record_call) == 2
    assert app.retry() == 2
    assert get_queue_status(app).ready == 4
    assert app.cancel(task="note") == 2
    assert fill_queue(record_call) == 0
    app.drain()
    assert fill_queue(record_call) == 2


def test_changing_a_capacity_drops_nothing_and_counts_existing_jobs(app, record_call):
    handles = app.enqueue_many(map(record_call.job, range(5)))
    app.queue("default", capacity=7, overflow="reject")
    assert fill_queue(record_call) == 2
    app.queue("default", capacity=3, overflow="reject")
    assert get_queue_status(app).ready == 7
    for handle in handles[:4]:
        handle.cancel()
        assert fill_queue(record_call) == 0
    handles[4].cancel()
    assert fill_queue(record_call) == 1
    app.queue("default", capacity=None)
    assert len(app.enqueue_many(map(record_call.job, range(100)))) == 100


def test_omitted_setting_keeps_its_value(app):
    app.queue("default", capacity=5, overflow="shed", global_concurrency=2)
    app.queue("default", capacity=9)
    app.drain()
    queue = get_queue_status(app)
    assert (queue.capacity, queue.overflow, queue.global_concurrency) == (9, "shed", 2)


def test_one_full_queue_rejects_the_jobs_for_all_queues(app, record_call):
    app.queue("shedding", capacity=1, overflow="shed")
    app.queue("default", capacity=1, overflow="reject")
    record_call.enqueue(0)
    jobs = [
        record_call.using(queue=queue).job(1)
        for queue in ["free", "shedding", "shedding", "default"]
    ]
    with pytest.raises(sendoff.QueueFull):
        app.enqueue_many(jobs)
    assert len(app.jobs()) == 1
    assert get_queue_status(app, "shedding").shed == 0
    assert record_call.using(queue="shedding").enqueue(2).admission == "accepted"


def test_large_capacity_is_exact(app, record_call):
    app.queue("default", capacity=2501, overflow="reject")
    app.enqueue_many(map(record_call.job, range(2490)))
    assert fill_queue(record_call) == 11
    app.drain()
    app.enqueue_many(map(record_call.job, range(2500)))
    assert fill_queue(record_call) == 1


def test_only_memory_queues_are_bounded_by_default(app, record_call, store):
    record_call.enqueue(0)
    queue = get_queue_status(app)
    expected = (10_000, "block") if store == "memory" else (None, None)
    assert (queue.capacity, queue.overflow) == expected


@pytest.mark.stores("sqlite", "postgres")
def test_producer_that_knows_only_the_url_obeys_the_latest_capacity(app, other_app):
    remote_task = other_app.task(lambda value: None, name="note")
    app.queue("default", capacity=2, overflow="reject")
    app.drain()
    assert fill_queue(remote_task) == 2
    app.queue("default", capacity=3, overflow="reject")
    app.drain()
    assert fill_queue(remote_task) == 1


@pytest.mark.stores("sqlite", "postgres")
def test_transaction_counts_its_own_jobs_and_a_rollback_returns_the_capacity(app, url, record_call):
    app.queue("default", capacity=3, overflow="reject")
    with transaction(url) as tx:
        assert fill_queue(record_call.using(tx=tx)) == 3
        tx.rollback()
    assert fill_queue(record_call) == 3


@pytest.mark.stores("postgres")
def test_open_transactions_hold_only_the_capacity_that_they_took(app, url, record_call):
    app.queue("default", capacity=5, overflow="reject")
    with transaction(url) as first, transaction(url) as second:
        app.enqueue_many(map(record_call.job, range(2)), tx=first)
        record_call.using(tx=second).enqueue(2)
        assert fill_queue(record_call) == 2
        app.drain()
        assert fill_queue(record_call) == 2
        first.rollback()
        assert fill_queue(record_call) == 2
    assert get_queue_status(app).ready == 5


@pytest.mark.stores("postgres")
@pytest.mark.parametrize(("end_method", "free_capacity"), [("commit", 0), ("rollback", 3)])
def test_capacity_lowered_during_a_transaction_is_exact_after_it(
    app, url, record_call, end_method, free_capacity
):
    app.queue("default", capacity=10, overflow="reject")
    with transaction(url) as tx:
        app.enqueue_many(map(record_call.job, range(5)), tx=tx)
        app.queue("default", capacity=3, overflow="reject")
        assert fill_queue(record_call) == 0
        getattr(tx, end_method)()
    assert fill_queue(record_call) == free_capacity
