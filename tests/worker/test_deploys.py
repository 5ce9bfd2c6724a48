"""Producers and workers that run different versions of the code."""

from contextlib import closing

import pytest

import sendoff
from tests.support.waiting import wait_until


@pytest.fixture
def other_app(app, url, store):
    """Another version of the application, on the same store."""
    with closing(sendoff.App(url)) as other_app:
        if store == "memory":
            other_app._state._producers.set(app._producer)
        yield other_app


def test_job_of_an_unknown_task_waits_for_a_worker_that_knows_it(
    app, other_app, record_call, calls
):
    added = other_app.task(record_call.__wrapped__, name="added", priority=1)
    other_app.enqueue_many([added.job("new")] * 3000)
    record_call.enqueue("old")
    app.drain()
    assert calls == ["old"]
    waiting = app.jobs(limit=5000)
    assert [(job.state, job.attempts, job.failures) for job in waiting] == [("ready", 0, [])] * 3000
    other_app.drain()
    assert calls == ["old", *["new"] * 3000]


def test_running_worker_skips_unknown_tasks(app, other_app, record_call, calls):
    added = other_app.task(record_call.__wrapped__, name="added")
    with app.worker():
        added.enqueue("new")
        record_call.enqueue("old")
        wait_until(lambda: calls == ["old"])
        with other_app.worker():
            wait_until(lambda: calls == ["old", "new"])


def test_arguments_that_do_not_decode_stay_intact_until_a_worker_can_decode_them(
    app, other_app, calls
):
    @app.task(name="send", retry=sendoff.Retry(attempts=2, base=0))
    def old(user: int):
        calls.append("old")

    @other_app.task(name="send")
    def new(user: str, locale: str = "en"):
        calls.append(user)

    new.enqueue("ada")
    payload = app.jobs()[0].payload
    app.drain()
    [job] = app.jobs()
    assert (job.attempts, job.payload) == (0, payload)
    assert "user" in job.failures[0].error.splitlines()[0]
    with other_app.worker():
        wait_until(lambda: calls)
    assert calls == ["ada"]


def test_arguments_are_matched_by_name_and_defaults_are_the_workers(app, other_app, calls):
    @app.task(name="send")
    def old(user: int, subject: str, locale: str = "en"):
        pass

    @other_app.task(name="send")
    def new(subject: str, user: int, *, urgent: bool = False, locale: str = "de"):
        calls.append((user, subject, urgent, locale))

    old.enqueue(7, "Hello")
    other_app.drain()
    assert calls == [(7, "Hello", False, "de")]


def test_argument_that_the_worker_does_not_know_is_not_dropped(app, other_app, record_call, calls):
    other_app.task(lambda value, dry_run: None, name="note").enqueue(1, dry_run=True)
    app.drain()
    assert calls == []
    assert "dry_run" in app.jobs()[0].failures[0].error.splitlines()[0]


def test_workers_code_decides_retries(app, other_app):
    app.task(lambda: None, name="divide", retry=sendoff.Retry(attempts=1)).enqueue()
    other_app.task(lambda: 1 / 0, name="divide", retry=sendoff.Retry(attempts=3, base=0))
    other_app.drain()
    assert [(job.state, job.attempts) for job in app.jobs()] == [("dead", 3)]


def test_jobs_left_in_a_tasks_former_queue_still_run(app, other_app, record_call, calls):
    record_call.enqueue("left behind")
    other_app.task(record_call.__wrapped__, name="note", queue="mail")
    other_app.drain()
    assert calls == ["left behind"]
