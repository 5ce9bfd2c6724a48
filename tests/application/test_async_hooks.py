"""Async `around_job` hooks, around sync and async handlers."""

import asyncio
from contextvars import ContextVar

import pytest

import sendoff

pytestmark = pytest.mark.stores("memory")

ONE_ATTEMPT = sendoff.Retry(attempts=1)
session = ContextVar("session")


@pytest.fixture(params=["sync", "async", "sync wrapper of async"])
def define_task(app, request):
    def define_task(function):
        async def call_async() -> None:
            await asyncio.sleep(0)
            function()

        handlers = {"sync": function, "async": call_async}
        handler = handlers.get(request.param, lambda: call_async())
        return app.task(handler, name="task", retry=ONE_ATTEMPT)

    return define_task


def test_hooks_nest_in_order_and_share_the_handlers_context(app, define_task, run_jobs, calls):
    @app.around_job
    async def open_session(job):
        token = session.set(job.task)
        async with asyncio.timeout(60):
            calls.append("async start")
            yield
        await asyncio.sleep(0)
        session.reset(token)
        calls.append("async end")

    @app.around_job
    def announce(job):
        calls.append("sync start")
        yield
        calls.append("sync end")

    define_task(lambda: calls.append(session.get())).enqueue()
    run_jobs()
    assert calls == ["async start", "sync start", "task", "sync end", "async end"]
    assert app.jobs() == []


def test_hook_sees_the_handlers_error_and_cannot_suppress_it(app, define_task, run_jobs, calls):
    @app.around_job
    async def catch_error(job):
        try:
            yield
        except ZeroDivisionError:
            calls.append("caught")

    define_task(lambda: 1 / 0).enqueue()
    run_jobs()
    assert calls == ["caught"]
    assert "ZeroDivisionError" in app.jobs(state="dead")[0].failures[0].error


@pytest.mark.parametrize("handler_calls", [[], ["ran"]], ids=["before", "after"])
def test_hook_error_fails_the_job(app, define_task, run_jobs, calls, handler_calls):
    @app.around_job
    async def fail(job):
        if handler_calls:
            yield
        raise KeyError("hook")

    define_task(lambda: calls.append("ran")).enqueue()
    run_jobs()
    assert calls == handler_calls
    assert "KeyError" in app.jobs(state="dead")[0].failures[0].error


def test_hook_sees_the_timeout_of_an_async_handler(app, calls):
    @app.around_job
    async def record_error(job):
        try:
            yield
        except BaseException as error:
            calls.append(type(error))
            raise

    @app.task(timeout=0.05, retry=ONE_ATTEMPT)
    async def hang() -> None:
        await asyncio.Event().wait()

    hang.enqueue()
    app.drain()
    assert calls == [sendoff.JobTimeout]
