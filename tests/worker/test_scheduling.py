"""When a job starts: age, priority, delay and expiry."""

from datetime import timedelta
from zoneinfo import ZoneInfo

import sendoff
from tests.support.waiting import get_queue_status, wait_until


def test_jobs_start_by_priority_and_oldest_first_within_one(app, record_call, calls):
    app.queue("default", concurrency=1)
    app.enqueue_many(
        record_call.using(priority=number % 3 - 1).job(number) for number in range(300)
    )
    app.drain()
    assert calls == sorted(range(300), key=lambda number: -(number % 3))


def test_priority_of_a_job_overrides_that_of_its_task(app, record_call, calls):
    app.queue("default", concurrency=1)
    urgent = app.task(record_call.__wrapped__, name="urgent", priority=5)
    urgent.using(priority=-(10**9)).enqueue("last")
    record_call.enqueue("ordinary")
    urgent.enqueue("urgent")
    record_call.using(priority=10**9).enqueue("first")
    app.drain()
    assert calls == ["first", "urgent", "ordinary", "last"]


def test_urgent_job_overtakes_a_backlog_that_is_being_worked_on(app, record_call, calls, latch):
    app.queue("default", concurrency=1)
    app.task(latch.hold, name="hold").enqueue()
    app.enqueue_many(record_call.job(number) for number in range(20))
    with app.worker():
        latch.wait_for(1)
        record_call.using(priority=1).enqueue("urgent")
        latch.open()
        wait_until(lambda: len(calls) == 21)
    assert calls == ["urgent", *range(20)]


def test_delayed_jobs_start_only_when_due(app, clock, record_call, calls):
    minute = timedelta(minutes=1)
    record_call.using(delay=60).enqueue("seconds")
    record_call.using(delay=minute, priority=9).enqueue("timedelta")
    record_call.using(at=(clock.now + minute).astimezone(ZoneInfo("Asia/Kathmandu"))).enqueue("at")
    clock.advance(59.9)
    app.drain()
    assert (calls, get_queue_status(app).scheduled) == ([], 3)
    clock.advance(0.1)
    app.drain()
    assert sorted(calls) == ["at", "seconds", "timedelta"]


def test_job_that_is_due_already_starts_at_once_and_keeps_its_position(
    app, clock, record_call, calls
):
    app.queue("default", concurrency=1)
    record_call.enqueue("earlier")
    record_call.using(at=clock.now - timedelta(days=1)).enqueue("past")
    record_call.using(delay=0).enqueue("no delay")
    record_call.using(delay=60).using(delay=None).enqueue("unset")
    app.drain()
    assert calls == ["earlier", "past", "no delay", "unset"]


def test_running_worker_starts_a_job_that_becomes_due(app, clock, record_call, calls):
    with app.worker():
        record_call.using(delay=3600).enqueue("later")
        record_call.enqueue("now")
        wait_until(lambda: calls)
        clock.advance(3600)
        wait_until(lambda: calls == ["now", "later"])


def test_delay_passes_by_the_real_clock(app, record_call, calls):
    with app.worker():
        record_call.using(delay=0.05).enqueue("soon")
        assert wait_until(lambda: calls) == ["soon"]


def test_nothing_expires_by_default(app, clock, record_call, calls):
    record_call.enqueue("old")
    clock.advance(50 * 365 * 86400)
    app.drain()
    assert calls == ["old"]


def test_expired_job_is_a_dead_letter_and_frees_its_key(app, clock, record_call, calls, caplog):
    expired = [
        record_call.using(expires=10, order_key="key").enqueue("span"),
        record_call.using(expires=clock.now + timedelta(seconds=10)).enqueue("local_time"),
        record_call.using(expires=10, at=clock.now + timedelta(hours=1)).enqueue("never due"),
    ]
    record_call.using(order_key="key").enqueue("behind")
    record_call.using(expires=12).enqueue("in time")
    clock.advance(10.5)
    app.drain()
    assert sorted(calls) == ["behind", "in time"]
    dead = app.jobs(state="dead")
    assert [job.id for job in dead] == [handle.id for handle in expired]
    assert all(job.failures[-1].error.startswith("Expired") for job in dead)
    assert [record.levelname for record in caplog.records] == ["ERROR"] * 3


def test_expired_job_runs_when_it_is_run_again(app, clock, record_call, calls):
    handle = record_call.using(expires=10).enqueue("late")
    clock.advance(11)
    app.drain()
    assert (calls, app.retry(handle.id)) == ([], 1)
    app.drain()
    assert calls == ["late"]


def test_retry_does_not_start_after_expiry(app, clock, calls):
    @app.task
    def fail():
        calls.append(sendoff.current().attempt)
        raise sendoff.RetryIn(20)

    fail.using(expires=10).enqueue()
    app.drain()
    clock.advance(20)
    app.drain()
    assert (calls, get_queue_status(app).dead) == ([1], 1)


def test_job_that_has_started_does_not_expire(app, clock, record_call, latch):
    app.task(latch.hold, name="hold", keep=3600).using(expires=10).enqueue()
    expiring_handle = record_call.using(expires=10, at=clock.now + timedelta(hours=1)).enqueue(
        "expires"
    )
    with app.worker():
        latch.wait_for(1)
        clock.advance(11)
        # A drain expires jobs in all queues, and has no running job to wait for in this one.
        app.drain(queues=["empty"])
        assert [job.id for job in app.jobs(state="dead")] == [expiring_handle.id]
        latch.open()
    app.drain()
    assert [job.state for job in app.jobs(task="hold")] == ["done"]
