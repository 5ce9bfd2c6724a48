"""The task objects that `App.task` and `App.batch` return."""

from collections.abc import Callable, Coroutine
from functools import update_wrapper
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self, Unpack, overload

from sendoff.app.definition import TaskDefinition
from sendoff.app.failure_callbacks import (
    Callback,
    CallbackDecorator,
    CallbackOptions,
    declare_callback,
)
from sendoff.app.handle import Handle
from sendoff.app.job_factory import Job, JobFactory
from sendoff.app.options import JobOptions
from sendoff.core import celery_hints, validation
from sendoff.core.job import MAX_JOB_ID
from sendoff.errors import InvalidJob
from sendoff.runtime.operations import arun_operation, run_operation


class Enqueuer[**Arguments, Result](JobFactory[Result]):
    """The methods that create and enqueue the jobs of one task."""

    _definition: TaskDefinition

    # A type checker would otherwise accept every attribute.
    if not TYPE_CHECKING:
        __getattr__ = celery_hints.create_getattr(celery_hints.TASK_ATTRIBUTES)

    def __init__(self, definition: TaskDefinition) -> None:
        window = definition.idempotency_window
        super().__init__(definition.owner, definition.name, definition.attributes, window)
        self._definition = definition
        update_wrapper(self, definition.function, updated=())  # type: ignore[arg-type]

    def __repr__(self) -> str:
        return f"<task {self.name}>"

    def __set_name__(self, owner: type, name: str) -> None:
        """Bind a class method to the class whose body defines it."""
        method: object = self._definition.function
        if isinstance(method, classmethod):
            self._definition.function = method.__get__(None, owner)
            update_wrapper(self, self._definition.function, updated=())  # type: ignore[arg-type]
            setattr(owner, name, _ClassMethodTask(self, method, owner))

    def using(self, **options: Unpack[JobOptions]) -> Self:
        """Return a copy of this task whose jobs have `options`."""
        return self._copy_with_options(options)

    def enqueue(self, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Handle[Result]:
        """Store a job. With `tx`, it commits or rolls back with that transaction."""
        operation = self._submit_payload(self._definition.codec.encode_arguments(args, kwargs))
        return self._create_handle(run_operation(operation)[0])

    async def aenqueue(
        self, /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Handle[Result]:
        """Like `enqueue`, without blocking the event loop."""
        operation = self._submit_payload(self._definition.codec.encode_arguments(args, kwargs))
        return self._create_handle((await arun_operation(operation))[0])

    def job(self, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Job[Result]:
        """Return a job for `enqueue_many` or `cron`, without storing it."""
        return Job(self, self._definition.codec.encode_arguments(args, kwargs))

    def handle(self, id: int) -> Handle[Result]:
        """Return the handle of the existing job `id`, which any process may have enqueued."""
        job_id = validation.validate_int("id", id, 1, MAX_JOB_ID)
        return Handle(job_id, "accepted", self._client, self._definition)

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
        return declare_callback(self._definition.owner, self.name, function, options)

    def _get_function(self) -> Callable[..., Any]:
        if self._has_options:
            raise InvalidJob(f"{self.name}.using(...) is not called: add .enqueue(arguments)")
        return self._definition.function


class _ClassMethodTask(NamedTuple):
    """A descriptor that gives `owner` the task, and its subclasses the plain class method.

    A job does not store `cls`, so a subclass cannot inherit the task.
    """

    task: object
    method: classmethod[Any, ..., Any]
    owner: type

    def __get__(self, instance: object, owner: type) -> object:
        return self.task if owner is self.owner else self.method.__get__(instance, owner)


class Task[**Arguments, Returned, Result](Enqueuer[Arguments, Result]):
    """A function that is registered as a task. Calling it runs the function directly."""

    def __call__(self, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned:
        return self._get_function()(*args, **kwargs)  # type: ignore[no-any-return]


class BatchTask[Item, Returned](Enqueuer[[Item], None]):
    """A task whose handler takes a list, and whose items are enqueued individually."""

    def __call__(self, items: list[Item], /) -> Returned:
        return self._get_function()(items)  # type: ignore[no-any-return]


class TaskDecorator(Protocol):
    """The type of the decorator that `App.task(...)` returns."""

    @overload
    def __call__[**Arguments, Result](
        self, function: Callable[Arguments, Coroutine[Any, Any, Result]], /
    ) -> Task[Arguments, Coroutine[Any, Any, Result], Result]: ...
    @overload
    def __call__[**Arguments, Result](
        self, function: Callable[Arguments, Result], /
    ) -> Task[Arguments, Result, Result]: ...


class BatchDecorator(Protocol):
    """The type of the decorator that `App.batch(...)` returns."""

    def __call__[Item, Returned](
        self, function: Callable[[list[Item]], Returned], /
    ) -> BatchTask[Item, Returned]: ...
