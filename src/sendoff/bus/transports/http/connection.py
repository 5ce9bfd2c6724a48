"""Sends requests to a hub, the HTTP broker. A failure raises `BusError`, and the caller retries."""

import logging
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from typing import Any

import httpx
from msgspec import DecodeError, json

from sendoff.bus.transports.http.contract import PROBLEM_MEDIA_TYPE, CallerProfile, Problem
from sendoff.core.text import (
    escape_control_characters,
    format_exception,
    get_first_line,
    truncate_text,
)
from sendoff.errors import BusError

CONNECT_TIMEOUT = 5.0
RESPONSE_TIMEOUT = 30.0
MAX_DETAIL_LENGTH = 500

_hub_urls: set[str] = set()


def _is_for_another_server(record: logging.LogRecord) -> bool:
    return not any(f" {url}/v1/" in record.getMessage() for url in _hub_urls)


# Otherwise httpx logs every request to a hub.
logging.getLogger("httpx").addFilter(_is_for_another_server)


class HubConnection:
    """An authenticated HTTP client for a hub. Paths are relative to its /v1/."""

    def __init__(self, client: httpx.AsyncClient) -> None:
        self._client = client

    async def fetch_profile(self) -> CallerProfile:
        """Return the name and limits of the system that owns the token."""
        return decode_response(await self.send_request("GET", "system"), CallerProfile)

    async def send_request(
        self, method: str, path: str, expected_statuses: Collection[int] = (), **options: Any
    ) -> httpx.Response:
        """Like `stream_request`, but return the response with its body read."""
        async with self.stream_request(method, path, expected_statuses, **options) as response:
            await response.aread()
            return response

    @asynccontextmanager
    async def stream_request(
        self, method: str, path: str, expected_statuses: Collection[int] = (), **options: Any
    ) -> AsyncIterator[httpx.Response]:
        """Yield the response if its status is 2xx or in `expected_statuses`, and else raise."""
        try:
            async with self._client.stream(method, path, **options) as response:
                if not response.is_success and response.status_code not in expected_statuses:
                    await response.aread()
                    raise BusError(decode_problem(response).detail)
                yield response
        except httpx.TimeoutException:
            raise BusError("a request to the hub timed out") from None
        except httpx.HTTPError as error:
            raise BusError(get_first_line(format_exception(error))) from None


@asynccontextmanager
async def connect(url: str, token: str, system: str) -> AsyncIterator[HubConnection]:
    """Connect to the hub at `url`, and verify that `token` belongs to `system`."""
    async with httpx.AsyncClient(
        base_url=f"{url}/v1/",
        headers={"authorization": f"Bearer {token}"},
        timeout=httpx.Timeout(RESPONSE_TIMEOUT, connect=CONNECT_TIMEOUT),
    ) as client:
        _hub_urls.add(str(client.base_url).removesuffix("/v1/"))
        connection = HubConnection(client)
        if (owner := (await connection.fetch_profile()).name) != system:
            raise BusError(
                f'the token belongs to system "{escape_control_characters(owner)}", but this App '
                f'is named "{system}": change the name or the token'
            )
        yield connection


def decode_response[T](response: httpx.Response, body_type: type[T]) -> T:
    """Decode the JSON body of `response` as `body_type`, or raise `BusError`."""
    try:
        return json.decode(response.content, type=body_type)
    except DecodeError:
        raise BusError("the response is not from a Sendoff hub: check the bus URL") from None


def is_hub_error(response: httpx.Response) -> bool:
    """Return whether the error response comes from the hub itself, and not from a proxy."""
    return bool(response.headers.get("content-type", "").startswith(PROBLEM_MEDIA_TYPE))


def decode_problem(response: httpx.Response) -> Problem:
    """Return the error in a response from the hub or a proxy, with a `detail` safe to log."""
    if response.status_code == 413 and not is_hub_error(response):
        size = int(response.request.headers.get("content-length", 0))
        detail = (
            f"a proxy in front of the hub refused a request of {size:,} bytes with 413: raise the "
            "proxy's body size limit (in nginx, client_max_body_size, which is 1 MiB by default)"
        )
        return Problem(413, response.reason_phrase, detail)
    try:
        problem = decode_response(response, Problem)
    except BusError:  # The response may come from a proxy.
        problem = Problem(response.status_code, response.reason_phrase, "no details")
    problem.detail = escape_control_characters(
        truncate_text(f"the hub returned {problem.status}: {problem.detail}", MAX_DETAIL_LENGTH)
    )
    return problem
