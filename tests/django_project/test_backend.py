"""The behaviour that Django's documentation specifies for a task backend."""

import pickle
from contextlib import nullcontext
from datetime import datetime, timedelta

import pytest
from asgiref.sync import async_to_sync
from django.db import transaction
from django.tasks import default_task_backend, signals, task
from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist, TaskResultMismatch
from django.test import override_settings
from django.utils import timezone

import sendoff
from sendoff.contrib.django import Backend
from tests.django_project.library import tasks

pytestmark = pytest.mark.stores("sqlite", "postgres")


def drain_and_refresh(app, *results):
    app.drain()
    for result in results:
        result.refresh()
    return results[0]


@pytest.fixture
def signal_log():
    """Each signal's name, with the result's status and error count when it was sent."""
    signal_log = []
    names = {getattr(signals, f"task_{name}"): name for name in ("enqueued", "started", "finished")}

    def record_signal(signal, sender, task_result, **_):
        assert sender is Backend
        signal_log.append((names[signal], task_result.status, len(task_result.errors)))

    for signal in names:
        signal.connect(record_signal)
    yield signal_log
    for signal in names:
        signal.disconnect(record_signal)


def test_backend_declares_all_four_features():
    for feature in ("defer", "async_task", "get_result", "priority"):
        assert getattr(default_task_backend, f"supports_{feature}") is True


def test_result_is_a_snapshot_from_ready_to_successful(app):
    before = timezone.now()
    result = tasks.echo.enqueue(1, (2, "é\0"), key={"big": 2**70})
    for copy in result, tasks.echo.get_result(result.id):
        assert copy == result
        assert (copy.status, copy.is_finished, copy.attempts) == ("READY", False, 0)
        assert (copy.args, copy.kwargs) == ([1, [2, "é\0"]], {"key": {"big": 2**70}})
        assert copy.started_at is copy.last_attempted_at is copy.finished_at is None
        assert (copy.task, copy.backend, copy.errors) == (tasks.echo, "default", [])
    app.drain()
    with pytest.raises(ValueError, match="not finished"):
        _ = result.return_value
    result.refresh()
    assert (result.status, result.is_finished, result.attempts) == ("SUCCESSFUL", True, 1)
    assert result.return_value == [result.args, result.kwargs]
    assert before <= result.enqueued_at <= result.started_at == result.last_attempted_at
    assert result.started_at < result.finished_at <= timezone.now()
    assert isinstance(result.id, str)
    assert pickle.loads(pickle.dumps(result)) == result


def test_failure_has_its_exception_class_and_traceback(app):
    error_classes = {
        "own": tasks.TaskError,
        "builtin": ValueError,
        "exit": SystemExit,
        "group": ExceptionGroup,
    }
    results = {error_class: tasks.fail.enqueue(name) for name, error_class in error_classes.items()}
    drain_and_refresh(app, *results.values())
    for error_class, result in results.items():
        (error,) = result.errors
        assert (result.status, result.attempts, error.exception_class) == ("FAILED", 1, error_class)
        assert "task failed" in error.traceback and "library/tasks.py" in error.traceback
        assert result.enqueued_at <= result.started_at <= result.finished_at
        with pytest.raises(ValueError, match="Task failed"):
            _ = result.return_value


def test_async_tasks_and_the_async_methods(app):
    async def run_tasks():
        result, failing = await tasks.awrite.aenqueue("one"), await tasks.afail.aenqueue()
        await app.adrain()
        await result.arefresh()
        return result, await tasks.afail.aget_result(failing.id)

    result, failed = async_to_sync(run_tasks)()
    assert (result.return_value, tasks.list_notes()) == (1, ["one"])
    assert failed.errors[0].exception_class is tasks.TaskError


def test_higher_priority_runs_first(app):
    app.queue("default", concurrency=1)
    results = [tasks.echo.using(priority=value).enqueue(value) for value in (0, -100, 100, 5.0)]
    app.drain()
    assert tasks.calls == [(100,), (5,), (0,), (-100,)]
    assert tasks.echo.get_result(results[2].id).task.priority == 100


def test_deferred_task_waits_for_its_time(app):
    tomorrow = timezone.now() + timedelta(days=1)
    late = tasks.echo.using(run_after=tomorrow, queue_name="other").enqueue("late")
    tasks.echo.using(run_after=timezone.now() - timedelta(days=1)).enqueue("overdue")
    assert (drain_and_refresh(app, late).status, tasks.calls) == ("READY", [("overdue",)])
    stored = default_task_backend.get_result(late.id).task
    assert (stored.run_after, stored.queue_name) == (tomorrow, "other")
    assert app.jobs(int(late.id))[0].due_at == pytest.approx(tomorrow.timestamp(), abs=0.001)


@override_settings(USE_TZ=False)
def test_times_are_naive_without_time_zones(app):
    later = timezone.now() + timedelta(hours=1)
    stored = tasks.echo.get_result(tasks.echo.using(run_after=later).enqueue().id)
    assert stored.task.run_after == later > stored.enqueued_at
    assert app.jobs()[0].due_at == pytest.approx(later.timestamp(), abs=0.001)


