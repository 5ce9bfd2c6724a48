"""Keeps the client library from failing on fields that a publisher controls.

The client rejects a message whose properties it cannot decode, which discards it, and drops the
connection on a routing key that is not UTF-8. So it reads frames in which the properties are one
opaque header and the routing key is valid, and `decode_properties` decodes them leniently.
"""

import asyncio
from io import BytesIO
from struct import Struct
from typing import Any, cast

from pamqp import constants, decode, encode
from pamqp.commands import Basic

# Replaces a table that cannot be decoded. No real header has a name this long.
DECODE_ERROR_HEADER = "?" * 256

_FRAME_HEADER = Struct(">BHI")
# The class, the weight and the body size precede the properties.
_PROPERTIES_OFFSET = 12
_RAW_HEADER = "raw"
_HEADERS_FLAG = Basic.Properties.flags["headers"].to_bytes(2)
_DELIVER = Basic.Deliver.index.to_bytes(4)
# The delivery tag and the redelivered flag.
_DELIVER_FIXED_BYTES = 9
_MAX_SHORT_STRING_BYTES = 255


class FrameReader:
    """Wraps an asyncio.StreamReader, and rewrites the frames that the client reads from it."""

    def __init__(self, stream: asyncio.StreamReader) -> None:
        self._stream = stream
        self._frame = BytesIO()

    def at_eof(self) -> bool:
        """Return whether the stream has ended."""
        return self._stream.at_eof()

    async def readexactly(self, size: int) -> bytes:
        """Return the next `size` bytes. The client never reads across the end of a frame."""
        if data := self._frame.read(size):
            return data
        header = await self._stream.readexactly(_FRAME_HEADER.size)
        frame_type, channel, payload_size = _FRAME_HEADER.unpack(header)
        if frame_type not in (constants.FRAME_METHOD, constants.FRAME_HEADER):
            self._frame = BytesIO(header + await self._stream.readexactly(payload_size + 1))
        else:
            # The payload is followed by the frame end byte.
            data = await self._stream.readexactly(payload_size + 1)
            if frame_type == constants.FRAME_HEADER:
                data = _wrap_properties(data[:-1]) + data[-1:]
            elif data.startswith(_DELIVER):
                data = _escape_route(data[:-1]) + data[-1:]
            self._frame = BytesIO(_FRAME_HEADER.pack(frame_type, channel, len(data) - 1) + data)
        return self._frame.read(size)


def decode_properties(wrapped: Basic.Properties) -> Basic.Properties:
    """Return the properties that FrameReader wrapped in `wrapped`."""
    data = bytes(cast(dict[str, bytearray], wrapped.headers)[_RAW_HEADER])
    flags, data = int.from_bytes(data[:2]), data[2:]
    properties = Basic.Properties()
    for name, flag in Basic.Properties.flags.items():
        if flags & flag:
            size, value = _decode_field(data, Basic.Properties.amqp_type(name))
            setattr(properties, name, value)
            data = data[size:]
    return properties


def _decode_field(data: bytes, field_type: str) -> tuple[int, Any]:
    match field_type:
        case "shortstr":
            return _decode_short_string(data)
        case "timestamp":  # It is unused, and can be out of range.
            return 8, None
        case "table":
            try:
                return decode.field_table(data)
            except (ValueError, OverflowError, OSError) as error:
                return 4 + int.from_bytes(data[:4]), {DECODE_ERROR_HEADER: str(error)}
        case _:
            return decode.octet(data)


def _decode_short_string(data: bytes) -> tuple[int, str]:
    size = 1 + data[0]
    return size, data[1:size].decode(errors="backslashreplace")


def _wrap_properties(payload: bytes) -> bytes:
    table = encode.field_table({_RAW_HEADER: bytearray(payload[_PROPERTIES_OFFSET:])})
    return payload[:_PROPERTIES_OFFSET] + _HEADERS_FLAG + table


def _escape_route(payload: bytes) -> bytes:
    """Escape invalid UTF-8 in the exchange and the routing key, which end a Basic.Deliver."""
    consumer_tag_size = 1 + payload[len(_DELIVER)]
    offset = len(_DELIVER) + consumer_tag_size + _DELIVER_FIXED_BYTES
    if payload[offset:].isascii():
        return payload
    escaped = payload[:offset]
    while offset < len(payload):
        size, text = _decode_short_string(payload[offset:])
        escaped += encode.short_string(
            text.encode()[:_MAX_SHORT_STRING_BYTES].decode(errors="ignore")
        )
        offset += size
    return escaped
