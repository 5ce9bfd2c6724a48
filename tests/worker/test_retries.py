"""What follows a failed attempt: a retry after a delay, or a dead letter."""

import asyncio
import json
from datetime import timedelta

import pytest

import sendoff
from sendoff import Retry
from tests.support.waiting import get_queue_status, wait_until


@pytest.fixture
def failing(app, calls):
    """Creates a task that records each attempt and raises the next error, then succeeds."""

    def create_task(*errors, **options):
        remaining = list(errors)

        @app.task(name="failing", **options)
        def failing(user: int = 0):
            calls.append(sendoff.current().attempt)
            if remaining:
                raise remaining.pop(0)

        return failing

    return create_task


def list_retry_delays(app, clock):
    delays = []
    app.drain()
    while (job := app.jobs()[0]).state == "scheduled":
        delays.append(round(job.due_at - clock.now.timestamp(), 3))
        clock.advance(delays[-1] + 0.001)
        app.drain()
    assert job.state == "dead"
    return delays


def test_job_is_retried_until_it_succeeds(app, clock, failing, calls, caplog):
    failing(OSError("mail server is down")).enqueue()
    app.drain()
    clock.advance(0.99)
    app.drain()
    assert calls == [1]
    clock.advance(1)
    app.drain()
    assert (calls, app.jobs()) == ([1, 2], [])
    [record] = caplog.records
    assert record.levelname == "WARNING"
    assert "OSError: mail server is down" in record.message


def test_by_default_a_job_gets_twenty_attempts_from_a_second_to_an_hour_apart(
    app, clock, failing, calls
):
    failing(*[OSError] * 30).enqueue()
    delays = list_retry_delays(app, clock)
    assert calls == list(range(1, 21))
    assert 1 <= delays[0] <= 2
    assert delays[:12] == sorted(delays[:12])
    assert all(1800 <= delay <= 3600 for delay in delays[12:])


def test_backoff_doubles_from_its_base_up_to_its_cap(app, clock, failing):
    failing(*[OSError] * 9, retry=Retry(attempts=6, base=10, cap=timedelta(minutes=2))).enqueue()
    ranges = [(10, 15), (20, 30), (40, 60), (80, 120), (80, 120)]
    for delay, (minimum, maximum) in zip(list_retry_delays(app, clock), ranges, strict=True):
        assert minimum <= delay <= maximum


def test_jobs_that_fail_together_do_not_return_together(app, clock, failing):
    app.enqueue_many([failing(*[OSError] * 20, retry=Retry(base=100)).job()] * 20)
    app.drain()
    assert len({job.due_at for job in app.jobs(state="scheduled")}) > 10


def test_waiting_retry_holds_no_slot(app, clock, failing, record_call, calls):
    app.queue("default", concurrency=1)
    failing(OSError).enqueue()
    record_call.enqueue("next")
    with app.worker():
        wait_until(lambda: calls == [1, "next"])
    status = get_queue_status(app)
    assert (status.scheduled, status.running) == (1, 0)


def test_dead_job_is_logged_and_kept_with_its_arguments_and_tracebacks(app, clock, failing, caplog):
    task = failing(KeyError("first"), OSError("second"), retry=Retry(attempts=2, base=0))
    handle = task.enqueue(user=7)
    app.drain()
    clock.advance(10 * 365 * 86400)
    app.drain()
    [job] = app.jobs()
    assert (job.id, job.state, job.attempts) == (handle.id, "dead", 2)
    assert json.loads(job.payload) == {"user": 7}
    assert [(failure.attempt, failure.error.splitlines()[0]) for failure in job.failures] == [
        (1, "KeyError: 'first'"),
        (2, "OSError: second"),
    ]
    assert all("raise remaining.pop(0)" in failure.error for failure in job.failures)
    [logged] = [record.message for record in caplog.records if record.levelname == "ERROR"]
    assert f"job {job.id} (failing) is dead: OSError: second" in logged


def test_manual_retry_resets_the_attempt_count(app, failing, calls):
    handle = failing(*[OSError] * 3, retry=Retry(attempts=2, base=0)).enqueue()
    app.drain()
    assert app.retry(handle.id) == 1
    app.drain()
    assert (calls, app.jobs()) == ([1, 2, 1, 2], [])


