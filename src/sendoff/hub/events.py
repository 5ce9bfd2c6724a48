"""Parses and validates a request's CloudEvents, in binary, structured or batched content mode."""

import re
from collections.abc import Mapping
from datetime import datetime
from reprlib import repr as short_repr
from typing import Any
from urllib.parse import unquote_to_bytes

from msgspec import Raw, Struct, json

from sendoff.bus.transports.http.contract import (
    MAX_ATTRIBUTES_BYTES,
    MAX_BATCH_EVENTS,
    MAX_DATA_BYTES,
)
from sendoff.bus.transports.http.wire import decode_event
from sendoff.core import cloudevents
from sendoff.core.cloudevents import InvalidEvent
from sendoff.core.hub_registry import get_system_name
from sendoff.core.message import Message
from sendoff.hub.errors import HttpError

# The default of curl, so it is treated like a missing Content-Type.
UNSPECIFIED_CONTENT_TYPE = "application/x-www-form-urlencoded"

_QUOTED_STRING = re.compile(r'"((?:[^"\\]|\\.)*)"')
_QUOTED_PAIR = re.compile(r"\\(.)")
_RFC_3339 = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)")
_CORE_ATTRIBUTES = frozenset({"specversion", "id", "source", "type", "time", "exchange", "sendoff"})

# An event's attributes, content type and data.
type _EventParts = tuple[dict[str, Any], str | None, bytes]


class HubEvent(Struct, gc=False):
    """An event as a `message` for routing, and as the JSON `members` that receivers get."""

    message: Message
    members: dict[str, Any]
    # Whether the sender used the `data` member of the structured mode.
    has_data_member: bool = False


class _EventTooLarge(InvalidEvent):
    """The event's data or attributes exceed their size limit."""


class _SourceMismatch(InvalidEvent):
    """The event's source is not the authenticated system."""


_STATUS_BY_ERROR: dict[type[Exception], int] = {_EventTooLarge: 413, _SourceMismatch: 403}


def parse_events(
    headers: Mapping[str, str], body: bytes, sender: str, default_exchange: str | None
) -> list[HubEvent]:
    """Return the events of a request from the system `sender`, or raise `HttpError`."""
    defaults = {"specversion": "1.0", "source": sender, "exchange": default_exchange}
    request_type = headers.get("content-type", UNSPECIFIED_CONTENT_TYPE)
    event_headers = {name[3:]: value for name, value in headers.items() if name.startswith("ce-")}
    is_binary = bool(event_headers) and not request_type.lower().startswith(
        cloudevents.STRUCTURED_CONTENT_TYPE
    )
    events: list[HubEvent] = []
    encoded_events, is_batch = ([body], False) if is_binary else _split_batch(body)
    try:
        for encoded_event in encoded_events:
            attributes, content_type, data = (
                _parse_binary_event(event_headers, request_type, encoded_event)
                if is_binary
                else _parse_structured_event(encoded_event)
            )
            has_data_member = not is_binary and attributes.pop("data_base64", None) is None
            events.append(
                _build_event(defaults | attributes, content_type, data, sender, has_data_member)
            )
    except (InvalidEvent, RecursionError) as error:
        status = _STATUS_BY_ERROR.get(type(error), 400)
        subject = f"event {len(events) + 1} of the batch" if is_batch else "the event"
        raise HttpError(status, f"{subject} is refused: {error}", position=len(events)) from None
    return events


def _split_batch(body: bytes) -> tuple[list[bytes], bool]:
    """Return the JSON of each event in `body`, and whether `body` is an array."""
    try:
        text = body.decode("utf-8-sig")
        if not text.lstrip().startswith("["):
            return [text.encode()], False
        batch = json.decode(text, type=list[Raw])
    except (ValueError, RecursionError) as error:
        raise HttpError(400, f"the body must be CloudEvents as JSON in UTF-8: {error}") from None
    if len(batch) > MAX_BATCH_EVENTS:
        raise HttpError(
            413, f"the batch has {len(batch):,} events: send up to {MAX_BATCH_EVENTS:,}"
        )
    return list(map(bytes, batch)), True


