"""The exchange object, which publishes messages and registers subscribers."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack, overload, override

from msgspec import Raw
from msgspec.structs import replace

from sendoff.app.handle import Handle
from sendoff.app.job_factory import Job, JobFactory, submit_many
from sendoff.app.options import MessageOptions, TaskOptions, validate_sensitive_names
from sendoff.app.state import AppState
from sendoff.core import validation
from sendoff.core.annotations import AnnotationResolver
from sendoff.core.attachment_reference import AttachmentReferences
from sendoff.core.body import encode_as_type, encode_value
from sendoff.core.cloudevents import STRUCTURED_CONTENT_TYPE, check_hints_size
from sendoff.core.encoding import PayloadTooLarge
from sendoff.core.headers import validate_message_headers
from sendoff.core.history import HistoryPolicy
from sendoff.core.job import DEFAULT_IDEMPOTENCY_WINDOW, InsertBatch, InsertResult, JobAttributes
from sendoff.core.message import (
    OUTBOX,
    WHOLE_QUEUE_KEY,
    Message,
    decode_message,
    get_bus_outbox,
    get_exchange_order_key,
    get_publish_task,
)
from sendoff.core.options import build_attribute_changes
from sendoff.core.routing import MATCH_MODES, Binding, ExchangeType, Header, Match
from sendoff.core.secret_fields import find_secret_names
from sendoff.core.value_codec import explain_error
from sendoff.errors import ConfigurationError, InvalidJob
from sendoff.runtime.operations import Operation, Step, arun_operation, run_operation

if TYPE_CHECKING:
    from sendoff.app.declarations import Declarations

type UnroutablePolicy = Literal["keep", "drop"]
type Publication = Job[None] | tuple[str, object]


_MEDIA_TYPE = re.compile(r"[\w.+-]+/[\w.+-]+( *;[ -~]*)?", re.ASCII)


class PublishOptions(MessageOptions, total=False):
    """The options of `Exchange.using`."""

    content_type: str | None
    subject: str | None


class Exchange(JobFactory[None]):
    """Routes each published message to every subscriber that has a matching binding."""

    def __init__(
        self,
        owner: Declarations,
        name: str,
        settings: tuple[ExchangeType, bool, UnroutablePolicy, bool],
    ) -> None:
        self.type, self._is_ordered, unroutable, self._declares = self._settings = settings
        self._content_type: str | None = None
        # The Apps and the body classes for which `_declare_secrets` has run.
        self._declared_bodies: set[tuple[int, type]] = set()
        self._template = Message(
            name,
            "",
            Raw(),
            get_exchange_order_key(name) if self._is_ordered else None,
            droppable=unroutable == "drop",
            declares_exchange=self._declares,
        )
        attributes = JobAttributes(get_publish_task(name), OUTBOX, order_key=WHOLE_QUEUE_KEY)
        super().__init__(owner, name, attributes, DEFAULT_IDEMPOTENCY_WINDOW)

    def __repr__(self) -> str:
        return f"<{self.type} exchange {self.name}>"

    def subscribe[Subscriber: Callable[[Any], Any]](
        self,
        *patterns: str,
        headers: Mapping[str, Header] | None = None,
        match: Match = "all",
        **options: Unpack[TaskOptions],
    ) -> Callable[[Subscriber], Subscriber]:
        """Register a handler of one message. Several matching patterns give one delivery."""
        validation.validate_option_names(options, TaskOptions.__optional_keys__)
        bindings = self._build_bindings(
            patterns, headers, validation.validate_choice("match", match, MATCH_MODES)
        )

        def register(function: Subscriber) -> Subscriber:
            self._owner._declare(
                lambda app: app._register_subscriber(function, options, bindings, self._is_ordered)
            )
            return function

        return register

    def using(self, **options: Unpack[PublishOptions]) -> Self:
        """Return a copy of this exchange whose messages have `options`."""
        return self._copy_with_options(options)

    @overload
    def publish(self, body: object, /, *, content_type: str | None = None) -> Handle[None]: ...
    @overload
    def publish(
        self, key: str, body: object, /, *, content_type: str | None = None
    ) -> Handle[None]: ...
    def publish(self, *key_and_body: Any, content_type: str | None = None) -> Handle[None]:
        """Store a message in the outbox. Fanout and headers exchanges need no routing key."""
        return self._create_handle(
            run_operation(self._submit_payload(self._encode_message(key_and_body, content_type)))[0]
        )

    @overload
    async def apublish(
        self, body: object, /, *, content_type: str | None = None
    ) -> Handle[None]: ...
    @overload
    async def apublish(
        self, key: str, body: object, /, *, content_type: str | None = None
    ) -> Handle[None]: ...
    async def apublish(self, *key_and_body: Any, content_type: str | None = None) -> Handle[None]:
        """Like `publish`, without blocking the event loop."""
        return self._create_handle(
            (
                await arun_operation(
                    self._submit_payload(self._encode_message(key_and_body, content_type))
                )
            )[0]
        )

    @overload
    def message(self, body: object, /, *, content_type: str | None = None) -> Job[None]: ...
    @overload
    def message(
        self, key: str, body: object, /, *, content_type: str | None = None
    ) -> Job[None]: ...
    def message(self, *key_and_body: Any, content_type: str | None = None) -> Job[None]:
        """Return a message for `publish_many`, `enqueue_many` or `cron`, without storing it."""
        self._client._state.has_prebuilt_messages = True
        return Job(self, self._encode_message(key_and_body, content_type))

    def publish_many(
        self, messages: Iterable[Publication], *, tx: object = None
    ) -> list[Handle[None]]:
        """Store `messages` atomically. Each is a (key, body) tuple or a `message(...)`."""
        return run_operation(
            submit_many(self._client, map(self._convert_to_job, messages), self._resolve_tx(tx))
        )

    async def apublish_many(
        self, messages: Iterable[Publication], *, tx: object = None
    ) -> list[Handle[None]]:
        """Like `publish_many`, without blocking the event loop."""
        return await arun_operation(
            submit_many(self._client, map(self._convert_to_job, messages), self._resolve_tx(tx))
        )

    @override
    def _apply_app_settings(self, state: AppState) -> None:
        super()._apply_app_settings(state)
        self._payload_limit = state.payload_limit
        self._shares_files = state.system.open_bus is not None
        if self._shares_files:
            self._attributes = replace(self._attributes, queue=get_bus_outbox(state.system.name))
            self._template = replace(self._template, type=self.type, source=state.system.name)

    @override
    def _apply_options(self, options: Mapping[str, Any]) -> None:
        """Store the keys, `priority` and `headers` in the message, since the outbox is FIFO."""
        validation.validate_option_names(options, PublishOptions.__optional_keys__)
        job_options = dict(options)
        changes: dict[str, Any] = {}
        if "order_key" in job_options:
            key = job_options.pop("order_key")
            if not self._is_ordered:
                changes["order_key"] = (
                    None if key is None else validation.validate_key("order_key", key)
                )
        if "partition_key" in job_options:
            changes |= build_attribute_changes({"partition_key": job_options.pop("partition_key")})
        if "priority" in job_options:
            changes["priority"] = validation.validate_priority(job_options.pop("priority"))
        if "headers" in job_options:
            changes["headers"] = validate_message_headers(job_options.pop("headers") or {})
        if "subject" in job_options:
            subject = job_options.pop("subject")
            is_unset = subject is None
            changes["attributes"] = (
                {} if is_unset else {"subject": validation.validate_name("subject", subject)}
            )
        self._content_type = _validate_content_type(
            job_options.pop("content_type", self._content_type)
        )
        self._template = replace(self._template, **changes)
        super()._apply_options(job_options)

    @override
    def _submit_payload(self, payload: str) -> Operation[list[InsertResult]]:
        if order_check := self._create_order_check():
            yield order_check
        return (yield from super()._submit_payload(payload))

    @override
    def _create_order_check(self) -> Step | None:
        state = self._client._state
        if not (state.system.needs_order_check and self._template.order_key):
            return None
        return state.create_step(partial(state.system.check_local_order, state.store))

    @override
    def _set_attachments(self, batch: InsertBatch, references: AttachmentReferences) -> None:
        messages = map(decode_message, batch.payloads)
        batch.payloads = [
            replace(message, attachments=references).to_payload() for message in messages
        ]

    def _resolve_tx(self, tx: object) -> object:
        return self._tx if tx is None else tx

    def _convert_to_job(self, publication: Publication) -> Job[None]:
        if isinstance(publication, Job):
            return publication
        if not isinstance(publication, tuple):
            raise InvalidJob(f"{self.name}: pass each as (routing key, body), or as message(...)")
        return Job(self, self._encode_message(publication))

    def _encode_message(
        self, key_and_body: tuple[Any, ...], content_type: str | None = None
    ) -> str:
        if (exchange := self._bind(self._client)) is not self:
            return exchange._encode_message(key_and_body, content_type)
        match key_and_body:
            case key, body:
                pass
            case (body,) if self.type in ("fanout", "headers"):
                key = ""
            case _:
                raise InvalidJob(f'exchange "{self.name}" takes a routing key and a body')
        try:
            key = validation.validate_routing_key("the routing key", key)
            content_type = _validate_content_type(content_type) or self._content_type
        except ConfigurationError as error:
            raise InvalidJob(f"{self.name}: {error}") from None
        try:
            content = hints = None
            if content_type is None:
                encoded, hints = encode_value(body, self._payload_limit)
            else:
                encoded, content, hints = encode_as_type(body, content_type, self._payload_limit)
        except Exception as error:
            reason = explain_error(error)
            if content_type and not isinstance(error, PayloadTooLarge | RecursionError):
                reason = f"cannot be sent as {content_type} ({error})"
            raise InvalidJob(f'the message for exchange "{self.name}" {reason}') from None
        if hints and self._shares_files:
            try:
                check_hints_size(hints)
            except ValueError as error:
                raise InvalidJob(f'the message for exchange "{self.name}" {error}') from None
        if (id(self._client), type(body)) not in self._declared_bodies:
            self._declare_secrets(type(body))
        nonce = os.urandom(8).hex() if self._shares_files else None
        return replace(
            self._template, key=key, body=encoded, content=content, hints=hints, nonce=nonce
        ).to_payload()

    def _declare_secrets(self, body_class: type) -> None:
        """Store the names to mask in undelivered messages, which no task's policy covers yet."""
        state = self._client._state
        self._declared_bodies.add((id(self._client), body_class))
        names = {
            name.lower() for name in find_secret_names("body", body_class, AnnotationResolver())
        }
        for subscriber in state.registry.bindings:
            names |= validate_sensitive_names(state.registry.definitions[subscriber].options)
        key = f"{get_publish_task(self.name)} {body_class.__qualname__}"
        state.declare_history_policy(key, HistoryPolicy(sensitive_names=(*sorted(names),)))

    def _build_bindings(
        self, patterns: tuple[str, ...], headers: Mapping[str, Header] | None, match: Match
    ) -> list[Binding]:
        by_key, by_headers = self.type in ("direct", "topic"), self.type == "headers"
        if not self.name:
            raise ConfigurationError(
                "the default exchange has no bindings: use @app.consume(QUEUE) to receive from it"
            )
        if any(map(callable, patterns)):
            raise ConfigurationError(f"write @{self.name}.subscribe(...) with its parentheses")
        # A fanout exchange ignores a binding's key, as it does on a broker.
        are_patterns_valid = self.type == "fanout" or bool(patterns) == by_key
        if not are_patterns_valid or (headers is not None) != by_headers:
            example = 'headers={"region": "eu"}' if by_headers else '"order.created"' * by_key
            raise ConfigurationError(
                f'"{self.name}" is a {self.type} exchange: write subscribe({example})'
            )
        if headers is not None:
            return [
                Binding(
                    self.name, self.type, headers=validate_message_headers(headers), match=match
                )
            ]
        keys = (
            [validation.validate_routing_key("pattern", pattern) for pattern in patterns]
            if by_key
            else [""]
        )
        return [Binding(self.name, self.type, key) for key in keys]


def _validate_content_type(value: object) -> str | None:
    if value is None:
        return None
    text = validation.validate_name("content_type", value)
    # A receiver would read the body of a CloudEvents media type as a whole event.
    if not _MEDIA_TYPE.fullmatch(text) or text.lower().startswith(STRUCTURED_CONTENT_TYPE):
        raise ConfigurationError(
            f'content_type={text!r} is invalid: pass the media type of the body, like "text/xml"'
        )
    return text
