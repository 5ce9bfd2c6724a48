"""The worker lifespan and the 429 response that the web framework integrations share."""

from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from math import ceil

from sendoff.app.app import App
from sendoff.core.validation import Duration
from sendoff.errors import QueueFull
from sendoff.worker.config import DEFAULT_GRACE

# The queue's name and size are internal, so the response omits them.
QUEUE_FULL_BODY = {"detail": "Too many requests are waiting. Try again later."}


def lifespan(
    app: App,
    *,
    queues: Iterable[str] | None = None,
    grace: Duration = DEFAULT_GRACE,
    max_concurrency: int | None = None,
) -> Callable[[object], AbstractAsyncContextManager[None]]:
    """Return an ASGI lifespan that runs a worker, with async handlers on the server's loop."""

    @asynccontextmanager
    async def run_worker(_: object) -> AsyncIterator[None]:
        async with app.worker(queues=queues, grace=grace, max_concurrency=max_concurrency):
            yield

    return run_worker


def build_retry_after_header(error: QueueFull) -> dict[str, str]:
    """Return the Retry-After header for `error`, in whole seconds."""
    return {"Retry-After": str(max(1, ceil(error.retry_after)))}