def _parse_binary_event(headers: dict[str, str], content_type: str, data: bytes) -> _EventParts:
    try:
        attributes = {
            name: unquote_to_bytes(_remove_quotes(value).encode("latin-1")).decode()
            for name, value in headers.items()
        }
    except UnicodeError:
        raise InvalidEvent("its ce- headers must be UTF-8, which may be percent-encoded") from None
    if content_type == UNSPECIFIED_CONTENT_TYPE:
        return attributes, None, data
    return attributes | {"datacontenttype": content_type}, content_type, data


def _remove_quotes(value: str) -> str:
    """Unquote a header value that is an RFC 7230 quoted string."""
    match = _QUOTED_STRING.fullmatch(value)
    return _QUOTED_PAIR.sub(r"\1", match[1]) if match else value


def _parse_structured_event(encoded_event: bytes) -> _EventParts:
    if len(encoded_event) > 2 * MAX_DATA_BYTES:
        raise _build_size_error(len(encoded_event))
    attributes, content_type, data = cloudevents.unwrap_structured_event(encoded_event)
    # CloudEvents requires strings here. Objects are accepted too, to spare clients nested JSON.
    for name in ("headers", "attachments"):
        if isinstance(attributes.get(name), dict):
            attributes[name] = json.encode(attributes[name]).decode()
    attributes = {name: value for name, value in attributes.items() if value is not None}
    return attributes, content_type, data


def _build_event(
    members: dict[str, Any],
    content_type: str | None,
    data: bytes,
    sender: str,
    has_data_member: bool,
) -> HubEvent:
    """Validate an event. If the sender used the `data` member, receivers get that member too."""
    if len(data) > MAX_DATA_BYTES:
        raise _build_size_error(len(data))
    _validate_attributes(members)
    message = decode_event(members, content_type, data)
    if get_system_name(message) != sender:
        raise _SourceMismatch(
            f"its source is {short_repr(message.source)}, but the token belongs to system "
            f'"{sender}": use "{sender}", or "{sender}/" and a path'
        )
    for name in ("time", "expirytime"):
        # The hub accepts more formats than RFC 3339, which a receiver's library may require.
        if name in members and not _RFC_3339.fullmatch(str(members[name])):
            members[name] = datetime.fromisoformat(str(members[name]).upper()).isoformat()
    if data or (message.content and message.content.form != "json"):
        members |= (
            {"data": message.body} if has_data_member else cloudevents.build_data_member(message)
        )
    return HubEvent(message, members, has_data_member)


# A source that moved one of these into its data would lose its effect, such as the key's order.
_ATTRIBUTES_BY_ALIAS = {
    **{name: name for name in (*_CORE_ATTRIBUTES, "subject", "partitionkey", "routingkey")},
    "orderkey": "partitionkey",
}


def _validate_attributes(attributes: dict[str, Any]) -> None:
    for name in attributes.keys() - _CORE_ATTRIBUTES:
        if (
            not cloudevents.ATTRIBUTE_NAME.fullmatch(name)
            or name == "data"
            or isinstance(attributes[name], dict | list)
        ):
            known_name = _ATTRIBUTES_BY_ALIAS.get(name.lower().replace("_", "").replace("-", ""))
            remedy = "put it in data" if known_name in (None, name) else f'name it "{known_name}"'
            raise InvalidEvent(
                f"{short_repr(name)} cannot be an attribute, which has a name of lower-case "
                f"letters and digits, and holds text, a number or a boolean: {remedy}"
            )
    for name in ("subject", "dataschema", "datacontenttype"):
        value = attributes.get(name)
        if value is not None and not (value and isinstance(value, str)):
            raise InvalidEvent(
                f"its {name} is {short_repr(value)}: send a non-empty string, or omit it"
            )
    if len(json.encode(attributes)) > MAX_ATTRIBUTES_BYTES:
        raise _EventTooLarge(
            f"its attributes exceed {MAX_ATTRIBUTES_BYTES:,} bytes: move large values to data"
        )
    if (version := attributes["specversion"]) != "1.0":
        raise InvalidEvent(f'its specversion is {short_repr(version)}: send "1.0"')


def _build_size_error(size: int) -> InvalidEvent:
    return _EventTooLarge(
        f"it is {size:,} bytes, and the limit for data is {MAX_DATA_BYTES:,}: "
        "send it as an attachment"
    )
