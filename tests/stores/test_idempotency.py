import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

import sendoff
from tests.stores.database import list_blocked_sessions, transaction
from tests.support.waiting import get_queue_status, wait_until

DAY = 86400


def test_one_key_gives_one_job_even_when_the_queue_is_full(app, record_call, enqueue, calls):
    app.queue("default", capacity=2, overflow="reject")
    task_a, task_b = record_call.using(idempotency_key="a"), record_call.using(idempotency_key="b")
    first, duplicate, other = enqueue(
        task_a.job("first"), task_a.job("repeat"), task_b.job("other")
    )
    [later] = enqueue(task_a.job("later"))
    assert [first.admission, other.admission] == ["accepted"] * 2
    assert [(handle.id, handle.admission) for handle in (duplicate, later)] == [
        (first.id, "duplicate")
    ] * 2
    app.drain()
    assert sorted(calls) == ["first", "other"]


def test_key_belongs_to_its_task_whatever_the_queue(app, record_call):
    other = app.task(lambda: None, name="other")
    keyed_task = record_call.using(idempotency_key="key")
    keyed_task.enqueue(1)
    assert other.using(idempotency_key="key").enqueue().admission == "accepted"
    assert keyed_task.using(queue="elsewhere").enqueue(1).admission == "duplicate"
    for similar_key in ["Key", "key ", "kéy", "1", "1.0", "01", "'\"\\\n", "null"]:
        similar_key = record_call.using(idempotency_key=similar_key)
        assert [similar_key.enqueue(1).admission for _ in range(2)] == ["accepted", "duplicate"]


@pytest.mark.parametrize(("options", "window"), [({}, DAY), ({"idempotency_window": 60}, 60)])
def test_key_outlives_its_job_for_the_window(app, clock, options, window):
    task = app.task(lambda: None, name="task", **options).using(idempotency_key="key")
    first = task.enqueue()
    app.drain()
    clock.advance(window - 1)
    assert task.enqueue().id == first.id
    clock.advance(2)
    second = task.enqueue()
    assert second.admission == "accepted"
    assert task.enqueue().id == second.id != first.id


def test_key_outlives_the_window_while_its_job_is_pending(app, record_call, clock):
    keyed_task = record_call.using(idempotency_key="key")
    first = keyed_task.using(delay=3 * DAY).enqueue(1)
    clock.advance(2 * DAY)
    app._get_store().run_maintenance(full_scan=True)
    assert keyed_task.enqueue(2).id == first.id
    clock.advance(2 * DAY)
    app.drain()
    assert keyed_task.enqueue(3).admission == "accepted"


@pytest.mark.parametrize("overflow", ["reject", "shed"])
def test_rejected_or_shed_job_does_not_consume_its_key(app, record_call, overflow):
    app.queue("default", capacity=1, overflow=overflow)
    keyed_task = record_call.using(idempotency_key="key")
    filler = record_call.enqueue(0)
    if overflow == "shed":
        assert [handle.id for handle in app.enqueue_many(map(keyed_task.job, (1, 1)))] == [
            None,
            None,
        ]
    else:
        with pytest.raises(sendoff.QueueFull):
            keyed_task.enqueue(1)
    filler.cancel()
    assert keyed_task.enqueue(2).admission == "accepted"


def test_manual_retry_and_its_next_attempt_run_although_a_newer_job_has_the_key(app, clock, calls):
    errors = [sendoff.RetryIn(5), sendoff.Permanent()]

    @app.task(name="flaky")
    def flaky(name: str) -> None:
        if name == "old" and errors:
            raise errors.pop()
        calls.append(name)

    keyed_task = flaky.using(idempotency_key="key")
    old = keyed_task.enqueue("old")
    app.drain()
    clock.advance(DAY + 1)
    new = keyed_task.using(delay=60).enqueue("new")
    assert app.retry(old.id) == 1
    for _ in range(2):
        app.drain()
        clock.advance(5)
    assert calls == ["old"]
    assert keyed_task.enqueue("third").id == new.id != old.id


def test_racing_threads_and_coroutines_get_one_job_for_each_key(app, record_call):
    keyed_task = [record_call.using(idempotency_key=f"key {number % 5}") for number in range(20)]

    async def enqueue_all():
        return await asyncio.gather(*(task.aenqueue(1) for task in keyed_task))

    with ThreadPoolExecutor(5) as pool:
        coroutines = pool.submit(asyncio.run, enqueue_all())
        handles = [*pool.map(lambda task: task.enqueue(1), keyed_task), *coroutines.result()]
    assert [handle.id for handle in handles] == [handle.id for handle in handles[:5]] * 8
    accepted = [handle.id for handle in handles if handle.admission == "accepted"]
    assert sorted(accepted) == [job.id for job in app.jobs()]
    assert len(accepted) == 5


