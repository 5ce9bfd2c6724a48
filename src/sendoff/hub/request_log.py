"""Counts the hub's requests for its metrics, and logs those that it refuses."""

import logging
import re
from collections import Counter
from time import monotonic

from litestar.types import ASGIApp, Message, Receive, Scope, Send
from msgspec import json

from sendoff.bus.transports.http.contract import Problem
from sendoff.core.text import escape_control_characters, truncate_text

log = logging.getLogger("sendoff")

# For each system and status, one refusal is logged in this many seconds, and the rest are counted.
REFUSAL_LOG_INTERVAL = 10.0
MAX_LOGGED_PATH_LENGTH = 200

# A client can put its token anywhere, and an error quotes the value that it refuses.
_TOKEN = re.compile(r"sendoff_[\w.-]+", re.ASCII)


class HubCounters:
    """Counts this process's requests and events by caller, which is "" without a valid token."""

    def __init__(self) -> None:
        # By system, operation id and HTTP status.
        self.requests = Counter[tuple[str, str, int]]()
        # By source and the event's status.
        self.published_events = Counter[tuple[str, str]]()
        # By receiver.
        self.delivered_events = Counter[str]()
        self.acknowledged_events = Counter[str]()


class RequestLogMiddleware:
    """ASGI middleware that counts each response, and logs the 4xx ones without their query."""

    def __init__(self, app: ASGIApp, counters: HubCounters) -> None:
        self._app = app
        self._counters = counters
        # By system and status: when the next refusal may be logged, and the number omitted.
        self._next_log_times: dict[tuple[str, int], float] = {}
        self._omitted_counts = Counter[tuple[str, int]]()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = 0

        async def record_and_send(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status, handler = message["status"], scope.get("route_handler")
                operation = getattr(handler, "operation_id", None) or ""
                self._counters.requests[_get_system_name(scope), operation, status] += 1
            elif message["type"] == "http.response.body" and 400 <= status < 500:
                self._log_refusal(scope, status, message["body"])
            await send(message)

        await self._app(scope, receive, record_and_send)

    def _log_refusal(self, scope: Scope, status: int, body: bytes) -> None:
        key = (system := _get_system_name(scope), status)
        if monotonic() < self._next_log_times.get(key, 0):
            self._omitted_counts[key] += 1
            return
        self._next_log_times[key] = monotonic() + REFUSAL_LOG_INTERVAL
        address = client[0] if (client := scope.get("client")) else "an unknown address"
        omitted_count = self._omitted_counts.pop(key, 0)
        log.warning(
            "Refused %s %s from %s with status %d: %s%s",
            scope.get("method"),
            _sanitize_text(truncate_text(scope["path"], MAX_LOGGED_PATH_LENGTH)),
            f'system "{system}" at {address}' if system else _sanitize_text(address),
            status,
            _sanitize_text(json.decode(body, type=Problem).detail) if body else "no details",
            f" ({omitted_count:,} more since the last such line)" if omitted_count else "",
        )


def _get_system_name(scope: Scope) -> str:
    return system.name if (system := scope.get("user")) else ""


def _sanitize_text(text: str) -> str:
    return escape_control_characters(_TOKEN.sub("sendoff_***", text))
