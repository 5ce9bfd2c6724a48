"""Django middleware that converts QueueFull to HTTP 429."""

from django.http import HttpRequest, HttpResponse
from django.utils.deprecation import MiddlewareMixin

from sendoff.contrib.asgi import build_retry_after_header
from sendoff.errors import QueueFull


class QueueFullMiddleware(MiddlewareMixin):
    """Returns 429 with a Retry-After header when a view raises QueueFull."""

    def process_exception(self, request: HttpRequest, error: Exception) -> HttpResponse | None:
        if not isinstance(error, QueueFull):
            return None
        # The error's message is omitted, since it contains the queue's name and size.
        return HttpResponse(
            "Too many requests: try again later.\n",
            content_type="text/plain; charset=utf-8",
            status=429,
            headers=build_retry_after_header(error),
        )
