"""A worker lifespan and a QueueFull exception handler for Litestar."""

from typing import Any

from litestar import Response

from sendoff.contrib.asgi import QUEUE_FULL_BODY, build_retry_after_header, lifespan
from sendoff.errors import QueueFull

__all__ = ["exception_handlers", "lifespan"]


def _handle_queue_full(_: object, error: QueueFull) -> Response[dict[str, str]]:
    return Response(QUEUE_FULL_BODY, status_code=429, headers=build_retry_after_header(error))


exception_handlers: dict[Any, Any] = {QueueFull: _handle_queue_full}
