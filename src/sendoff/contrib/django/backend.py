"""The backend for django.tasks."""

import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, override

from django.apps import apps
from django.core import checks
from django.tasks import Task, TaskResult
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist
from django.tasks.signals import task_enqueued
from msgspec import ValidationError

from sendoff.app.debounce import find_current_job
from sendoff.app.job_factory import submit_payload
from sendoff.contrib.django import results
from sendoff.contrib.django.definition import DjangoDefinition
from sendoff.contrib.django.project import app, app_state
from sendoff.contrib.django.task import SendoffTask, validate_backend_options
from sendoff.errors import ConfigurationError
from sendoff.runtime.operations import run_operation

APP_NAME = "sendoff.contrib.django"


class Backend(BaseTaskBackend):
    """A django.tasks backend that stores each task call as a Sendoff job."""

    task_class = SendoffTask
    supports_async_task = True
    supports_defer = True
    supports_get_result = True
    supports_priority = True

    @override
    def validate_task(self, task: Task[..., Any]) -> None:
        super().validate_task(task)
        try:
            app_state.register_task(task, self)
        except ConfigurationError as error:
            raise InvalidTask(f"{task.module_path}: {error}") from None

    @override
    def enqueue(self, task: Task[Any, Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        super().validate_task(task)
        definition = app_state.register_task(task, self)
        call = definition.build_call(task, args, kwargs)
        call.enqueued_at = time.time()
        (insert_result,) = run_operation(
            submit_payload(definition.get_enqueuer(task), definition.codec.encode_call(call))
        )
        result = results.build_ready_result(
            task, str(insert_result.ids[0]) if insert_result.ids else "", call
        )
        if not insert_result.ids:
            return results.mark_as_shed(result)
        if insert_result.duplicate:
            try:
                return self.get_result(result.id)
            except TaskResultDoesNotExist:
                return result
        task_enqueued.send(type(self), task_result=result)
        return result

    @override
    def get_result(self, result_id: str) -> TaskResult[..., Any]:
        if re.fullmatch(r"[1-9][0-9]{0,17}", str(result_id)):
            job = find_current_job(app_state.store, int(result_id), app.jobs)
            definition = job and app_state.find_definition(job.task)
            if job and isinstance(definition, DjangoDefinition):
                # Another program may have stored a job that is not a Django task's call.
                with suppress(ValidationError):
                    return results.build_result(definition.task, job)
        raise TaskResultDoesNotExist(result_id)

    @override
    def check(self, **kwargs: Any) -> list[checks.CheckMessage]:
        errors: list[checks.CheckMessage] = []
        if not apps.is_installed(APP_NAME):
            hint = f'Add "{APP_NAME}" to INSTALLED_APPS.'
            errors.append(checks.Error("Sendoff's app is not installed.", hint, id="sendoff.E001"))
        try:
            validate_backend_options(self.options)
        except ConfigurationError as error:
            errors.append(
                checks.Error(f'TASKS["{self.alias}"]["OPTIONS"]: {error}', id="sendoff.E002")
            )
        return errors
