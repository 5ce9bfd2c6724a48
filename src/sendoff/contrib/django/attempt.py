"""Runs one attempt of a Django task, and sends the signals that Django specifies."""

import logging
from time import monotonic
from traceback import format_exception_only
from typing import Any

from asgiref.sync import sync_to_async
from django.tasks import Task, TaskContext, TaskResultStatus
from django.tasks.signals import task_finished, task_started
from django.utils import timezone
from django.utils.json import normalize_json

from sendoff.contrib.django import results
from sendoff.contrib.django.results import TaskCall, TaskReturn, set_fields
from sendoff.contrib.django.tracebacks import InvalidResult, parse_failure
from sendoff.core.job import JobFilter
from sendoff.core.outcome import decide_after_failure
from sendoff.core.text import format_exception
from sendoff.worker.attempt import current_attempt
from sendoff.worker.context import current_worker
from sendoff.worker.log_masking import mask_log_record

# Django logs the exception of a task that has failed.
logging.getLogger("django.tasks").addFilter(mask_log_record)


class DjangoAttempt:
    """One attempt of `task`.

    It uses `send_robust`, so that a failing receiver cannot cause a retry of a successful task.
    """

    def __init__(self, task: Task[..., Any], call: TaskCall, sender: type) -> None:
        self._attempt = attempt = current_attempt.get()
        self._task = results.copy_task(task, attempt.claim.queue, call)
        self._call = call
        self._sender = sender
        self._result = results.build_ready_result(self._task, str(attempt.job.id), call)

    def run(self) -> TaskReturn:
        """Call a synchronous task, and return the result to store."""
        try:
            self._report_start()
            task_return = self._build_return(self._call_task())
        except BaseException as error:
            self._report_failure(error)
            raise
        self._report_finish(TaskResultStatus.SUCCESSFUL)
        return task_return

    async def arun(self) -> TaskReturn:
        """Like `run`, for an async task."""
        try:
            await sync_to_async(self._report_start)()
            task_return = self._build_return(await self._call_task())
        except BaseException as error:
            await sync_to_async(self._report_failure)(error)
            raise
        await sync_to_async(self._report_finish)(TaskResultStatus.SUCCESSFUL)
        return task_return

    def _report_start(self) -> None:
        job, result = self._attempt.job, self._result
        now = timezone.now()
        set_fields(result, status=TaskResultStatus.RUNNING, started_at=now, last_attempted_at=now)
        result.worker_ids.extend([results.WORKER_ID] * (job.attempts + 1))
        if job.attempts or result.enqueued_at is None:
            for record in current_worker.get().store.list_jobs(JobFilter(job.id)):
                stored = results.build_result(self._task, record)
                set_fields(result, task=stored.task, enqueued_at=stored.enqueued_at)
                if stored.errors:
                    set_fields(result, errors=stored.errors, started_at=stored.started_at)
        task_started.send_robust(self._sender, task_result=result)
        self._started_at = monotonic()

    def _call_task(self) -> Any:
        context = [TaskContext(task_result=self._result)] if self._task.takes_context else []
        return self._task.func(*context, *self._call.args, **self._call.kwargs)

    def _build_return(self, value: object) -> TaskReturn:
        if self._attempt.has_timed_out or self._attempt.interrupted_at:
            raise self._attempt.create_stop_error()
        handler, task_return = (
            self._attempt.handler,
            TaskReturn(value, monotonic() - self._started_at),
        )
        try:
            if handler.stores_result:
                task_return.value = normalize_json(value)
                handler.codec.encode_result(task_return)
        except (TypeError, ValueError, RecursionError) as error:
            # The work is done, so another attempt would only repeat its effects.
            raise InvalidResult(format_exception_only(error)[0].strip()) from None
        set_fields(self._result, _return_value=task_return.value)
        return task_return

    def _report_failure(self, error: BaseException) -> None:
        attempt, policy = self._attempt, self._attempt.handler.policy
        if attempt.cancelled_by == "shutdown" or attempt.interrupted_at:
            return
        if attempt.cancelled_by == "timeout" or attempt.has_timed_out:
            error = policy.create_timeout_error()
        if decide_after_failure(attempt.job, policy, error, 0).state == "dead":
            self._result.errors.append(
                parse_failure(format_exception(error, attempt.list_secrets()))
            )
            self._report_finish(TaskResultStatus.FAILED)

    def _report_finish(self, status: TaskResultStatus) -> None:
        set_fields(self._result, status=status, finished_at=timezone.now())
        task_finished.send_robust(self._sender, task_result=self._result)
