"""Job results, expiry and cancellation."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta, timezone
from decimal import Decimal

import pytest

import sendoff
from tests.stores.database import execute
from tests.stores.manual_worker import ManualWorker
from tests.support.waiting import get_queue_status

YEAR = 365 * 86400


@pytest.fixture
def halve(app):
    @app.task(name="halve", keep=timedelta(minutes=1))
    def halve(amount: Decimal) -> Decimal:
        if amount < 0:
            raise sendoff.Permanent("negative amount")
        return amount / 2

    return halve


def test_result_waits_for_the_worker_and_has_its_annotated_type(app, halve):
    async def main():
        handle = await halve.aenqueue(Decimal(1))
        waiting = asyncio.create_task(handle.aresult(60))
        async with app.worker():
            return await waiting

    assert asyncio.run(main()) == Decimal("0.5")
    with app.worker():
        assert halve.enqueue(Decimal(3)).result(60) == Decimal("1.5")


def test_kept_job_is_deleted_once_keep_has_passed(app, halve, clock):
    keyed_task = halve.using(idempotency_key="key", expires=5)
    handle = keyed_task.enqueue(Decimal(4))
    app.drain()
    clock.advance(59)
    app.drain()
    assert halve.handle(handle.id).result(0) == keyed_task.enqueue(Decimal(8)).result(0) == 2
    assert (get_queue_status(app).done, handle.cancel()) == (1, False)
    clock.advance(2)
    app.drain()
    assert app.jobs() == []
    with pytest.raises(sendoff.NoResult, match="`keep` has passed"):
        handle.result()


def test_result_error_states_why_no_result_exists(app, record_call, halve):
    app.queue("default", capacity=2, overflow="shed")
    dead, cancelled, shed = (halve.enqueue(Decimal(amount)) for amount in (-1, 2, 3))
    with pytest.raises(sendoff.ResultTimeout, match="still ready"):
        dead.result(0.01)
    cancelled.cancel()
    for handle, reason in [
        (record_call.enqueue(1), "keep="),
        (cancelled, "cancelled"),
        (shed, "shed"),
    ]:
        with pytest.raises(sendoff.NoResult, match=reason):
            handle.result()
    app.drain()
    with pytest.raises(sendoff.JobFailed, match="negative amount"):
        dead.result()
    assert not shed.cancel()


def test_job_starts_at_its_time_and_not_before(app, record_call, clock, calls):
    in_tokyo = (clock.now + timedelta(seconds=10)).astimezone(timezone(timedelta(hours=9)))
    record_call.using(at=in_tokyo).enqueue("at")
    record_call.using(delay=timedelta(seconds=10)).enqueue("delay")
    record_call.using(at=clock.now - timedelta(days=1)).enqueue("past")
    clock.advance(9.9)
    app.drain()
    assert calls == ["past"]
    clock.advance(0.2)
    app.drain()
    assert sorted(calls) == ["at", "delay", "past"]


def test_nothing_expires_without_the_expires_option(app, record_call, clock, calls, caplog):
    record_call.enqueue("for ever")
    record_call.using(expires=11 * YEAR).enqueue("in time")
    expired_ids = [
        record_call.using(expires=expiry).enqueue("late").id
        for expiry in (YEAR, clock.now + timedelta(days=1), 0)
    ]
    clock.advance(10 * YEAR)
    app.drain()
    assert sorted(calls) == ["for ever", "in time"]
    assert [
        job.id for job in app.jobs(state="dead") if "Expired" in job.failures[0].error
    ] == expired_ids
    assert [record.levelname for record in caplog.records] == ["ERROR"] * 3
    app.retry()
    app.drain()
    assert calls[2:] == ["late"] * 3


def test_cancel_removes_a_job_that_has_not_started_and_no_other(app, record_call, monkeypatch):
    # ManualWorker does not respond to cancellation requests.
    monkeypatch.setattr("sendoff.app.cancellation.RESPONSE_TIMEOUT", 0)
    keyed_task = record_call.using(order_key="key")
    running, waiting, last = app.enqueue_many(map(keyed_task.job, range(3)))
    worker = ManualWorker(app)
    worker.claim()
    ready, scheduled = record_call.enqueue(1), record_call.using(delay=600).enqueue(1)
    assert [handle.cancel() for handle in (ready, waiting, running, ready)] == [1, 1, 0, 0]
    assert asyncio.run(scheduled.acancel()) is True
    worker.finish(running.id)
    assert worker.claim() == [last.id]
    assert len(app.jobs()) == 1


def test_job_is_cancelled_or_run_but_never_both(app, record_call, calls):
    handles = app.enqueue_many(record_call.using(order_key=f"{n % 9}").job(n) for n in range(150))
    with app.worker(), ThreadPoolExecutor(3) as pool:
        cancelled = list(pool.map(sendoff.Handle.cancel, handles))
    app.drain()
    assert sorted(calls) == [number for number in range(150) if not cancelled[number]]


def test_cancel_reaches_every_selected_job_in_a_long_queue(app, record_call):
    app.enqueue_many(map(record_call.job, range(2100)))
    unselected = record_call.using(queue="other").enqueue(1)
    assert app.cancel(queue="default") == 2100
    assert [job.id for job in app.jobs()] == [unselected.id]


@pytest.mark.parametrize("boundary_id", [2**31, 2**53, 2**63 - 1000])
def test_large_ids_keep_full_precision(app, url, store, record_call, calls, boundary_id, caplog):
    record_call.enqueue(0).cancel()
    if store == "memory":
        statement = f"UPDATE sqlite_sequence SET seq = {boundary_id - 2}"
        app._producer.store._writer.run(lambda session: session.connection.execute(statement))
    elif store == "sqlite":
        execute(url, f"UPDATE sqlite_sequence SET seq = {boundary_id - 2}")
    else:
        execute(url, f"SELECT setval('sendoff.jobs_id_seq', {boundary_id - 2})")

    @app.task(name="identify", keep=60, retry=sendoff.Retry(attempts=1), on_dead="continue")
    def get_job_id(fails: bool) -> int:
        if fails and not calls:
            raise OSError
        return sendoff.current().id

    handles = app.enqueue_many(map(get_job_id.using(order_key="key").job, [False, False, True]))
    handles += [get_job_id.enqueue(False), get_job_id.using(idempotency_key="key").enqueue(False)]
    ids = list(range(boundary_id - 1, boundary_id + 4))
    assert [handle.id for handle in handles] == [job.id for job in app.jobs()] == ids
    assert get_job_id.using(idempotency_key="key").enqueue(False).id == ids[-1]
    assert record_call.enqueue(1).cancel()
    app.drain()
    assert f"job {boundary_id + 1} " in caplog.text
    calls.append("fixed")
    assert app.retry(boundary_id + 1) == 1
    app.drain()
    assert [handle.result(0) for handle in handles] == ids
    assert [job.id for job in app.jobs(after=boundary_id + 1)] == ids[3:]
    assert str(boundary_id + 1) in repr(handles[2])
