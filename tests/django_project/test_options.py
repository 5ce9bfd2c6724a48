"""Sendoff's options on Django tasks, and task discovery by import path."""

import sys
from datetime import timedelta

import pytest
from django.core import checks
from django.tasks.exceptions import TaskResultDoesNotExist
from django.test import override_settings

import sendoff
from sendoff.contrib.django import using
from sendoff.contrib.django.project import app_state
from sendoff.core.job import InsertBatch, JobAttributes
from tests.django_project.library import tasks
from tests.django_project.settings import BACKEND, TASKS
from tests.django_project.test_backend import drain_and_refresh
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("sqlite", "postgres")

UNIMPORTED_MODULE = "tests.django_project.library.unimported"


def override_backend_options(**options):
    return override_settings(TASKS=TASKS | {"default": {"BACKEND": BACKEND, "OPTIONS": options}})


def test_order_key_keeps_its_order_across_retries(app):
    tasks.succeed_on.using(order_key="key").enqueue(3)
    using(tasks.echo, order_key="key").using(priority=100).enqueue("last")
    app.drain()
    assert tasks.calls[3:] == [("last",)]


def test_partition_key_is_stored(app):
    tasks.echo.using(partition_key="a").enqueue("first")
    using(tasks.echo, partition_key="b").enqueue("second")
    assert [job.partition_key for job in app.jobs()] == ["a", "b"]


def test_idempotency_key_gives_the_earlier_result(app):
    once = tasks.write.using(idempotency_key="key")
    first = once.enqueue("first")
    app.drain()
    second = once.enqueue("second")
    assert (second.id, second.args, second.return_value) == (first.id, ["first"], 1)


@pytest.mark.stores("sqlite")
def test_results_are_kept_for_a_day_unless_keep_is_set(app):
    tasks.echo.enqueue()
    without_result = tasks.without_result.enqueue()
    app.drain()
    (kept,) = app.jobs()
    assert kept.expires_at - kept.due_at == pytest.approx(timedelta(days=1).total_seconds())
    with pytest.raises(TaskResultDoesNotExist):
        without_result.refresh()


@pytest.mark.stores("sqlite")
def test_backends_options_apply_where_the_task_has_none(app):
    with override_backend_options(retry=sendoff.Retry(attempts=2, base=0)):
        results = [tasks.write.enqueue(None), tasks.succeed_on.enqueue(9)]
        drain_and_refresh(app, *results)
    assert [(result.status, result.attempts) for result in results] == [
        ("FAILED", 2),
        ("FAILED", 3),
    ]


@pytest.mark.stores("sqlite")
def test_timeout_expiry_and_shedding_read_as_failures(app):
    app.queue("default", capacity=2, overflow="shed")
    results = [tasks.hang.enqueue(), tasks.echo.using(expires=0).enqueue()]
    shed = tasks.echo.enqueue()
    drain_and_refresh(app, *results)
    assert [(result.status, result.errors[0].exception_class) for result in [*results, shed]] == [
        ("FAILED", error_class)
        for error_class in (sendoff.JobTimeout, sendoff.JobFailed, sendoff.QueueFull)
    ]


@pytest.mark.stores("sqlite")
def test_jobs_of_django_tasks_go_to_enqueue_many_and_cron(app):
    app.enqueue_many(app.job(tasks.write, text) for text in "ab")
    app.cron("* * * * * *", app.job(tasks.succeed_on, 1))
    with app.worker():
        wait_until(lambda: tasks.calls and len(tasks.list_notes()) == 2)
    assert tasks.calls[0].task_result.enqueued_at


def test_misspelt_option_is_named():
    with pytest.raises(sendoff.ConfigurationError, match="order_key"):
        tasks.echo.using(orderkey="key")


def test_worker_finds_tasks_by_path_and_runs_nothing_else(app, url):
    from sendoff.contrib.django.discovery import import_task

    def insert_jobs(*names):
        app._producer.store.insert_jobs(
            [InsertBatch(JobAttributes(name, "default"), ["{}"]) for name in names]
        )

    sys.modules.pop(UNIMPORTED_MODULE, None)
    import_task.cache_clear()
    valid_paths = [f"{UNIMPORTED_MODULE}.discoverable", f"{UNIMPORTED_MODULE}.of_another_backend"]
    for name in valid_paths:
        app._state.registry.definitions.pop(name, None)
    invalid_paths = [
        f"{UNIMPORTED_MODULE}.{name}" for name in ("plain", "alias", "missing", "discoverable.func")
    ]
    invalid_paths += ["os.getcwd", "missing.task", "word", ".relative"]
    with app.worker():
        insert_jobs(*invalid_paths, *valid_paths)
        wait_until(lambda: len(tasks.calls) == 2)
    assert sorted(tasks.calls) == ["discoverable", "of_another_backend"]
    assert [job.task for job in app.jobs(state="ready")] == invalid_paths


@pytest.mark.stores("sqlite")
def test_checks_report_invalid_settings(app):
    def list_check_ids():
        return [error.id for error in checks.run_checks() if error.id.startswith("sendoff")]

    assert list_check_ids() == []
    del app_state.database.settings["OPTIONS"]["transaction_mode"]
    assert list_check_ids() == ["sendoff.W001"]
    with override_backend_options(retries=3):
        assert "sendoff.E002" in list_check_ids()


@pytest.mark.stores("sqlite")
def test_job_with_an_unknown_parameter_waits_without_spending_an_attempt(app):
    attributes = JobAttributes(tasks.write.module_path, "default")
    app._get_store().insert_jobs(
        [InsertBatch(attributes, ['{"args":["a"],"kwargs":{"language":"de"}}'])]
    )
    app.drain()
    [job] = app.jobs()
    assert (job.attempts, job.undecodable_since is not None) == (0, True)
    assert "language" in job.failures[-1].error


def test_a_replaced_task_gets_the_result_of_its_replacement(app):
    debounced = using(tasks.echo, debounce_key="key", debounce_max_delay=60)
    first = debounced.enqueue("first")
    debounced.enqueue("latest")
    debounced.using(debounce_key=None).enqueue("separate")
    drain_and_refresh(app, first)
    assert sorted(tasks.calls) == [("latest",), ("separate",)]
    assert first.return_value == [["latest"], {}]
