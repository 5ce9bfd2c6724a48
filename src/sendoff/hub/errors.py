"""The hub's error responses, as RFC 9457 problem details."""

import logging
from http import HTTPStatus
from time import monotonic

from litestar.response.base import ASGIResponse
from msgspec import json

from sendoff.bus.transports.http.contract import PROBLEM_MEDIA_TYPE, EventResult, Problem
from sendoff.core.text import escape_control_characters, truncate_text
from sendoff.errors import Error

log = logging.getLogger("sendoff")

MAX_DETAIL_LENGTH = 1000
OUTAGE_LOG_INTERVAL = 10.0

_outage_logged_at = -OUTAGE_LOG_INTERVAL


class HttpError(Exception):
    """Raised when a request fails. `retry_after` is a header, and the rest fill a `Problem`."""

    def __init__(
        self,
        status: int,
        detail: str,
        *,
        position: int | None = None,
        room: int | None = None,
        results: list[EventResult] | None = None,
        retry_after: int | None = None,
    ) -> None:
        super().__init__(detail)
        self.status = status
        title = HTTPStatus(status).phrase
        detail = escape_control_characters(truncate_text(detail, MAX_DETAIL_LENGTH))
        self.body = json.encode(Problem(status, title, detail, position, room, results))
        self.headers = {} if retry_after is None else {"retry-after": str(retry_after)}
        if status == HTTPStatus.UNAUTHORIZED:
            self.headers["www-authenticate"] = "Bearer"

    def build_response(self) -> ASGIResponse:
        """Return the error as an ASGI application, for use outside a route handler."""
        return ASGIResponse(
            body=self.body,
            status_code=self.status,
            headers=self.headers,
            media_type=PROBLEM_MEDIA_TYPE,
        )


def report_unavailable(error: Error) -> HttpError:
    """Log `error` and return a 503 that omits it, because it names the operator's servers."""
    global _outage_logged_at
    if monotonic() >= _outage_logged_at + OUTAGE_LOG_INTERVAL:
        _outage_logged_at = monotonic()
        log.error("Requests fail with status 503: %s", error)
    return HttpError(503, "the hub's storage is unavailable: retry the request", retry_after=1)
