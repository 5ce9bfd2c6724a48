"""Carries context variables, and structlog's context, from an enqueue to the job's handler."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from contextvars import Context, ContextVar, copy_context
from datetime import date, datetime
from decimal import Decimal
from functools import cache, lru_cache
from string import punctuation
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote
from uuid import UUID

from msgspec import Raw, Struct, json
from msgspec.structs import replace

from sendoff.core.annotations import AnnotationResolver
from sendoff.core.claim import ClaimedJob
from sendoff.core.encoding import PayloadTooLarge
from sendoff.core.job import InsertBatch, JobRecord
from sendoff.core.masking import Masker
from sendoff.core.message import decode_message, is_message
from sendoff.core.text import get_first_line
from sendoff.core.value_codec import ValueCodec
from sendoff.errors import ConfigurationError, InvalidJob, UndecodableArguments

if TYPE_CHECKING:
    from sendoff.worker.attempt import Attempt

STRUCTLOG_MODULE = "structlog.contextvars"
# The CloudEvents attribute that holds a message's context, as percent-encoded JSON.
CONTEXT_ATTRIBUTE = "sendoffcontext"
# A bus carries that attribute in a header, whose size proxies limit.
MAX_CONTEXT_BYTES = 2048
DEFAULT_TYPE: Any = (
    str | int | float | bool | list[Any] | dict[str, Any] | UUID | datetime | date | Decimal | None
)

# The declared variables of the App whose job is running. Log records get their values.
logged_variables: ContextVar[Sequence[ContextVar[Any]]] = ContextVar(
    "sendoff.logged_variables", default=()
)


class StoredContext(Struct, omit_defaults=True):
    """The JSON of each declared variable, and of each key that structlog has bound."""

    variables: dict[str, Raw] = {}
    log_context: dict[str, Raw] = {}


_EMPTY_CONTEXT = StoredContext()
is_sensitive_name = Masker().is_sensitive


class ContextPropagator:
    """The context variables that an App has declared."""

    def __init__(self) -> None:
        self.variables: list[ContextVar[Any]] = []
        self.includes_structlog = True
        self._codecs: dict[str, ValueCodec] = {}

    @property
    def is_active(self) -> bool:
        """Whether a job may have any context to carry."""
        return bool(self.variables) or (self.includes_structlog and STRUCTLOG_MODULE in sys.modules)

    def add_variable(self, variable: ContextVar[Any], codec: ValueCodec) -> None:
        """Propagate `variable`, whose values `codec` converts."""
        if variable not in self.variables:
            if variable.name in self._codecs:
                raise ConfigurationError(
                    f'two context variables are named "{variable.name}", and jobs store them by '
                    "name: rename one of them"
                )
            self.variables.append(variable)
        self._codecs[variable.name] = codec

    def attach_context(self, batches: Sequence[InsertBatch], *, has_bus: bool) -> None:
        """Store the caller's context with each job in `batches`."""
        context = self._capture_context()
        if context == _EMPTY_CONTEXT:
            return
        members = json.decode(json.encode(context), type=dict[str, Raw])
        # Other systems receive only what the application has declared.
        message_context = StoredContext(context.variables) if has_bus else context
        text = quote(json.encode(message_context), safe=punctuation.replace("%", ""))
        for batch in batches:
            if not is_message(batch.payloads[0]):
                extras = json.decode(batch.attributes.context or "{}") | members
                batch.attributes = replace(batch.attributes, context=json.encode(extras).decode())
            elif message_context != _EMPTY_CONTEXT:
                batch.payloads = [
                    replace(
                        message, attributes=message.attributes | {CONTEXT_ATTRIBUTE: text}
                    ).to_payload()
                    for message in map(decode_message, batch.payloads)
                ]

    def restore_context(
        self, job: ClaimedJob | JobRecord, batch_members: Sequence[Attempt] = ()
    ) -> None:
        """Set, in the current context, each value of `job` that `batch_members` also have."""
        if self.variables:
            logged_variables.set(self.variables)
        if (context := _read_context(job)) is _EMPTY_CONTEXT:
            return
        for member in batch_members:
            context = _intersect_contexts(context, _read_context(member.job))
        for variable in self.variables:
            if data := context.variables.get(variable.name):
                variable.set(self._decode_value(variable.name, data))
        if context.log_context and (structlog := sys.modules.get(STRUCTLOG_MODULE)):
            for key, data in context.log_context.items():
                with suppress(ValueError, TypeError):  # A log field must not fail a job.
                    structlog.bind_contextvars(**{key: _decode_with(get_default_codec(), data)})

    def create_context(self, job: ClaimedJob | JobRecord) -> Context:
        """Return a copy of the current context with the values of `job`, if they can be decoded."""
        context = copy_context()
        with suppress(UndecodableArguments):
            context.run(self.restore_context, job)
        return context

    def copy_without_variables(self) -> Context:
        """Return the current context without the declared variables, which each job supplies."""
        context = Context()
        for variable, value in copy_context().items():
            if variable not in self.variables:
                context.run(variable.set, value)
        return context

    def _capture_context(self) -> StoredContext:
        context, current, free_bytes = StoredContext(), copy_context(), MAX_CONTEXT_BYTES
        for variable in self.variables:
            if variable in current:
                data = self._encode_value(variable.name, current[variable], free_bytes)
                context.variables[variable.name] = data
                free_bytes -= len(variable.name) + len(data)
        if self.includes_structlog and (structlog := sys.modules.get(STRUCTLOG_MODULE)):
            for key, value in structlog.get_contextvars().items():
                if is_sensitive_name(key):
                    continue
                # The application has not chosen these values, so none may fail the enqueue.
                with suppress(Exception):
                    data = _encode_with(get_default_codec(), value, free_bytes - len(key))
                    context.log_context[key] = data
                    free_bytes -= len(key) + len(data)
        return context

    def _encode_value(self, name: str, value: object, limit: int) -> Raw:
        try:
            return _encode_with(self._codecs[name], value, limit)
        except PayloadTooLarge:
            raise InvalidJob(
                f'context variable "{name}" makes the context of the job larger than '
                f"{MAX_CONTEXT_BYTES:,} bytes of JSON: propagate an id instead"
            ) from None
        except Exception:
            raise InvalidJob(
                f'context variable "{name}" has a value of type {type(value).__name__}, which '
                "would not arrive unchanged: declare its type, as in "
                f"propagate_context({name}, type=...), or propagate an id instead"
            ) from None

    def _decode_value(self, name: str, data: Raw) -> Any:
        try:
            return _decode_with(self._codecs[name], data)
        except Exception as error:
            raise UndecodableArguments(
                f'the stored value of context variable "{name}" does not match its declared '
                f"type: {get_first_line(str(error))}"
            ) from None


