"""Converts between messages and JSON CloudEvents, with AMQP's routing fields as extensions."""

from collections.abc import Mapping
from typing import Any

from msgspec import DecodeError, json

from sendoff.core import cloudevents, validation
from sendoff.core.cloudevents import InvalidEvent
from sendoff.core.headers import decode_headers, validate_message_headers
from sendoff.core.message import Message
from sendoff.core.routing import Header
from sendoff.errors import ConfigurationError

MAX_EXCHANGE_LENGTH = 127


def build_event_members(message: Message) -> dict[str, Any]:
    """Return the members of the JSON object that represents `message` in structured mode."""
    members: dict[str, Any] = cloudevents.build_attributes(message)
    members["exchange"] = message.exchange
    if message.key != members["type"]:
        members["routingkey"] = message.key
    if message.headers:
        members["headers"] = json.encode(message.headers).decode()
    if message.content and message.content.type:
        members["datacontenttype"] = message.content.type
    return members | cloudevents.build_data_member(message)


def decode_event(attributes: Mapping[str, Any], content_type: str | None, data: bytes) -> Message:
    """Return the message for an event's attributes and data, or raise `InvalidEvent`."""
    if attributes.get("exchange") is None:
        raise InvalidEvent('it has no exchange: set the attribute "exchange"')
    if attributes.get("type") is None:
        raise InvalidEvent('it has no type: set one like "order.created"')
    try:
        exchange = validation.validate_identifier(
            "exchange", attributes["exchange"], MAX_EXCHANGE_LENGTH
        )
        key = validation.validate_key("type", attributes["type"], validation.MAX_NAME_BYTES)
        if "routingkey" in attributes:
            key = validation.validate_routing_key("routingkey", attributes["routingkey"])
        headers = _parse_headers(attributes["headers"]) if "headers" in attributes else {}
    except ConfigurationError as error:
        raise InvalidEvent(str(error)) from None
    return cloudevents.decode_binary_event(attributes, content_type, data, exchange, key, headers)


def _parse_headers(text: str) -> dict[str, Header]:
    try:
        return validate_message_headers(decode_headers(text))
    except DecodeError, TypeError:
        raise InvalidEvent(
            'its headers must be a flat JSON object, like {"region": "eu"}'
        ) from None