@pytest.mark.stores("sqlite", "postgres")
@pytest.mark.parametrize("end_method", ["commit", "rollback"])
def test_second_user_of_a_key_waits_for_the_first_transaction(
    app, url, record_call, enqueue, end_method
):
    keyed_task = record_call.using(idempotency_key="key", block_for=60)
    app.status()
    with ThreadPoolExecutor() as pool, transaction(url) as tx:
        keyed_task.using(tx=tx).enqueue("first")
        second = pool.submit(enqueue, keyed_task.job("second"))
        assert not wait([second], timeout=0.1).done
        getattr(tx, end_method)()
        [handle] = second.result()
    [job] = app.jobs()
    assert handle.id == job.id
    assert handle.admission == ("duplicate" if end_method == "commit" else "accepted")
    assert ("first" if end_method == "commit" else "second") in job.payload


@pytest.mark.stores("postgres")
def test_keys_taken_in_opposite_order_abort_neither_transaction(app, url, record_call, read_rows):
    barrier = threading.Barrier(2, timeout=60)

    def enqueue_keys(first, second):
        with transaction(url) as tx:
            record_call.using(tx=tx, idempotency_key=first).enqueue(first)
            barrier.wait()
            try:
                result = record_call.using(tx=tx, idempotency_key=second, block_for=60).enqueue(
                    second
                )
            except sendoff.TransactionError as error:
                result = error
            tx.execute("INSERT INTO app_rows VALUES (1)")
        return str(result)

    with ThreadPoolExecutor() as pool:
        results = sorted(pool.map(enqueue_keys, "ab", "ba"))
    assert results[0].startswith("<duplicate")
    assert "use keys in the same order" in results[1]
    assert read_rows() == [1, 1]
    assert len(app.jobs()) == 2


@pytest.mark.stores("postgres")
def test_calls_that_list_their_keys_in_opposite_order_both_succeed(app, url, record_call):
    a, b, blocking_job = (
        record_call.using(idempotency_key=key, block_for=60).job(key) for key in "abc"
    )

    def enqueue(jobs):
        with transaction(url) as tx:
            return {handle.id for handle in app.enqueue_many(jobs, tx=tx)}

    with ThreadPoolExecutor() as pool, transaction(url) as blocking_tx:
        app.enqueue_many([blocking_job], tx=blocking_tx)
        calls = [
            pool.submit(enqueue, jobs) for jobs in ([a, blocking_job, b], [b, blocking_job, a])
        ]
        wait_until(lambda: len(list_blocked_sessions(url)) == 2)
        blocking_tx.commit()
        assert [call.result() for call in calls] == [{job.id for job in app.jobs()}] * 2


@pytest.mark.stores("postgres")
@pytest.mark.parametrize("setting", ["lock_timeout", "statement_timeout"])
def test_waiting_for_a_key_ends_at_block_for_and_preserves_the_transaction(
    app, url, record_call, setting
):
    keyed_task = record_call.using(idempotency_key="key", block_for=0.05)
    with transaction(url) as holder, transaction(url) as tx:
        keyed_task.using(tx=holder).enqueue(1)
        record_call.using(tx=tx).enqueue(2)
        tx.execute(f"SET {setting} = '900ms'")
        for task in (keyed_task, keyed_task.using(tx=tx)):
            with pytest.raises(sendoff.TransactionError, match="has taken this idempotency key"):
                task.enqueue(3)
        assert tx.execute(f"SHOW {setting}").fetchone() == ("900ms",)
    assert get_queue_status(app).ready == 2


@pytest.mark.stores("postgres")
def test_coroutine_that_waits_for_a_key_blocks_no_other(app, url, record_call):
    keyed_task = record_call.using(idempotency_key="key", block_for=60)

    async def main():
        with transaction(url) as tx:
            first = keyed_task.using(tx=tx).enqueue(1)
            waiting = asyncio.create_task(keyed_task.aenqueue(2))
            await asyncio.gather(*map(record_call.aenqueue, range(10)))
            assert not waiting.done()
        assert (await waiting).id == first.id

    asyncio.run(main())
