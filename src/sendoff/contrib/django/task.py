"""Extends Django's Task with Sendoff's options."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Literal, Unpack, cast, overload

from django.tasks import Task

from sendoff.app.failure_callbacks import (
    Callback,
    CallbackDecorator,
    CallbackOptions,
    declare_callback,
)
from sendoff.app.options import CommonOptions, DebounceOptions, TaskOptions, build_policy
from sendoff.contrib.django.scripts import SCRIPT_MODULES, locate_script
from sendoff.core import validation
from sendoff.core.retry import Retry
from sendoff.core.validation import Duration

DEFAULT_KEEP = timedelta(days=1)
# Django's Task has its own forms of the three that are excluded.
POLICY_OPTION_NAMES = TaskOptions.__optional_keys__ - {"name", "queue", "priority"}

# Django's class takes type parameters only in its stubs.
if TYPE_CHECKING:
    AnyTask = Task[..., Any]
else:
    AnyTask = Task


class EnqueueOptions(CommonOptions, DebounceOptions, total=False):
    """The options that Sendoff adds to `Task.using`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class SendoffTask(AnyTask):
    """A Django Task with Sendoff's options. An omitted one defaults to the backend's OPTIONS."""

    retry: Retry | EllipsisType = field(default=..., compare=False)
    timeout: Duration | EllipsisType = ...
    keep: Duration | EllipsisType | None = ...
    on_dead: Literal["hold", "continue"] | EllipsisType = ...
    idempotency_window: Duration | EllipsisType = ...
    history: bool | EllipsisType = ...
    sensitive: Collection[str] | EllipsisType = field(default=..., compare=False)
    aliases: Collection[str] | EllipsisType = field(default=..., compare=False)
    dedicated_process: bool | EllipsisType = ...
    extra_options: EnqueueOptions = field(default_factory=EnqueueOptions, compare=False)

    @property
    def module_path(self) -> str:
        """The import path of the task, which is also its name in the store."""
        module = self.func.__module__
        if module in SCRIPT_MODULES:
            module = locate_script(module).name
        return f"{module}.{self.func.__qualname__}"

    def using(
        self,
        *,
        priority: int | None = None,
        queue_name: str | None = None,
        run_after: datetime | None = None,
        backend: str | None = None,
        **options: Unpack[EnqueueOptions],
    ) -> AnyTask:
        """Return a copy with Django's options and Sendoff's enqueue `options` applied."""
        validation.validate_option_names(options, EnqueueOptions.__optional_keys__)
        django_options: dict[str, Any] = {
            "priority": priority,
            "queue_name": queue_name,
            "run_after": run_after,
            "backend": backend,
        }
        changes = {name: value for name, value in django_options.items() if value is not None}
        extra_options = self.extra_options.copy()
        if options.get("debounce_key", ...) is None:
            extra_options |= {"debounce_delay": None, "debounce_max_delay": None}
        return replace(self, **changes, extra_options=extra_options | options)

    @overload
    def on_failure[Function: Callback](
        self, function: Function, /, **options: Unpack[CallbackOptions]
    ) -> Function: ...
    @overload
    def on_failure(self, /, **options: Unpack[CallbackOptions]) -> CallbackDecorator: ...
    def on_failure(
        self, function: Callback | None = None, /, **options: Unpack[CallbackOptions]
    ) -> Any:
        """Register a function that runs as a durable job whenever a job of this task is dead."""
        from sendoff.contrib.django.project import app  # That module imports this one.

        return declare_callback(app, self.module_path, function, options)


def using[TaskType: AnyTask](task: TaskType, /, **options: Unpack[EnqueueOptions]) -> TaskType:
    """`task.using(...)` in a form that type checkers accept, and that other backends ignore."""
    return cast(TaskType, task.using(**options)) if isinstance(task, SendoffTask) else task


def validate_backend_options(options: Mapping[str, Any]) -> None:
    """Raise ConfigurationError if the backend's OPTIONS have an invalid name or value."""
    validation.validate_option_names(options, POLICY_OPTION_NAMES - {"aliases"})
    build_policy(cast(TaskOptions, options))


def build_task_options(task: AnyTask, defaults: Mapping[str, Any]) -> TaskOptions:
    """Return the options of `task`, with `defaults` for those that it does not set."""
    overrides = {
        name: value
        for name in POLICY_OPTION_NAMES
        if (value := getattr(task, name, ...)) is not ...
    }
    identity = {"name": task.module_path, "queue": task.queue_name, "priority": int(task.priority)}
    return cast(TaskOptions, {"keep": DEFAULT_KEEP, **defaults, **overrides, **identity})