def test_retry_and_purge_touch_only_the_dead_jobs_that_they_select(app, failing, record_call):
    task = failing(*[sendoff.Permanent] * 4)
    first, second, third, _ = [task.using(queue=queue).enqueue() for queue in "aabc"]
    app.drain()
    waiting = record_call.using(queue="a", delay=3600).enqueue(0)
    assert (app.retry(waiting.id), app.purge(waiting.id), app.purge(task="note")) == (0, 0, 0)
    assert (app.retry(first.id), app.purge(queue="c"), app.retry(queue="b")) == (1, 1, 1)
    assert {job.id: job.state for job in app.jobs()} == {
        first.id: "ready",
        second.id: "dead",
        third.id: "ready",
        waiting.id: "scheduled",
    }


def test_permanent_is_dead_at_once_whatever_when_says(app, failing, calls):
    class NoSuchUser(sendoff.Permanent):
        pass

    failing(NoSuchUser("user 7"), retry=Retry(base=0, when=lambda error: True)).enqueue()
    app.drain()
    [job] = app.jobs(state="dead")
    assert calls == [1]
    assert job.failures[0].error.startswith("NoSuchUser: user 7")


def test_retry_in_sets_the_delay_and_counts_an_attempt(app, clock, failing, calls):
    errors = sendoff.RetryIn(5000), sendoff.RetryIn(timedelta(minutes=1)), sendoff.RetryIn(1)
    failing(*errors, retry=Retry(attempts=3, cap=10, when=lambda error: False)).enqueue()
    assert list_retry_delays(app, clock) == [5000, 60]
    assert calls == [1, 2, 3]


def test_snooze_counts_no_attempt_and_records_no_failure(app, clock, failing, calls, caplog):
    failing(sendoff.Snooze(30), sendoff.Snooze(7), OSError, retry=Retry(attempts=1)).enqueue()
    assert list_retry_delays(app, clock) == [30, 7]
    assert calls == [1, 1, 1]
    assert len(app.jobs()[0].failures) == len(caplog.records) == 1


def test_when_decides_which_errors_are_retried(app, failing, calls):
    retry = Retry(base=0, when=lambda error: isinstance(error, OSError))
    failing(ConnectionError, OSError, KeyError, retry=retry).enqueue()
    app.drain()
    assert (calls, get_queue_status(app).dead) == ([1, 2, 3], 1)


def test_job_is_retried_when_when_itself_raises(app, clock, failing):
    failing(OSError, retry=Retry(when=lambda error: error.status == 503)).enqueue()
    app.drain()
    [job] = app.jobs(state="scheduled")
    assert "`when` itself raised AttributeError" in job.failures[0].error


def test_async_handlers_control_retries_like_sync_ones(app, calls):
    errors = [OSError(), sendoff.Snooze(-0.01), sendoff.RetryIn(0), sendoff.Permanent()]

    @app.task(retry=Retry(base=0))
    async def failing():
        await asyncio.sleep(0)
        calls.append(sendoff.current().attempt)
        raise errors.pop(0)

    failing.enqueue()
    app.drain()
    assert (calls, get_queue_status(app).dead) == ([1, 2, 2, 3], 1)


@pytest.mark.stores("memory")
def test_task_groups_only_error_controls_retries_as_if_raised_directly(app, failing, calls):
    def build_group(*errors):
        return ExceptionGroup("tasks", errors)

    snooze, permanent = sendoff.Snooze(0), sendoff.Permanent()
    errors = (
        build_group(snooze),
        build_group(permanent, OSError()),
        build_group(build_group(permanent)),
    )
    failing(*errors, retry=Retry(base=0)).enqueue()
    app.drain()
    assert (calls, get_queue_status(app).dead) == ([1, 1, 2], 1)


def test_long_history_keeps_its_first_failure_and_its_latest(app, failing):
    failing(*[OSError] * 55, retry=Retry(attempts=55, base=0)).enqueue()
    app.drain()
    assert [failure.attempt for failure in app.jobs()[0].failures] == [1, *range(7, 56)]
