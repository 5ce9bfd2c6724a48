"""Idempotency keys and debounce keys while old and new code use different names for a task."""

from contextlib import ExitStack, closing

import psycopg
import pytest

import sendoff

pytestmark = pytest.mark.stores("sqlite", "postgres")


@pytest.fixture
def create_app(url):
    with ExitStack() as stack:
        yield lambda: stack.enter_context(closing(sendoff.App(url)))


@pytest.fixture
def old_task(create_app):
    return create_app().task(lambda label: None, name="old")


@pytest.fixture
def new_task(app, calls):
    return app.task(lambda label: calls.append(label), name="new", aliases=["old"])


@pytest.fixture(params=["old first", "new first"])
def tasks(request, old_task, new_task):
    return (old_task, new_task) if request.param == "old first" else (new_task, old_task)


def test_idempotency_key_matches_across_names_until_its_job_is_cancelled(app, tasks, calls):
    first_task, second_task = (task.using(idempotency_key="a") for task in tasks)
    handle = first_task.enqueue("cancelled")
    duplicate = second_task.enqueue("duplicate")
    assert (duplicate.admission, duplicate.id) == ("duplicate", handle.id)
    assert handle.cancel()
    assert second_task.enqueue("accepted").admission == "accepted"
    app.drain()
    assert first_task.enqueue("late").admission == "duplicate"
    assert calls == ["accepted"]


def test_idempotency_key_outlives_the_alias(create_app, new_task):
    new_task.using(idempotency_key="a").enqueue("first")
    final_task = create_app().task(lambda label: None, name="new")
    assert final_task.using(idempotency_key="a").enqueue("second").admission == "duplicate"


def test_shed_job_takes_its_key_under_no_name(app, old_task, new_task):
    app.queue("default", capacity=1, overflow="shed")
    new_task.enqueue("first")
    assert new_task.using(idempotency_key="a").enqueue("shed").admission == "shed"
    app.drain()
    assert old_task.using(idempotency_key="a").enqueue("second").admission == "accepted"


def test_debounced_jobs_merge_across_names(app, tasks, calls):
    for task, label in zip(tasks, ["replaced", "latest"], strict=True):
        task.using(debounce_key="a").enqueue(label)
    app.drain()
    assert calls == ["latest"]


def test_cancellation_deletes_the_debounced_jobs_of_both_names(app, tasks):
    handles = [task.using(debounce_key="a").enqueue("cancelled") for task in tasks]
    assert handles[0].cancel()
    assert app.jobs() == []


@pytest.mark.parametrize("name", ["old", "new"])
def test_enqueue_by_name_uses_the_stored_aliases(app, create_app, old_task, new_task, calls, name):
    app.drain()
    remote_app = create_app()
    old_task.using(idempotency_key="a").enqueue("first")
    old_task.using(debounce_key="a").enqueue("replaced")
    remote_app.enqueue_by_name(name, {"label": "duplicate"}, idempotency_key="a")
    remote_app.enqueue_by_name(name, {"label": "latest"}, debounce_key="a")
    remote_app.enqueue_by_name(name, {"label": "other"}, idempotency_key="b")
    app.drain()
    assert sorted(calls) == ["first", "latest", "other"]


@pytest.mark.stores("postgres")
def test_sql_enqueue_uses_the_stored_aliases(app, url, old_task, new_task):
    app.drain()
    handle = old_task.using(idempotency_key="a").enqueue("first")
    with psycopg.connect(url) as connection:
        connection.execute("SELECT sendoff.enqueue('new', '{}', idempotency_key => 'a')")
    assert [job.id for job in app.jobs()] == [handle.id]
