"""Handlers that exceed their timeout, inside the application's process."""

import asyncio
import functools
import math
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext, suppress

import pytest

import sendoff
from sendoff import Retry
from sendoff.worker.attempt import current_attempt
from tests.supervisor.cluster import is_alive
from tests.support.waiting import get_queue_status, wait_until


def test_async_handler_that_times_out_is_cancelled_and_retried(app, latch, calls):
    @app.task(timeout=0.02, retry=Retry(attempts=2, base=0))
    async def stuck():
        try:
            await latch.ahold()
        finally:
            calls.append(sendoff.current().attempt)

    stuck.enqueue()
    app.drain()
    [job] = app.jobs(state="dead")
    assert calls == [1, 2]
    assert job.failures[0].error.startswith(
        "JobTimeout: the handler exceeded its timeout of 0.02 s"
    )
    assert "await latch.ahold()" in job.failures[0].error


@pytest.mark.stores("memory")
def test_timeout_disturbs_no_concurrent_job_and_is_passed_to_when(app, latch, calls):
    def when(error):
        calls.append(type(error))
        latch.open()
        return False

    @app.task(timeout=0.02, retry=Retry(when=when))
    async def stuck():
        await asyncio.Event().wait()

    app.enqueue_many([app.task(latch.ahold, name="concurrent").job(), stuck.job()])
    app.drain()
    assert calls == [sendoff.JobTimeout]
    assert [(job.task, job.state) for job in app.jobs()] == [(stuck.name, "dead")]


@pytest.mark.stores("memory")
def test_async_handler_behind_a_plain_decorator_is_cancelled_too(app, latch):
    async def stuck():
        await latch.ahold()

    wrapper = functools.wraps(stuck)(lambda: stuck())
    app.task(wrapper, timeout=0.02, retry=Retry(attempts=1)).enqueue()
    with app.worker(grace=0):
        [job] = wait_until(lambda: app.jobs(state="dead"), timeout=10)
    assert job.failures[0].error.startswith("JobTimeout")


def test_sync_handler_that_times_out_is_not_started_again_while_it_runs(app, latch, caplog):
    handle = app.task(latch.hold, name="hold", timeout=0.01, retry=Retry(attempts=1)).enqueue()
    with app.worker():
        wait_until(lambda: f"job {handle.id} has exceeded its timeout" in caplog.text)
        assert get_queue_status(app).running == 1
        latch.open()
        [job] = wait_until(lambda: app.jobs(state="dead"))
    assert job.failures[0].error.startswith("JobTimeout")
    assert len(latch.arrivals) == 1


def test_async_handler_that_ignores_cancellation_is_not_started_again_while_it_runs(app, latch):
    @app.task(timeout=0.2, retry=Retry(attempts=2, base=0))
    async def ignore_cancellation():
        if sendoff.current().attempt == 1:
            with suppress(asyncio.CancelledError):
                await asyncio.Event().wait()
            await latch.ahold()
            raise OSError

    ignore_cancellation.enqueue()
    with app.worker():
        latch.wait_for(1)
        assert [(job.state, job.attempts) for job in app.jobs()] == [("running", 0)]
        latch.open()
        wait_until(lambda: not app.jobs())


def wait_past_timeout():
    wait_until(lambda: current_attempt.get().has_timed_out)


def return_late():
    wait_past_timeout()


def snooze_late():
    wait_past_timeout()
    raise sendoff.Snooze(0)


async def block_loop():
    wait_past_timeout()


async def wait_forever():
    await asyncio.Event().wait()


async def swallow_cancellation():
    with suppress(asyncio.CancelledError):
        await wait_forever()


def wrap_async_handler():
    return wait_forever()


@pytest.mark.stores("memory")
@pytest.mark.parametrize(
    "handler",
    [return_late, snooze_late, block_loop, wait_forever, swallow_cancellation, wrap_async_handler],
)
def test_every_timeout_is_a_job_timeout_for_the_store_and_for_hooks(app, calls, handler):
    @app.around_job
    def report(job):
        try:
            yield
        except Exception as error:
            calls.append(type(error))

    app.task(handler, timeout=0.02, retry=Retry(attempts=1)).enqueue()
    app.drain()
    [job] = app.jobs(state="dead")
    assert job.failures[0].error.startswith("JobTimeout")
    assert calls == [sendoff.JobTimeout]


@pytest.mark.stores("sqlite")
def test_attempt_past_its_timeout_cannot_complete(app, url):
    @app.task(timeout=0.02, retry=Retry(attempts=1))
    def complete_late():
        wait_past_timeout()
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection, connection:
            sendoff.current().complete(tx=connection)

    complete_late.enqueue()
    app.drain()
    [job] = app.jobs(state="dead")
    assert job.failures[0].error.startswith("JobTimeout")


@pytest.mark.stores("memory")
@pytest.mark.parametrize("has_own_executor", [False, True])
def test_executor_call_keeps_the_key_of_its_timed_out_attempt(
    app, latch, calls, record_call, has_own_executor
):
    @app.task(timeout=0.2, retry=Retry(attempts=1), on_dead="continue")
    async def write():
        try:
            await asyncio.get_running_loop().run_in_executor(executor, latch.hold)
        finally:
            calls.append("cancelled")

    write.using(order_key="key").enqueue()
    record_call.using(order_key="key").enqueue("same key")
    with ThreadPoolExecutor() if has_own_executor else nullcontext() as executor, app.worker():
        wait_until(lambda: calls)
        record_call.enqueue("no key")
        wait_until(lambda: [job.state for job in app.jobs()] == ["running", "waiting"])
        latch.open()
        wait_until(lambda: calls == ["cancelled", "no key", "same key"])


@pytest.mark.stores("memory")
@pytest.mark.parametrize("kind", ["sync", "async", "thread"])
def test_subprocess_tree_of_a_timed_out_attempt_is_killed(app, calls, kind):
    command = ["sh", "-c", "sleep 100 & echo $!; wait"]

    def convert():
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            calls.append(int(process.stdout.readline()))

    async def convert_async():
        process = await asyncio.create_subprocess_exec(*command, stdout=subprocess.PIPE)
        calls.append(int(await process.stdout.readline()))
        await process.wait()

    async def convert_in_thread():
        await asyncio.to_thread(convert)

    handler = {"sync": convert, "async": convert_async, "thread": convert_in_thread}[kind]
    app.task(handler, timeout=1, retry=Retry(attempts=1)).enqueue()
    app.drain()
    [job] = app.jobs(state="dead")
    assert job.failures[0].error.startswith("JobTimeout")
    assert not is_alive(calls[0])


@pytest.mark.stores("memory")
def test_job_that_times_out_on_a_loop_that_another_blocks_is_released(app, calls):
    @app.task(timeout=2, retry=Retry(attempts=1))
    async def suspended_task():
        calls.append(current_attempt.get())
        if len(calls) == 1:
            blocking_task.enqueue()
            await wait_forever()

    @app.task(timeout=0.01, retry=Retry(attempts=1))
    async def blocking_task():
        wait_until(lambda: calls[0].deadline == math.inf)

    suspended_task.enqueue()
    app.drain()
    assert [attempt.job.attempts for attempt in calls] == [0, 0]
    assert [job.task for job in app.jobs()] == [blocking_task.name]
