"""Converts messages and bindings to and from AMQP. A message is a binary-mode CloudEvent."""

from functools import lru_cache
from secrets import token_hex
from typing import Any

from aiormq.abc import DeliveredMessage
from msgspec import json
from pamqp.commands import Basic

from sendoff.bus.transports.rabbitmq.frames import DECODE_ERROR_HEADER
from sendoff.core import cloudevents
from sendoff.core.body import BINARY, JSON
from sendoff.core.cloudevents import InvalidEvent
from sendoff.core.headers import ATTRIBUTE_PREFIXES, BROKER_HEADERS
from sendoff.core.message import Message
from sendoff.core.routing import Binding, Header, split_pattern

PERSISTENT = 2
MAX_PROPERTY_BYTES = 255
MAX_HASH_WILDCARDS = 2


def build_properties(message: Message) -> Basic.Properties:
    """Return the AMQP properties of `message`, with its attributes as `ce-` headers."""
    attributes = {
        f"ce-{name}": value if isinstance(value, str) else json.encode(value).decode()
        for name, value in cloudevents.build_attributes(message).items()
    }
    return Basic.Properties(
        content_type=_get_content_type(message),
        headers=_build_field_table(message.headers) | attributes,
        delivery_mode=PERSISTENT,
        message_id=message.id if len((message.id or "").encode()) <= MAX_PROPERTY_BYTES else None,
    )


def _get_content_type(message: Message) -> str:
    content_type = cloudevents.get_content_type(message)
    # With a CloudEvents media type, receivers would trust the source that the body names.
    is_structured = content_type.lower().startswith(cloudevents.STRUCTURED_CONTENT_TYPE)
    if message.content and (is_structured or len(content_type.encode()) > MAX_PROPERTY_BYTES):
        return JSON if message.content.form == "json" else BINARY
    return content_type


def build_binding_parameters(binding: Binding) -> dict[str, Any]:
    """Return the `routing_key` and `arguments` with which to bind or unbind `binding`."""
    if binding.type == "headers":
        return {
            "routing_key": "",
            "arguments": _build_field_table(binding.headers) | {"x-match": binding.match},
        }
    if binding.type != "topic" or binding.pattern.split(".").count("#") <= MAX_HASH_WILDCARDS:
        return {"routing_key": binding.pattern}
    words = split_pattern(binding.pattern)
    if words.count("#") > MAX_HASH_WILDCARDS:
        # Newer brokers refuse it, so a broader pattern is bound. The inbox applies the original.
        words[words.index("#") : len(words) - words[::-1].index("#")] = ["#"]
    # The argument distinguishes bindings that share a broader pattern, so each can be removed.
    return {"routing_key": ".".join(words), "arguments": {"x-stands-for": binding.pattern}}


def decode_delivery(delivery: DeliveredMessage) -> Message:
    """Return the message in `delivery`. An invalid one has its `decode_error` set."""
    properties = delivery.header.properties
    # Without an id, a duplicate cannot be detected, so each delivery counts as new.
    attributes: dict[str, Any] = {
        "id": properties.message_id or token_hex(16),
        "source": properties.app_id or "amqp",
    }
    headers: dict[str, Header] = {}
    for name, value in (properties.headers or {}).items():
        if attribute := _get_attribute_name(name):
            attributes[attribute] = _convert_header_value(value)
        elif name not in BROKER_HEADERS:
            headers[name] = _convert_header_value(value)
    route = (delivery.exchange or "", delivery.routing_key or "", headers)
    content_type, data = properties.content_type, delivery.body
    try:
        if decode_error := headers.pop(DECODE_ERROR_HEADER, None):
            raise InvalidEvent(f"its headers cannot be read ({decode_error})")
        if (content_type or "").lower().startswith(cloudevents.STRUCTURED_CONTENT_TYPE):
            attributes, content_type, data = cloudevents.unwrap_structured_event(data)
        return cloudevents.decode_binary_event(attributes, content_type, data, *route)
    except InvalidEvent as error:
        return cloudevents.build_undecodable_message(error, delivery.body, *route)


@lru_cache
def _get_attribute_name(header: str) -> str | None:
    name = header.lower()
    prefix = next(filter(name.startswith, ATTRIBUTE_PREFIXES), None)
    return prefix and name.removeprefix(prefix)


def _build_field_table(headers: dict[str, Header]) -> dict[str, Any]:
    # Only some brokers treat 1 and 1.0 as equal, so whole numbers travel as integers.
    return {
        name: int(value)
        if isinstance(value, float) and value % 1 == 0 and abs(value) < 2**63
        else value
        for name, value in headers.items()
    }


def _convert_header_value(value: object) -> Header:
    if value is None or isinstance(value, (str, int, float)):
        return value
    return json.encode(value).decode().strip('"')
