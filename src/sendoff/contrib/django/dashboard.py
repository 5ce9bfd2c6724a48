"""Answers a Django request with the ASGI dashboard, under WSGI as well as ASGI."""

from collections.abc import Callable
from functools import cache
from http import HTTPStatus
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from asgiref.sync import async_to_sync, sync_to_async
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect

from sendoff.contrib.django.project import app
from sendoff.errors import ConfigurationError
from sendoff.web.security import ANY_HOST

if TYPE_CHECKING:
    from sendoff.dashboard import Dashboard

_FORWARDED_HEADERS = ("content-type", "origin", "sec-fetch-site")


def serve_dashboard(request: HttpRequest, page: str, *, read_only: bool) -> HttpResponse:
    """Return the dashboard's response for the relative path `page`. The caller checks the user."""
    try:
        dashboard = _create_dashboard(read_only=read_only)
    except ConfigurationError as error:  # The extra is not installed.
        return HttpResponse(str(error), "text/plain", HTTPStatus.NOT_IMPLEMENTED)
    scope, body = _build_scope(request, page), request.body
    messages: list[dict[str, Any]] = []

    async def receive() -> dict[str, Any]:
        return {"type": "http.request", "body": body}

    async def send(message: dict[str, Any]) -> None:
        messages.append(message)

    async_to_sync(dashboard.__call__)(scope, receive, send)
    start, *chunks = messages
    headers = {name.decode(): value.decode("latin-1") for name, value in start["headers"]}
    if location := headers.pop("location", None):
        return HttpResponseRedirect(location, status=start["status"], headers=headers)
    content = b"".join(chunk.get("body", b"") for chunk in chunks)
    return HttpResponse(content, status=start["status"], headers=headers)


@cache
def _create_dashboard(*, read_only: bool) -> Dashboard:
    from sendoff.dashboard import Dashboard  # It is optional, and slow to import.

    # HttpRequest.get_host applies ALLOWED_HOSTS.
    return Dashboard(app, auth="external", read_only=read_only, hosts=[ANY_HOST])


def _build_scope(request: HttpRequest, page: str) -> dict[str, Any]:
    from sendoff.dashboard.application import THREAD_RUNNER_KEY

    headers = {
        name: request.headers[name] for name in _FORWARDED_HEADERS if name in request.headers
    }
    headers["host"] = request.get_host()
    return {
        "type": "http",
        "asgi": {"version": "3.0"},
        "http_version": "1.1",
        "method": request.method,
        "scheme": request.scheme,
        "path": f"/{page}",
        "raw_path": quote(f"/{page}").encode(),
        "query_string": request.GET.urlencode().encode(),
        "headers": [(name.encode(), value.encode("latin-1")) for name, value in headers.items()],
        THREAD_RUNNER_KEY: _run_in_request_thread,
    }


async def _run_in_request_thread[T](function: Callable[[Any], T], argument: object) -> T:
    """Use the request's database connection, which Django closes when the request ends."""
    return await sync_to_async(function)(argument)
