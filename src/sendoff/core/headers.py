"""Validates and encodes the headers of jobs and messages."""

from collections.abc import Mapping
from reprlib import repr as short_repr

from sendoff.core.encoding import create_decoder, encode_checked
from sendoff.core.routing import Header
from sendoff.errors import ConfigurationError

MAX_HEADERS_BYTES = 16 * 1024
MAX_HEADER_NAME_BYTES = 128
# CloudEvents' attributes travel as headers under any of these.
ATTRIBUTE_PREFIXES = ("ce-", "ce_", "cloudevents_", "cloudevents:")
# RabbitMQ writes these, or routes by them.
BROKER_HEADERS = ("CC", "BCC", "x-match", "x-delivery-count", "x-acquired-count")

decode_headers = create_decoder(dict[str, Header])


def encode_headers(headers: Mapping[str, Header]) -> str:
    """Return `headers` as JSON. Raises ConfigurationError if they are invalid or too large."""
    try:
        return encode_checked(dict(headers), decode_headers, MAX_HEADERS_BYTES)
    except TypeError, ValueError, RecursionError:
        raise ConfigurationError(
            "headers map strings to strings, finite numbers, booleans or None, "
            f"in up to {MAX_HEADERS_BYTES:,} bytes of JSON: pass anything else as an argument"
        ) from None


def validate_message_headers(headers: Mapping[str, Header]) -> dict[str, Header]:
    """Return a copy of `headers`. Raises ConfigurationError unless every bus can carry them."""
    validated: dict[str, Header] = decode_headers(encode_headers(headers))
    for name, value in validated.items():
        if name in BROKER_HEADERS or name.lower().startswith(ATTRIBUTE_PREFIXES):
            raise ConfigurationError(f"header {name!r} is reserved on the bus: rename it")
        if not 0 < len(name.encode()) <= MAX_HEADER_NAME_BYTES:
            raise ConfigurationError(
                f"header {short_repr(name)} needs a name of 1 to {MAX_HEADER_NAME_BYTES} bytes"
            )
        if isinstance(value, int) and not -(2**63) <= value < 2**63:
            raise ConfigurationError(f"header {name!r} does not fit in 64 bits: pass it as text")
    return validated
