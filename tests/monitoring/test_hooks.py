import asyncio
import io
import json
import logging
import threading

import pytest

import sendoff

pytestmark = pytest.mark.stores("memory")
NO_RETRY = sendoff.Retry(attempts=1)


def test_hooks_nest_around_the_handler_in_its_own_thread(app):
    events = []

    def register_hook(name):
        def around(job):
            events.append((f"enter {name} {job.attempt}", threading.get_ident()))
            yield
            events.append((f"leave {name}", threading.get_ident()))

        app.around_job(around)

    @app.task
    def sync_task():
        events.append(("run", threading.get_ident()))

    @app.task
    async def async_task():
        await asyncio.sleep(0.001)
        events.append(("run", threading.get_ident()))

    register_hook("a"), register_hook("b")
    for task in sync_task, async_task:
        task.enqueue()
        app.drain()
        names, threads = zip(*events, strict=True)
        assert names == ("enter a 1", "enter b 1", "run", "leave b", "leave a")
        assert len(set(threads)) == 1
        events.clear()


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_hook_that_catches_the_error_does_not_make_the_job_succeed(app, kind):
    caught = []

    @app.around_job
    def suppress_error(job):
        try:
            yield
        except KeyError as error:
            caught.append(error)

    def fail():
        raise KeyError("user")

    async def afail():
        fail()

    app.task(fail if kind == "sync" else afail, retry=NO_RETRY).enqueue()
    app.drain()
    assert len(caught) == 1
    assert app.jobs(state="dead")[0].failures[0].error.startswith("KeyError")


def test_error_in_a_hook_fails_the_attempt_before_the_handler_runs(app):
    calls = []

    @app.around_job
    def failing_hook(job):
        raise OSError("no tracker")
        yield

    app.task(lambda: calls.append(1), name="note", retry=NO_RETRY).enqueue()
    app.drain()
    assert not calls
    assert "no tracker" in app.jobs(state="dead")[0].failures[0].error


def test_hook_must_be_a_generator(app):
    with pytest.raises(sendoff.ConfigurationError, match="yield"):
        app.around_job(lambda job: None)


def test_json_log_adds_job_fields_to_handler_and_worker_records(app, caplog, monkeypatch):
    handler = logging.StreamHandler(stream := io.StringIO())
    handler.setFormatter(sendoff.JsonFormatter())
    monkeypatch.setattr(logging.root, "handlers", [handler])

    @app.task(queue="mail", retry=NO_RETRY)
    def send():
        logging.getLogger("shop").warning("line\n\x1b[2J", extra={"user": object})
        raise OSError("refused")

    job = send.enqueue().id
    app.drain()
    logging.getLogger("shop").warning("outside")
    handler_record, worker_record, other_record = map(json.loads, stream.getvalue().splitlines())
    context = {"job_id": job, "job_task": send.name, "job_queue": "mail", "job_attempt": 1}
    assert (
        handler_record.items()
        >= (context | {"message": "line\n\x1b[2J", "user": str(object)}).items()
    )
    assert worker_record.items() >= (context | {"level": "ERROR", "logger": "sendoff"}).items()
    assert not other_record.keys() & context.keys()
    assert "\x1b" not in stream.getvalue()
