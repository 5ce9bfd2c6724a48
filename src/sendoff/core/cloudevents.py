"""Converts messages to and from CloudEvents 1.0, which is version 1 of the wire format."""

import re
import zlib
from base64 import b64decode, b64encode
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from msgspec import Raw, ValidationError, convert, json
from msgspec.structs import replace

from sendoff.core import validation
from sendoff.core.attachment_reference import BUS_PREFIX, MAX_ATTACHMENT_COUNT, AttachmentReferences
from sendoff.core.body import (
    BINARY,
    JSON,
    Content,
    encode_text,
    get_charset,
    get_form,
    restore_data,
    store_data,
)
from sendoff.core.encoding import NESTING_LIMIT
from sendoff.core.message import Message
from sendoff.core.routing import Header
from sendoff.core.text import escape_control_characters, get_first_line, truncate_text

WIRE_VERSION = "1"
STRUCTURED_CONTENT_TYPE = "application/cloudevents"

# The standard attribute "partitionkey" carries the order key.
PARTITION_ATTRIBUTE = "sendoffpartition"
HINTS_ATTRIBUTE = "sendoffhints"
# Brokers and proxies limit the size of headers, so longer hints are compressed.
MAX_PLAIN_HINTS_LENGTH = 4096
MAX_COMPRESSED_HINTS_LENGTH = 32 * 1024
MAX_HINTS_BYTES = 1024 * 1024
# The content type of a text body that `convert_to_utf8_text` has converted.
ORIGINAL_TYPE_ATTRIBUTE = "sendofftype"
# With the prefix "ce-", the name must fit an AMQP header.
MAX_ATTRIBUTE_NAME_LENGTH = 125
ATTRIBUTE_NAME = re.compile(r"[a-z0-9]+")

# Each of these is a field of Message, or only describes how an event is transported.
_MAPPED_ATTRIBUTES = frozenset(
    {
        *("specversion", "id", "source", "time", "sendoff", "partitionkey", "priority"),
        *("expirytime", "attachments", "traceparent", "tracestate", HINTS_ATTRIBUTE),
        *("data", "datacontenttype", "type", "exchange", "routingkey", "headers"),
        ORIGINAL_TYPE_ATTRIBUTE,
        PARTITION_ATTRIBUTE,
    }
)
_TRACE_VALUE = re.compile(r"[ -~]{1,512}")


class InvalidEvent(ValueError):
    """Raised when an event cannot be decoded. The error's text gives the reason."""


def build_attributes(message: Message) -> dict[str, Header]:
    """Return the attributes of `message`, except for its content type and its headers."""
    attributes: dict[str, Header] = {
        "specversion": "1.0",
        "id": message.id,
        "source": message.source,
        "type": message.key or message.exchange,
        "time": _format_timestamp(message.time),
        "sendoff": WIRE_VERSION,
        "partitionkey": message.order_key,
        PARTITION_ATTRIBUTE: message.partition_key,
        "priority": None if message.priority is None else str(message.priority),
        "expirytime": _format_timestamp(message.expires_at),
        "attachments": json.encode(message.attachments).decode() if message.attachments else None,
        HINTS_ATTRIBUTE: _encode_hints(message.hints) if message.hints else None,
        **message.trace,
        **message.attributes,
    }
    return {name: value for name, value in attributes.items() if value is not None}


def check_hints_size(hints: str) -> None:
    """Raise ValueError if `hints` do not fit in the attribute that carries them on a bus."""
    size = len(hints.encode())
    if size > MAX_HINTS_BYTES or len(_encode_hints(hints)) > MAX_COMPRESSED_HINTS_LENGTH:
        raise ValueError(
            f"needs {size:,} bytes of type hints, and a bus carries {MAX_HINTS_BYTES:,} at most, "
            f"if they compress to {MAX_COMPRESSED_HINTS_LENGTH:,}: split it into several messages, "
            "or publish plain JSON values"
        )


