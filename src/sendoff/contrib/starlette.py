"""A worker lifespan and a QueueFull exception handler for Starlette and FastAPI."""

from typing import Any

from starlette.requests import HTTPConnection
from starlette.responses import JSONResponse

from sendoff.contrib.asgi import QUEUE_FULL_BODY, build_retry_after_header, lifespan
from sendoff.errors import QueueFull

__all__ = ["exception_handlers", "lifespan"]


async def _handle_queue_full(_: HTTPConnection, error: QueueFull) -> JSONResponse:
    return JSONResponse(QUEUE_FULL_BODY, 429, build_retry_after_header(error))


exception_handlers: dict[Any, Any] = {QueueFull: _handle_queue_full}
