"""`worker_lifespan` generators, and the resources that they give to handlers."""

import asyncio
import threading

import pytest

import sendoff
from sendoff.testing import Sandbox
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("memory")


@pytest.fixture
def read_resources(app, calls):
    """A task that checks the loop of the async lifespan, and records the resource `name`."""

    @app.worker_lifespan
    async def open_loop_resources():
        calls.append("async start")
        # A task group must be entered and exited in one task.
        async with asyncio.TaskGroup():
            yield {"loop": asyncio.get_running_loop()}
        calls.append("async end")

    @app.worker_lifespan
    def open_thread_resources():
        calls.append("sync start")
        thread = threading.current_thread()
        assert asyncio._get_running_loop() is None
        yield {"name": "real"}
        calls.append("sync end" if threading.current_thread() is thread else "another thread")

    @app.task
    async def read_resources() -> None:
        resources = sendoff.current().resources
        assert resources["loop"] is asyncio.get_running_loop()
        calls.append(resources["name"])

    return read_resources


ONE_RUN = ["async start", "sync start", "real", "real", "sync end", "async end"]


@pytest.mark.parametrize("is_async", [False, True])
def test_lifespans_run_once_around_a_workers_jobs(app, read_resources, calls, is_async):
    app.enqueue_many([read_resources.job()] * 2)
    asyncio.run(app.adrain()) if is_async else app.drain()
    assert calls == ONE_RUN


def test_sandbox_keeps_lifespans_open_between_runs(app, read_resources, calls):
    with Sandbox(app) as sandbox:
        for _ in range(2):
            read_resources.enqueue()
            sandbox.run()
    assert calls == ONE_RUN


def test_async_sandbox_run_ends_the_lifespans_on_its_own_loop(app, read_resources, calls):
    with Sandbox(app) as sandbox:
        app.enqueue_many([read_resources.job()] * 2)
        asyncio.run(sandbox.aadvance(5))
        assert calls == ONE_RUN


def test_sandbox_replaces_resources_and_can_skip_lifespans(app, calls):
    @app.worker_lifespan
    def open_client():
        calls.append("start")
        yield {"client": "real"}

    read_client = app.task(lambda: calls.append(sendoff.current().resources["client"]), name="read")
    for lifespans in (True, False):
        with Sandbox(app, lifespans=lifespans) as sandbox:
            sandbox.resources["client"] = "fake"
            read_client.enqueue()
            sandbox.run()
    assert calls == ["start", "fake", "fake"]


def test_failed_start_ends_earlier_lifespans_and_runs_no_job(app, record_call, calls):
    @app.worker_lifespan
    def open_file():
        try:
            yield
        finally:
            calls.append("closed")

    @app.worker_lifespan
    async def connect():
        raise ConnectionError("refused")
        yield

    record_call.enqueue(1)
    with pytest.raises(sendoff.LifespanError, match="failed to start: ConnectionError: refused"):
        app.drain()
    assert calls == ["closed"]
    assert [(job.state, job.attempts) for job in app.jobs()] == [("ready", 0)]


def test_failure_in_a_lifespans_task_group_stops_the_worker(app, caplog):
    should_fail = threading.Event()

    async def refresh_token():
        await asyncio.to_thread(should_fail.wait)
        raise KeyError("token")

    @app.worker_lifespan
    async def keep_token_fresh():
        async with asyncio.TaskGroup() as group:
            group.create_task(refresh_token())
            yield

    with pytest.raises(sendoff.LifespanError, match="ended while the worker was"), app.worker():
        should_fail.set()
        wait_until(lambda: "unrecoverable error" in caplog.text)


def test_teardown_error_is_logged_and_the_job_stays_finished(app, record_call, calls, caplog):
    @app.worker_lifespan
    def close_badly():
        yield
        raise OSError("already closed")

    record_call.enqueue(1)
    app.drain()
    assert (calls, app.jobs()) == ([1], [])
    assert "already closed" in caplog.text


@pytest.mark.parametrize(
    ("values", "message"),
    [(["client"], "an object of type str"), ([{"a": 1}, {"a": 2}], "resource 'a', which an")],
)
def test_invalid_resources_are_refused(app, values, message):
    for value in values:
        app.worker_lifespan(lambda value=value: (yield value))
    with pytest.raises(sendoff.ConfigurationError, match=message):
        app.drain()


def test_function_that_is_not_a_generator_without_parameters_is_refused(app):
    with pytest.raises(sendoff.ConfigurationError, match="one `yield`"):
        app.worker_lifespan(dict)
    with pytest.raises(sendoff.ConfigurationError, match="with no arguments"):
        app.worker_lifespan(lambda app: (yield))
