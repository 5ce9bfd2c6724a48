"""The declaration methods that App and TaskRegistry share."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from datetime import UTC, timedelta, tzinfo
from inspect import isasyncgenfunction, isgeneratorfunction
from typing import TYPE_CHECKING, Any, Concatenate, Unpack, cast, overload

from sendoff.app.client import Client
from sendoff.app.definition import TaskDefinition
from sendoff.app.exchange import Exchange, UnroutablePolicy
from sendoff.app.failure_callbacks import (
    Callback,
    CallbackDecorator,
    CallbackOptions,
    declare_callback,
)
from sendoff.app.job_factory import Job
from sendoff.app.options import MAX_CONCURRENCY, QueueOptions, TaskOptions, build_queue_config
from sendoff.app.schedule_options import ScheduleOptions
from sendoff.app.task import BatchDecorator, BatchTask, Task, TaskDecorator
from sendoff.app.workflows.task import WorkflowDecorator, WorkflowDefinition, WorkflowTask
from sendoff.app.workflows.workflow import Workflow
from sendoff.core import validation
from sendoff.core.callables import get_signature
from sendoff.core.recurrence import MissedRunPolicy
from sendoff.core.routing import CONSUMED_QUEUE_PREFIX, EXCHANGE_TYPES, Binding, ExchangeType
from sendoff.core.schedules import OverlapPolicy
from sendoff.errors import ConfigurationError
from sendoff.worker.async_hook import AsyncHook
from sendoff.worker.current import CurrentJob, current
from sendoff.worker.propagation import create_codec

if TYPE_CHECKING:
    from sendoff.app.app import App

# Adds one validated declaration to an App.
type Declaration = Callable[[App], object]
type Resources = Mapping[str, object] | None

MAX_BATCH_SIZE = 100_000
MAX_EXCHANGE_NAME_LENGTH = 127


class Declarations(ABC):
    """Each method validates its arguments, and passes a `Declaration` to `_declare`."""

    def queue(self, name: str, **options: Unpack[QueueOptions]) -> None:
        """Set a queue's capacity and limits. An omitted option keeps its stored value."""
        name = validation.validate_name("queue", name)
        config = build_queue_config(options)
        if name.startswith(validation.RESERVED_PREFIX) and config.keys() - {"capacity", "overflow"}:
            raise ConfigurationError(
                f'"{name}" is a reserved queue: it accepts only capacity and overflow'
            )
        if "concurrency" in options:
            limit = validation.validate_int(
                "concurrency", options["concurrency"], 1, MAX_CONCURRENCY
            )
            self._declare(lambda app: app._state.registry.concurrency.update({name: limit}))
        if config:
            self._declare(lambda app: app._state.declare_queue(name, config))

    @overload
    def task[**Arguments, Result](
        self,
        function: Callable[Arguments, Coroutine[Any, Any, Result]],
        /,
        **options: Unpack[TaskOptions],
    ) -> Task[Arguments, Coroutine[Any, Any, Result], Result]: ...
    @overload
    def task[**Arguments, Result](
        self, function: Callable[Arguments, Result], /, **options: Unpack[TaskOptions]
    ) -> Task[Arguments, Result, Result]: ...
    @overload
    def task(self, /, **options: Unpack[TaskOptions]) -> TaskDecorator: ...
    def task(
        self, function: Callable[..., Any] | None = None, /, **options: Unpack[TaskOptions]
    ) -> Any:
        """Register a function, sync or async, as a task."""
        validation.validate_option_names(options, TaskOptions.__optional_keys__)
        if function is None:
            return lambda function: self.task(function, **options)
        return Task(self._declare_task(TaskDefinition(self, function, options)))

    @overload
    def workflow[**Arguments, Result](
        self,
        function: Callable[Concatenate[Workflow, Arguments], Coroutine[Any, Any, Result]],
        /,
        **options: Unpack[TaskOptions],
    ) -> WorkflowTask[Arguments, Result]: ...
    @overload
    def workflow[**Arguments, Result](
        self,
        function: Callable[Concatenate[Workflow, Arguments], Result],
        /,
        **options: Unpack[TaskOptions],
    ) -> WorkflowTask[Arguments, Result]: ...
    @overload
    def workflow(self, /, **options: Unpack[TaskOptions]) -> WorkflowDecorator: ...
    def workflow(
        self, function: Callable[..., Any] | None = None, /, **options: Unpack[TaskOptions]
    ) -> Any:
        """Register a function, sync or async, whose first parameter is a `Workflow`."""
        validation.validate_option_names(options, TaskOptions.__optional_keys__)
        if function is None:
            return lambda function: self.workflow(function, **options)
        return WorkflowTask(self._declare_task(WorkflowDefinition(self, function, options)))

    def batch(
        self, *, size: int, mix_contexts: bool = False, **options: Unpack[TaskOptions]
    ) -> BatchDecorator:
        """Register a handler of up to `size` items, which are enqueued individually.

        Items whose propagated context variables differ share a batch only with `mix_contexts`.
        """
        validation.validate_option_names(options, TaskOptions.__optional_keys__)
        size = validation.validate_int("size", size, 1, MAX_BATCH_SIZE)
        return lambda function: BatchTask(
            self._declare_task(
                TaskDefinition(self, function, options, size, mix_contexts=mix_contexts)
            )
        )

    def exchange(
        self,
        name: str,
        *,
        type: ExchangeType = "topic",
        ordered: bool = False,
        unroutable: UnroutablePolicy = "keep",
        declare: bool = True,
    ) -> Exchange:
        """Declare an exchange. With `ordered`, all of its messages share one order key.

        With `declare=False`, it must exist on the broker, and "" is the default exchange.
        """
        settings = (
            validation.validate_choice("type", type, EXCHANGE_TYPES),
            bool(ordered),
            validation.validate_choice("unroutable", unroutable, ("keep", "drop")),
            bool(declare),
        )
        if declare:
            validation.validate_identifier("exchange", name, MAX_EXCHANGE_NAME_LENGTH)
        elif name != "":
            validation.validate_amqp_name("exchange", name, MAX_EXCHANGE_NAME_LENGTH)
        exchange = Exchange(self, name, settings)
        self._declare(lambda app: app._state.registry.register_exchange(exchange))
        first = self._state.registry.exchanges[name] if isinstance(self, Client) else exchange
        return first if first._owner is self else exchange

    def consume[Subscriber: Callable[[Any], Any]](
        self, broker_queue: str, /, *, ordered: bool = False, **options: Unpack[TaskOptions]
    ) -> Callable[[Subscriber], Subscriber]:
        """Register a handler of each message in a RabbitMQ queue that another program declared.

        With `ordered`, all of its messages share one order key.
        """
        validation.validate_option_names(options, TaskOptions.__optional_keys__)
        validation.validate_amqp_name("consume", broker_queue, validation.MAX_NAME_BYTES)
        bindings = [Binding(CONSUMED_QUEUE_PREFIX + broker_queue, "fanout")]
        self._declare(lambda app: app._state.registry.consumed_queues.add(broker_queue))

        def register(function: Subscriber) -> Subscriber:
            self._declare(
                lambda app: app._register_subscriber(function, options, bindings, bool(ordered))
            )
            return function

        return register

    def cron(
        self,
        expression: str | timedelta,
        job: Job[Any],
        *,
        name: str | None = None,
        tz: str | tzinfo = UTC,
        missed: MissedRunPolicy = "once",
        overlap: OverlapPolicy = "allow",
    ) -> None:
        """Enqueue `job` once at each time that matches `expression`, however many workers run.

        `name` identifies the stored schedule, and defaults to the task's name.
        """
        options = ScheduleOptions(name, expression, job, tz, missed, overlap)
        self._declare(
            lambda app: app._state.registry.register_schedule(
                job._factory.name, options.build_definition(app)
            )
        )

    def around_job[Function: Callable[[CurrentJob], Iterator[object] | AsyncIterator[object]]](
        self, function: Function
    ) -> Function:
        """Register a generator, sync or async, that wraps each handler call at its one `yield`."""
        is_async = _check_generator("around_job", function, "the CurrentJob")
        manager: Any = (asynccontextmanager if is_async else contextmanager)(cast(Any, function))

        def register_hook(app: App) -> None:
            registry = app._state.registry
            registry.has_async_hooks |= is_async
            registry.hooks.append(
                lambda: AsyncHook(manager(current())) if is_async else manager(current())
            )

        self._declare(register_hook)
        return function

    def worker_lifespan[Function: Callable[[], Iterator[Resources] | AsyncIterator[Resources]]](
        self, function: Function
    ) -> Function:
        """Register a generator, sync or async, that runs around each worker process's jobs.

        It yields once: nothing, or a dict that handlers read as `current().resources`.
        """
        _check_generator("worker_lifespan", function)
        self._declare(lambda app: app._state.registry.lifespans.append(function))
        return function

    def propagate_context(
        self, *variables: ContextVar[Any], type: object = None, structlog: bool | None = None
    ) -> None:
        """Give each job's handler the values that `variables` had at its enqueue.

        `type` is needed for values other than JSON, UUID, Decimal, date and datetime.
        `structlog=False` stops the propagation of structlog's context, which is on by default.
        """
        for variable in cast(tuple[object, ...], variables):
            if not isinstance(variable, ContextVar):
                raise ConfigurationError(
                    f"propagate_context takes ContextVar objects, and {variable!r} is not one"
                )
        codec = create_codec(type)

        def register_variables(app: App) -> None:
            propagator = app._state.registry.propagator
            for variable in variables:
                propagator.add_variable(variable, codec)
            if structlog is not None:
                propagator.includes_structlog = structlog

        self._declare(register_variables)

    @overload
    def on_failure[Function: Callback](
        self, function: Function, /, **options: Unpack[CallbackOptions]
    ) -> Function: ...
    @overload
    def on_failure(self, /, **options: Unpack[CallbackOptions]) -> CallbackDecorator: ...
    def on_failure(
        self, function: Callback | None = None, /, **options: Unpack[CallbackOptions]
    ) -> Any:
        """Register a function that runs as a durable job whenever a job of any task is dead."""
        return declare_callback(self, None, function, options)

    @abstractmethod
    def _declare(self, declaration: Declaration) -> None:
        """Apply `declaration` to each App that has these declarations, now or later."""

    @abstractmethod
    def _get_app(self) -> App:
        """Return the App through which the declared tasks and exchanges enqueue."""

    @abstractmethod
    def _is_included_in(self, client: Client) -> bool:
        """Return whether `client` has these declarations."""

    def _declare_task(self, definition: TaskDefinition) -> TaskDefinition:
        def register_task(app: App) -> None:
            definition.set_payload_limit(app._state.payload_limit)
            app._state.registry.register_task(definition)

        self._declare(register_task)
        return definition


def _check_generator(decorator: str, function: Callable[..., object], *arguments: str) -> bool:
    """Raise unless `function` is a generator that takes `arguments`. Returns True if async."""
    if not (isgeneratorfunction(function) or isasyncgenfunction(function)):
        raise ConfigurationError(
            f"{decorator} takes a function with one `yield` in it, and with no @contextmanager"
        )
    try:
        get_signature(function).bind(*arguments)
    except TypeError:
        raise ConfigurationError(
            f"{decorator} calls its function with {arguments[0] if arguments else 'no arguments'}: "
            "change the function's parameters"
        ) from None
    return isasyncgenfunction(function)