def convert_to_utf8_text(message: Message) -> Message:
    """Return `message` with a text body as UTF-8 text/*, the only text that release 0.1 decodes.

    `decode_binary_event` restores the original content type and encoding.
    """
    content = message.content
    if not content or content.form != "text" or not content.type:
        return message
    media_type = content.type.partition(";")[0].strip().lower()
    if not media_type.startswith("text/"):
        media_type = "text/xml" if media_type.endswith(("/xml", "+xml")) else "text/plain"
    elif restore_data(message.body, content) == json.decode(message.body).encode():
        return message
    return replace(
        message,
        content=Content(f"{media_type}; charset=utf-8", "text"),
        attributes=message.attributes | {ORIGINAL_TYPE_ATTRIBUTE: content.type},
    )


def get_content_type(message: Message) -> str:
    """Return the media type of the body of `message`."""
    return (message.content and message.content.type) or JSON


def build_data_member(message: Message) -> dict[str, Raw | bytes]:
    """Return the `data` or `data_base64` member of the structured JSON format."""
    content = message.content
    if content is None or content.form == "json":
        return {"data": message.body}
    # Clients of release 0.1 expect a string only for text/*, and base64 for other text types.
    is_string = content.form == "text" and (content.type or "").lower().startswith("text/")
    if is_string and content.original is None:
        return {"data": message.body}
    return {"data_base64": restore_data(message.body, content)}


def decode_binary_event(
    attributes: Mapping[str, Any],
    content_type: str | None,
    data: bytes,
    exchange: str,
    key: str,
    headers: dict[str, Header],
) -> Message:
    """Return the message of an event. Raises InvalidEvent if the event is invalid."""
    if str(attributes.get("sendoff", WIRE_VERSION)) != WIRE_VERSION:
        raise InvalidEvent("it is in a newer wire format: upgrade the sendoff package")
    for required in ("id", "source"):
        if attributes.get(required) in (None, ""):
            raise InvalidEvent(f"it has no {required}, which deduplication requires")
    try:
        body, content = _store_body(content_type, data)
        content = _restore_content_type(body, content, attributes.get(ORIGINAL_TYPE_ATTRIBUTE))
        return Message(
            exchange,
            key,
            body,
            _read_key(attributes, "partitionkey"),
            _read_priority(attributes.get("priority")),
            headers,
            _read_attachments(attributes.get("attachments")),
            trace=_read_trace_context(attributes),
            content=content,
            hints=_read_hints(attributes.get(HINTS_ATTRIBUTE)),
            attributes=_collect_other_attributes(attributes, key or exchange),
            source=validation.validate_key("source", attributes["source"]),
            id=validation.validate_key("id", attributes["id"]),
            time=_read_timestamp(attributes, "time"),
            expires_at=_read_timestamp(attributes, "expirytime"),
            partition_key=_read_key(attributes, PARTITION_ATTRIBUTE),
        )
    except RecursionError:
        raise InvalidEvent(f"its data is nested over {NESTING_LIMIT} levels deep") from None
    except (ValueError, TypeError) as error:
        raise InvalidEvent(get_first_line(str(error))) from None


def unwrap_structured_event(event: bytes) -> tuple[dict[str, Any], str | None, bytes]:
    """Return the members except `data`, the content type and the data of a structured event."""
    try:
        members = json.decode(event, type=dict[str, Raw])
        data = bytes(members.pop("data", b""))
        attributes = {name: json.decode(value) for name, value in members.items()}
        content_type = convert(attributes.get("datacontenttype"), str | None)
        if (encoded := attributes.get("data_base64")) is not None:
            return attributes, content_type or BINARY, b64decode(encoded, validate=True)
    except (ValueError, TypeError, RecursionError) as error:
        raise InvalidEvent(
            f"it is not a CloudEvent in JSON ({get_first_line(str(error))})"
        ) from None
    if get_form(content_type) == "text" and data.startswith(b'"'):
        with suppress(ValueError):  # The charset cannot represent the text, so it stays JSON.
            return attributes, content_type, encode_text(json.decode(data), content_type)
    # The event is UTF-8, whatever charset the content type names.
    is_utf8 = (get_charset(content_type) or "utf-8").lower() == "utf-8"
    is_json = content_type and is_utf8 and get_form(content_type) == "json"
    return attributes, content_type if is_json else JSON, data


def build_undecodable_message(
    error: InvalidEvent, data: bytes, exchange: str, key: str, headers: dict[str, Header]
) -> Message:
    """Return the message to dead-letter for an invalid event. Its body is `data` as base64."""
    decode_error = f"Undecodable: {escape_control_characters(truncate_text(str(error), 500))}"
    return Message(exchange, key, _encode_base64(data), headers=headers, decode_error=decode_error)


