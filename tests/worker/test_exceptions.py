"""Whatever a handler raises is one failed attempt, kept as bounded plain text."""

import asyncio

import pytest

import sendoff


class UnprintableError(Exception):
    def __str__(self):
        raise SystemExit

    __repr__ = __str__


class NoAttributesError(Exception):
    def __getattribute__(self, name):
        raise RuntimeError(name)


class FalsyError(Exception):
    def __bool__(self):
        return False


class UninitializedSnooze(sendoff.Snooze):
    def __init__(self):
        pass


def build_error_chain(length):
    error = OSError("root")
    for _ in range(length):
        cause, error = error, OSError("link")
        error.__cause__ = cause
    return error


def create_unusual_errors():
    looped = OSError("its own cause")
    looped.__cause__ = looped
    return [
        SystemExit(3),
        KeyboardInterrupt(),
        GeneratorExit(),
        StopIteration(),
        asyncio.CancelledError(),
        MemoryError(),
        BaseExceptionGroup("several", [SystemExit(), OSError()]),
        sendoff.StoreError("the handler's own"),
        UnprintableError(),
        NoAttributesError(),
        FalsyError(),
        UninitializedSnooze(),
        ValueError("NUL \0, surrogate \ud800, escape \x1b[2J, return \r, \\u0000"),
        ValueError("long " * 1_000_000),
        ValueError("\0\n" * 100_000),
        build_error_chain(2000),
        looped,
    ]


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_unusual_exception_is_one_failed_attempt_and_the_worker_continues(
    app, record_call, calls, kind
):
    errors = create_unusual_errors()

    def fail(number: int):
        raise errors[number]

    async def afail(number: int):
        await asyncio.sleep(0)
        raise errors[number]

    task = app.task(fail if kind == "sync" else afail, retry=sendoff.Retry(base=3600))
    app.enqueue_many(map(task.job, range(len(errors))))
    record_call.using(priority=-1).enqueue("still working")
    app.drain()
    assert calls == ["still working"]
    for error, job in zip(errors, app.jobs(), strict=True):
        [failure] = job.failures
        assert (job.state, job.attempts) == ("scheduled", 1)
        assert type(error).__name__ in failure.error.splitlines()[0]
        assert len(failure.error) <= 16_000
        assert failure.error.replace("\n", "").isprintable()


@pytest.mark.stores("memory")
def test_endless_recursion_is_one_failed_attempt(app):
    @app.task(retry=sendoff.Retry(attempts=1))
    def recurse():
        recurse()

    recurse.enqueue()
    app.drain()
    assert app.jobs(state="dead")[0].failures[0].error.startswith("RecursionError")


@pytest.mark.stores("memory")
def test_exit_in_a_task_that_a_handler_started_does_not_stop_the_worker(app):
    async def raise_system_exit():
        raise SystemExit

    @app.task(retry=sendoff.Retry(attempts=2, base=0))
    async def parent():
        await asyncio.create_task(raise_system_exit())

    parent.enqueue()
    app.drain()
    assert [(job.state, job.attempts) for job in app.jobs()] == [("dead", 2)]


@pytest.mark.stores("memory")
def test_handler_that_cancels_its_own_task_fails_only_its_own_attempt(app):
    @app.task(retry=sendoff.Retry(attempts=1))
    async def cancel(own: bool):
        if own:
            asyncio.current_task().cancel()
        await asyncio.sleep(0)

    first, *_ = app.enqueue_many(map(cancel.job, [True, False, False]))
    app.drain()
    assert [(job.id, job.state) for job in app.jobs()] == [(first.id, "dead")]