def test_context_has_the_running_result_and_the_attempt(app):
    result = drain_and_refresh(app, tasks.succeed_on.using(priority=3).enqueue(2))
    assert [context.attempt for context in tasks.calls] == [1, 2]
    first, second = (context.task_result for context in tasks.calls)
    for snapshot in first, second:
        assert (snapshot.id, snapshot.args, snapshot.task.priority) == (result.id, [2], 3)
        assert snapshot.enqueued_at == result.enqueued_at
    assert (first.status, first.errors) == ("RUNNING", [])
    assert second.errors == result.errors != []
    assert (result.return_value, result.attempts) == (2, 2)
    assert result.started_at < result.last_attempted_at


def test_result_is_running_while_the_task_runs(app):
    @app.around_job
    def record_result(job):
        tasks.calls.append(tasks.write.get_result(str(job.id)))
        yield

    drain_and_refresh(app, tasks.write.enqueue("one"))
    (running,) = tasks.calls
    assert (running.status, running.attempts, running.finished_at) == ("RUNNING", 1, None)
    assert running.started_at


def test_signals_report_each_start_and_one_finish(app, signal_log):
    def record_signals(variant, *args):
        signal_log.clear()
        drain_and_refresh(app, variant.enqueue(*args))
        assert signal_log[:2] == [("enqueued", "READY", 0), ("started", "RUNNING", 0)]
        return signal_log[2:]

    assert record_signals(tasks.echo) == [("finished", "SUCCESSFUL", 0)]
    assert record_signals(tasks.awrite, "one") == [("finished", "SUCCESSFUL", 0)]
    for failing in tasks.fail, tasks.afail:
        assert record_signals(failing) == [("finished", "FAILED", 1)]
    retried = [("started", "RUNNING", 1), ("finished", "SUCCESSFUL", 1)]
    assert record_signals(tasks.succeed_on, 2) == retried
    drain_and_refresh(app, tasks.hang.enqueue())
    assert signal_log[-1] == ("finished", "FAILED", 1)


@pytest.mark.stores("sqlite")
def test_faulty_receiver_does_not_repeat_the_task(app):
    def failing_receiver(**_):
        raise RuntimeError

    signals.task_finished.connect(failing_receiver)
    try:
        assert drain_and_refresh(app, tasks.echo.enqueue()).status == "SUCCESSFUL"
    finally:
        signals.task_finished.disconnect(failing_receiver)


def test_unknown_results_do_not_exist_and_others_mismatch(app):
    native = tasks.native_batch.enqueue("text")
    for unknown in ("999", "", "0", "-1", "one", "1 ", "9" * 5000, None, str(native.id)):
        with pytest.raises(TaskResultDoesNotExist):
            default_task_backend.get_result(unknown)
    with pytest.raises(TaskResultMismatch):
        tasks.write.get_result(tasks.echo.enqueue().id)


def test_arguments_that_are_not_json_are_refused(app):
    for non_json_value in (timezone.now(), {(1, 2): 3}):
        with pytest.raises(TypeError):
            tasks.echo.enqueue(non_json_value)
    for invalid_value in ({1: 2}, float("nan"), "x" * 2**20):
        with pytest.raises(sendoff.InvalidJob, match=r"tasks\.echo"):
            tasks.echo.enqueue(invalid_value)
    with pytest.raises(sendoff.InvalidJob, match="missing a required argument: 'text'"):
        tasks.write.enqueue()
    assert app.jobs() == []


def test_return_value_that_is_not_json_fails_without_a_retry(app):
    result = drain_and_refresh(app, tasks.return_an_object.enqueue())
    assert (result.status, tasks.calls) == ("FAILED", ["ran"])
    assert result.errors[0].exception_class is TypeError
    assert result.errors[0].traceback.endswith("TypeError: Unsupported type: <class 'object'>\n")


@task
def count_by_key():
    return {1: [{None: 2.5}], "a": 0}


def test_keys_of_a_return_value_become_strings(app):
    assert drain_and_refresh(app, count_by_key.enqueue()).return_value == {
        "1": [{"null": 2.5}],
        "a": 0,
    }


@task(retry=tasks.NO_RETRY)
async def exit_process():
    raise SystemExit("task failed")


@pytest.mark.parametrize("in_callers_thread", [False, True])
def test_traceback_ends_with_the_exception(app, in_callers_thread):
    results = [tasks.fail.enqueue("builtin"), tasks.fail.enqueue("exit"), exit_process.enqueue()]
    with transaction.atomic() if in_callers_thread else nullcontext():
        drain_and_refresh(app, *results)
    for result, expected in zip(results, (ValueError, SystemExit, SystemExit), strict=True):
        assert (result.status, result.errors[0].exception_class) == ("FAILED", expected)
        assert result.errors[0].traceback.endswith(f"\n{expected.__name__}: task failed\n")


@pytest.mark.parametrize(
    "create_task",
    [
        lambda: task(lambda: None),
        lambda: tasks.echo.using(priority=101),
        lambda: tasks.echo.using(queue_name="unlisted"),
        lambda: tasks.echo.using(run_after=datetime(2030, 1, 1)),  # noqa: DTZ001
        lambda: task(takes_context=True)(tasks.list_notes),
        lambda: task(retry=3)(tasks.list_notes),
    ],
)
def test_invalid_task_is_refused(create_task):
    with pytest.raises(InvalidTask):
        create_task()