def create_codec(value_type: object) -> ValueCodec:
    """Return the codec of a variable's `value_type`. None selects `DEFAULT_TYPE`."""
    try:
        return ValueCodec(value_type, AnnotationResolver()) if value_type else get_default_codec()
    except (NameError, TypeError) as error:
        raise ConfigurationError(f"type={value_type!r} cannot be stored as JSON: {error}") from None


@cache
def get_default_codec() -> ValueCodec:
    """Return the codec of `DEFAULT_TYPE`."""
    return ValueCodec(DEFAULT_TYPE, AnnotationResolver())


def have_equal_variables(job: ClaimedJob, other: ClaimedJob) -> bool:
    """Return whether two jobs, which are not messages, store the same declared variables."""
    return (
        job.context == other.context
        or _decode_context(job.context).variables == _decode_context(other.context).variables
    )


def _encode_with(codec: ValueCodec, value: object, limit: int) -> Raw:
    if len(data := codec.encode(value, MAX_CONTEXT_BYTES).encode()) > limit:
        raise PayloadTooLarge
    return Raw(data)


def _decode_with(codec: ValueCodec, data: Raw) -> Any:
    return codec.decode(bytes(data).decode())


def _read_context(job: ClaimedJob | JobRecord) -> StoredContext:
    if not is_message(job.payload):
        return _decode_context(job.context)
    if CONTEXT_ATTRIBUTE not in job.payload:
        return _EMPTY_CONTEXT
    text = decode_message(job.payload).attributes.get(CONTEXT_ATTRIBUTE, "")
    try:
        return _decode_context(unquote(str(text)))
    except ValueError, RecursionError:  # Another system may have set the attribute to anything.
        return _EMPTY_CONTEXT


@lru_cache(maxsize=4096)
def _decode_context(text: str | None) -> StoredContext:
    return json.decode(text, type=StoredContext) if text else _EMPTY_CONTEXT


def _intersect_contexts(context: StoredContext, other: StoredContext) -> StoredContext:
    def intersect(values: dict[str, Raw], other_values: dict[str, Raw]) -> dict[str, Raw]:
        return {name: data for name, data in values.items() if other_values.get(name) == data}

    return StoredContext(
        intersect(context.variables, other.variables),
        intersect(context.log_context, other.log_context),
    )