def _store_body(content_type: str | None, data: bytes) -> tuple[Raw, Content | None]:
    try:
        return store_data(data, content_type)
    except ValueError as error:
        raise InvalidEvent(f"its data is not valid JSON ({error})") from None


def _restore_content_type(
    body: Raw, content: Content | None, original_type: object
) -> Content | None:
    """Reverse `convert_to_utf8_text`. An `original_type` that cannot encode `body` is ignored."""
    is_text = content and content.form == "text"
    if is_text and isinstance(original_type, str) and get_form(original_type) == "text":
        with suppress(ValueError):
            encode_text(json.decode(body), original_type)
            return Content(original_type, "text")
    return content


def _encode_hints(hints: str) -> str:
    if len(hints) <= MAX_PLAIN_HINTS_LENGTH:
        return hints
    return b64encode(zlib.compress(hints.encode())).decode()


def _read_hints(text: object) -> str | None:
    # Sendoff sends only valid hints, and another program's body is usable without them.
    if isinstance(text, str):
        with suppress(ValueError, RecursionError, zlib.error):
            # No base64 starts with a brace. Truncated output fails as JSON.
            is_plain = text.startswith("{")
            hints = (
                text
                if is_plain
                else zlib.decompressobj().decompress(b64decode(text), MAX_HINTS_BYTES).decode()
            )
            return hints if json.decode(hints, type=dict) else None
    return None


def _collect_other_attributes(
    attributes: Mapping[str, Any], default_type: str
) -> dict[str, Header]:
    others = {
        name: value
        for name in attributes.keys() - _MAPPED_ATTRIBUTES
        if len(name) <= MAX_ATTRIBUTE_NAME_LENGTH
        and ATTRIBUTE_NAME.fullmatch(name)
        and isinstance(value := attributes[name], str | int | float)
    }
    if (event_type := attributes.get("type", default_type)) != default_type:
        with suppress(ValueError):
            others["type"] = validation.validate_key("type", event_type, validation.MAX_NAME_BYTES)
    return dict(sorted(others.items()))


def _encode_base64(data: bytes) -> Raw:
    return Raw(b'"%s"' % b64encode(data))


def _read_key(attributes: Mapping[str, Any], name: str) -> str | None:
    return validation.validate_key(name, key) if (key := attributes.get(name)) else None


def _read_priority(value: object) -> int | None:
    with suppress(ValidationError):  # `validate_priority` raises a clearer error.
        value = convert(value, int, strict=False)
    return None if value is None else validation.validate_priority(value)


def _read_trace_context(attributes: Mapping[str, Any]) -> dict[str, str]:
    # An invalid trace context is ignored, and does not invalidate the message.
    candidates = ((name, attributes.get(name)) for name in ("traceparent", "tracestate"))
    return {
        name: value
        for name, value in candidates
        if isinstance(value, str) and _TRACE_VALUE.fullmatch(value)
    }


def _read_attachments(text: str | None) -> AttachmentReferences:
    try:
        references: AttachmentReferences = (
            json.decode(text, type=AttachmentReferences) if text else {}
        )
    except (ValueError, TypeError) as error:
        raise InvalidEvent(f"its attachments cannot be read ({error})") from None
    if len(references) > MAX_ATTACHMENT_COUNT:
        raise InvalidEvent(f"it has over {MAX_ATTACHMENT_COUNT} attachments")
    # Otherwise a sender could have a handler read the files of this system's own jobs.
    if any(not reference.path.startswith(f"{BUS_PREFIX}/") for reference in references.values()):
        raise InvalidEvent(f"an attachment's path must begin with {BUS_PREFIX}/")
    return references


def _format_timestamp(timestamp: float | None) -> str | None:
    return None if timestamp is None else datetime.fromtimestamp(timestamp, UTC).isoformat()


def _read_timestamp(attributes: Mapping[str, Any], name: str) -> float | None:
    if (value := attributes.get(name)) is None:
        return None
    try:
        return validation.validate_datetime(name, datetime.fromisoformat(str(value).upper()))
    except ValueError:
        raise InvalidEvent(
            f"its {name} must be like 2030-01-31T12:00:00Z, with a time zone"
        ) from None
