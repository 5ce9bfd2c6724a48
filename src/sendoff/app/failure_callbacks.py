"""Registers `on_failure` callbacks as tasks, and calls them with a `FailedJob`."""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Protocol, TypedDict, cast, override

from msgspec import DecodeError, Raw, Struct, json

from sendoff.app.definition import TaskDefinition
from sendoff.app.job_factory import JobFactory
from sendoff.app.options import TaskOptions
from sendoff.core import validation
from sendoff.core.callables import get_signature
from sendoff.core.codec import POSITIONAL_KEY, Codec
from sendoff.core.failure_callbacks import FailedJob, FailureReason
from sendoff.core.message import decode_message, is_message
from sendoff.core.retry import Retry
from sendoff.core.validation import Duration
from sendoff.core.value_codec import HINTS_KEY
from sendoff.errors import ConfigurationError
from sendoff.worker.context import current_worker

if TYPE_CHECKING:
    from sendoff.app.declarations import Declarations

type Callback = Callable[[FailedJob], object]


class CallbackOptions(TypedDict, total=False):
    """The options of `on_failure`."""

    name: str
    queue: str
    retry: Retry
    timeout: Duration
    priority: int


class CallbackDecorator(Protocol):
    """The type of the decorator that `on_failure(...)` returns."""

    def __call__[Function: Callback](self, function: Function, /) -> Function: ...


class _StoredFailure(Struct):
    """The payload that the stores build. `arguments` is the dead job's payload."""

    id: int
    task: str
    reason: FailureReason
    error: str
    headers: dict[str, Any] = {}
    arguments: Raw = Raw()
    # These replace the two above if the dead job's task has sensitive values.
    secret_headers: dict[str, Any] = {}
    secret_arguments: Raw = Raw()


class CallbackDefinition(TaskDefinition):
    """The task that calls a failure callback."""

    @override
    def build_codec(self) -> Codec:
        return _CallbackCodec(self)


class _CallbackCodec(Codec):
    """Converts a `_StoredFailure` to the callback's argument."""

    def __init__(self, definition: CallbackDefinition) -> None:
        limit = definition.payload_limit
        super().__init__(definition.name, _payload_signature, limit, "task", keep=False)
        self._callback = definition.function

    @override
    def decode_arguments(self, payload: str) -> dict[str, Any]:
        return json.decode(payload, type=dict[str, Any])

    @override
    def call_handler(self, payload: str) -> Any:
        try:
            stored = json.decode(payload, type=_StoredFailure)
        except DecodeError as error:
            raise self.build_decode_error(error) from None
        failed_payload = bytes(stored.arguments or stored.secret_arguments).decode()
        headers = stored.headers or stored.secret_headers
        if is_message(failed_payload):
            headers = decode_message(failed_payload).headers
        arguments = _decode_arguments(stored.task, failed_payload)
        return self._callback(
            FailedJob(stored.id, stored.task, arguments, headers, stored.reason, stored.error)
        )


def declare_callback(
    owner: Declarations, task: str | None, function: Callback | None, options: CallbackOptions
) -> Any:
    """Register `function` for the dead jobs of `task`, or of every task if that is None.

    Returns `function`, or a decorator if it is None.
    """
    validation.validate_option_names(options, CallbackOptions.__optional_keys__)
    if function is None:
        return lambda function: declare_callback(owner, task, function, options)
    if isinstance(function, JobFactory):
        raise ConfigurationError(
            f"{function.name} is a task already: on_failure takes a plain function, and the "
            "options that you would pass to @app.task"
        )
    definition = CallbackDefinition(owner, function, cast(TaskOptions, options))
    try:
        get_signature(function).bind(None)
    except TypeError as error:
        raise ConfigurationError(
            f"the failure callback {definition.name} must take one argument, a FailedJob: {error}"
        ) from None
    owner._declare(lambda app: app._state.registry.register_failure_callback(task, definition))
    return function


def _decode_arguments(task: str, payload: str) -> dict[str, Any]:
    """Decode `payload` by the annotations of `task`, or else as plain JSON."""
    config = current_worker.get().config
    # A model's validator can raise any exception.
    with suppress(Exception):
        handler = config.handlers.get(task) or config.discover_handlers([task])[task]
        return handler.codec.decode_arguments(payload)
    if is_message(payload):
        return {"body": json.decode(decode_message(payload).body)}
    with suppress(DecodeError):
        values = json.decode(payload, type=dict[str, Any])
        return {name: values[name] for name in values if name not in (HINTS_KEY, POSITIONAL_KEY)}
    return {}


def _payload_signature() -> None:
    """The signature of a task whose jobs only the stores can enqueue."""
