"""Reads request bodies, with limits on their size and on the time between their chunks."""

import asyncio
from collections.abc import AsyncIterator
from time import monotonic
from typing import Any

from litestar import Request
from msgspec import json

from sendoff.bus.transports.http.contract import MAX_REQUEST_BYTES
from sendoff.core.hub_registry import HubSystem
from sendoff.hub.errors import HttpError
from sendoff.hub.service import Hub

# `user` is the calling system, and `auth` is its token.
HubRequest = Request[HubSystem, str, Any]

READ_TIMEOUT = 60.0
# After a body that took longer to read, the token is checked again in case it has been revoked.
REAUTHENTICATION_THRESHOLD = 0.1
# A client may send a whole received batch as its acknowledgement.
MAX_RECEIPT_BODY_BYTES = 2 * MAX_REQUEST_BYTES


def get_hub(request: HubRequest) -> Hub:
    """Return the hub that serves `request`."""
    hub: Hub = request.app.state.hub
    return hub


def get_content_length(request: HubRequest) -> int:
    """Return the declared size of the body, or 0 if it is chunked."""
    return int(request.headers.get("content-length", 0))


async def stream_body(request: HubRequest, max_bytes: int, remedy: str) -> AsyncIterator[bytes]:
    """Yield the chunks of the body. Past `max_bytes`, raise a 413 error that ends in `remedy`."""
    size_error = HttpError(413, f"the body exceeds the limit of {max_bytes:,} bytes: {remedy}")
    if get_content_length(request) > max_bytes:
        raise size_error
    if (encoding := request.headers.get("content-encoding", "identity")) != "identity":
        raise HttpError(415, f"the body has Content-Encoding {encoding!r}: send it uncompressed")
    size, has_more, started_at = 0, True, monotonic()
    while has_more:
        try:
            message = await asyncio.wait_for(request.receive(), READ_TIMEOUT)
        except TimeoutError:
            raise HttpError(408, f"the body stalled for {READ_TIMEOUT:g} s: resend it") from None
        if message["type"] != "http.request":
            raise HttpError(400, "the connection closed before the end of the body")
        if (size := size + len(message["body"])) > max_bytes:
            raise size_error
        has_more = message.get("more_body", False)
        yield message["body"]
    if monotonic() > started_at + REAUTHENTICATION_THRESHOLD:
        await get_hub(request).database.authenticate_token(request.auth)


async def read_body(request: HubRequest, max_bytes: int, remedy: str) -> bytes:
    """Return the whole body, under the limits of `stream_body`."""
    return b"".join([chunk async for chunk in stream_body(request, max_bytes, remedy)])


async def read_receipt_body[T](request: HubRequest, body_type: type[T]) -> T:
    """Decode the JSON body as `body_type`, a struct with a `receipt` field."""
    body = await read_body(request, MAX_RECEIPT_BODY_BYTES, "send only the receipt")
    try:
        return json.decode(body, type=body_type)
    except (ValueError, RecursionError) as error:
        raise HttpError(400, f'the body must be like {{"receipt": "..."}}: {error}') from None


async def wait_for_disconnect(request: HubRequest) -> None:
    """Discard the body, and return when the client has disconnected."""
    while (await request.receive())["type"] == "http.request":
        pass
