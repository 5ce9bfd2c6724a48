"""Defines the stored payload and result of a Django task, and converts a job to a TaskResult."""

from dataclasses import fields
from datetime import UTC, datetime
from typing import Any

from django.conf import settings
from django.tasks import Task, TaskResult, TaskResultStatus
from django.tasks.base import TaskError
from msgspec import Struct, json

from sendoff.contrib.django.tracebacks import get_class_path, parse_failure
from sendoff.core.job import JobRecord
from sendoff.errors import QueueFull

# The store counts attempts, but does not record which worker made them.
WORKER_ID = "sendoff"

_STATUSES = {
    "running": TaskResultStatus.RUNNING,
    "done": TaskResultStatus.SUCCESSFUL,
    "dead": TaskResultStatus.FAILED,
}


class TaskCall(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """A job's payload. The fields after `kwargs` let a worker build a TaskResult with no query."""

    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    enqueued_at: float | None = None
    priority: int = 0
    run_after: float | None = None
    backend: str | None = None


class TaskReturn(Struct):
    """A job's stored result: the return value, and the attempt's duration."""

    value: Any
    seconds: float = 0


def _to_datetime(timestamp: float) -> datetime:
    return datetime.fromtimestamp(timestamp, UTC if settings.USE_TZ else None)


def set_fields(result: TaskResult[..., Any], **changes: object) -> None:
    """Change fields of `result`, which is a frozen dataclass."""
    for name, value in changes.items():
        object.__setattr__(result, name, value)


def build_ready_result(task: Task[..., Any], id: str, call: TaskCall) -> TaskResult[..., Any]:
    """Return the TaskResult of the job `id` before its first attempt."""
    result = TaskResult(
        task=task,
        id=id,
        status=TaskResultStatus.READY,
        enqueued_at=None if call.enqueued_at is None else _to_datetime(call.enqueued_at),
        started_at=None,
        finished_at=None,
        last_attempted_at=None,
        args=[],
        kwargs={},
        backend=task.backend,
        errors=[],
        worker_ids=[],
    )
    # Set afterwards, since the constructor would normalize them a second time.
    set_fields(result, args=call.args, kwargs=call.kwargs)
    return result


def copy_task(task: Task[..., Any], queue: str, call: TaskCall) -> Task[..., Any]:
    """Return `task` with the options with which `call` was enqueued to `queue`."""
    # `using` would reject a queue or a backend that the settings no longer have.
    changes = {
        "queue_name": queue,
        "priority": call.priority,
        "run_after": None if call.run_after is None else _to_datetime(call.run_after),
        "backend": call.backend or task.backend,
    }
    copy = object.__new__(type(task))
    for field in fields(task):
        object.__setattr__(copy, field.name, changes.get(field.name, getattr(task, field.name)))
    return copy


def build_result(task: Task[..., Any], job: JobRecord) -> TaskResult[..., Any]:
    """Return the current state of `job` as a TaskResult."""
    call = json.decode(job.payload, type=TaskCall)
    call.priority, call.enqueued_at = job.priority, call.enqueued_at or job.created_at
    result = build_ready_result(copy_task(task, job.queue, call), str(job.id), call)
    status = _STATUSES.get(job.state, TaskResultStatus.READY)
    result.errors.extend(parse_failure(failure.error) for failure in job.failures)
    result.worker_ids.extend([WORKER_ID] * (job.attempts + (job.state == "running")))
    # Only a successful attempt records its duration. `due_at` is when a job became ready or ended.
    start_times = [failure.at for failure in job.failures]
    if job.result is not None:
        task_return = json.decode(job.result, type=TaskReturn)
        set_fields(result, _return_value=task_return.value)
        start_times.append(job.due_at - task_return.seconds)
    elif job.state == "running":
        start_times.append(job.due_at)
    set_fields(result, status=status)
    if start_times and result.attempts:
        set_fields(
            result,
            started_at=_to_datetime(start_times[0]),
            last_attempted_at=_to_datetime(start_times[-1]),
        )
    if result.is_finished:
        set_fields(result, finished_at=_to_datetime(max([job.due_at, *start_times])))
    return result


def mark_as_shed(result: TaskResult[..., Any]) -> TaskResult[..., Any]:
    """Mark `result` as FAILED with QueueFull, and return it."""
    reason = f'queue "{result.task.queue_name}" was full, and shed the job'
    path = get_class_path(QueueFull)
    result.errors.append(TaskError(exception_class_path=path, traceback=reason))
    set_fields(result, status=TaskResultStatus.FAILED, finished_at=result.enqueued_at)
    return result
