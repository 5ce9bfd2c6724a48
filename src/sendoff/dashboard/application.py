"""The ASGI app. All pages are at one path depth and use relative links, so any prefix works."""

import logging
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from http import HTTPStatus
from pathlib import PurePath
from typing import Any
from urllib.parse import parse_qsl, quote

from litestar import Litestar, Request, Response, get, post, route
from litestar.concurrency import sync_to_thread
from litestar.exceptions import HTTPException, NotFoundException, PermissionDeniedException

from sendoff.app.client import Client, get_state
from sendoff.dashboard import actions
from sendoff.dashboard.access import AccessControl, Auth, DashboardRequest, Token
from sendoff.dashboard.job_pages import parse_job_reference
from sendoff.dashboard.notices import pop_notice
from sendoff.dashboard.pages import PAGES
from sendoff.dashboard.rendering import ASSETS, build_link, render_template
from sendoff.dashboard.totals import JobTotals
from sendoff.errors import (
    ConfigurationError,
    Error,
    InvalidJob,
    QueueFull,
    RetryRefused,
    WorkflowNotFound,
)
from sendoff.monitoring.snapshot import StoreSnapshot

log = logging.getLogger("sendoff")

SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}
# A framework whose connections belong to one thread sets this scope key to an async function like
# `sync_to_thread`, which runs the handlers in that thread.
THREAD_RUNNER_KEY = "sendoff.run_in_thread"
# Any other `Error` means that the store is unavailable.
_ERROR_STATUSES = (
    ((ConfigurationError, InvalidJob), HTTPStatus.BAD_REQUEST),
    ((QueueFull, RetryRefused, WorkflowNotFound), HTTPStatus.CONFLICT),
)
# Other scope keys belong to the enclosing framework, and could conflict with Litestar's.
_STANDARD_SCOPE_KEYS = (
    "type",
    "asgi",
    "http_version",
    "method",
    "scheme",
    "query_string",
    "headers",
)


class Dashboard:
    """An ASGI app that displays the store of `app`. It serves loopback names and `hosts`."""

    def __init__(
        self,
        app: Client,
        *,
        auth: Auth | None = None,
        read_only: bool = False,
        hosts: Iterable[str] = (),
    ) -> None:
        if not isinstance(app, Client):
            raise ConfigurationError(f"Dashboard takes a sendoff.App, not a {type(app).__name__}")
        self._app, self._access, self._read_only = app, AccessControl(auth, hosts), read_only
        page_route = partial(route, http_method=["GET", "HEAD"])
        self._litestar = Litestar(
            [
                *(page_route(f"/{name}")(_run_in_thread(self._render_page)) for name in PAGES),
                *(
                    post(f"/{name}")(_run_in_thread(self._handle_action))
                    for name in actions.ACTIONS
                ),
                *(get(f"/{name}")(_serve_asset) for name in ASSETS),
            ],
            before_request=self._authorize_request,
            exception_handlers={Exception: _render_error},
            logging_config=None,
            openapi_config=None,
        )

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "websocket":
            await send({"type": "websocket.close"})
            return
        inner_scope: Any = scope
        if scope["type"] == "http":
            inner_scope = {name: scope[name] for name in _STANDARD_SCOPE_KEYS if name in scope}
            inner_scope |= {"path": _get_relative_path(scope), "state": {"outer": scope}}
        await self._litestar(inner_scope, receive, send)

    async def _authorize_request(self, request: DashboardRequest) -> Response[bytes] | None:
        """Check access, and redirect to the canonical URL that relative links require."""
        self._access.check_host_and_origin(request)
        if (name := _get_route_name(request)) in ASSETS:  # The error page also needs them.
            return None
        outer_scope = request.state["outer"]
        await self._access.authenticate_request(request, outer_scope)
        if name not in PAGES:
            return None
        query, auth = dict(request.query_params.items()), self._access.auth
        raw_path = (outer_scope.get("raw_path") or outer_scope["path"].encode()).partition(b"?")[0]
        if name and raw_path.endswith(b"/"):
            return _build_redirect(build_link(f"../{name}", **query))
        if not name and not raw_path.endswith(b"/"):
            return _build_redirect(
                build_link(f"./{quote(raw_path.rpartition(b'/')[2], '%')}/", **query)
            )
        if isinstance(auth, Token) and query.pop("token", None):
            return _build_redirect(
                build_link(name, **query), {"Set-Cookie": auth._build_session_cookie(request)}
            )
        return None

    def _render_page(self, request: Request[Any, Any, Any]) -> Response[bytes]:
        name, query = _get_route_name(request), dict(request.query_params.items())
        if name == "jobs" and (job_id := parse_job_reference(query)):
            return _build_redirect(build_link("job", id=job_id))
        state = get_state(self._app)
        snapshot = StoreSnapshot(state.get_checked_store())
        notice = pop_notice(snapshot.store, query)
        totals, display_name = JobTotals(snapshot), snapshot.store.display_name
        page = render_template(
            name or "overview",
            **PAGES[name](totals, query),
            snapshot=snapshot,
            totals=totals,
            query=query,
            current_url=build_link(name, **query),
            notice=notice,
            read_only=self._read_only,
            store=PurePath(display_name).name
            if state.store_url.backend == "sqlite"
            else display_name,
        )
        return _build_html_response(page if request.method == "GET" else "")

    def _handle_action(self, request: Request[Any, Any, Any]) -> Response[bytes]:
        if self._read_only:
            raise PermissionDeniedException("This dashboard is read-only: nothing was changed.")
        # The query is logged, so the token is removed.
        query = {name: value for name, value in request.query_params.items() if name != "token"}
        action, form = _get_route_name(request), request.state["form"]
        return _build_redirect(actions.perform_action(self._app, action, query, form))


def _run_in_thread(
    handler: Callable[[DashboardRequest], Response[bytes]],
) -> Callable[[DashboardRequest], Awaitable[Response[bytes]]]:
    async def call_handler(request: Request[Any, Any, Any]) -> Response[bytes]:
        # The handler's thread cannot await the body.
        body = await request.body() if request.method == "POST" else b""
        request.state["form"] = dict(parse_qsl(body.decode(errors="replace")))
        run_in_thread = request.state["outer"].get(THREAD_RUNNER_KEY, sync_to_thread)
        response: Response[bytes] = await run_in_thread(handler, request)
        return response

    return call_handler


async def _serve_asset(request: Request[Any, Any, Any]) -> Response[bytes]:
    asset = ASSETS[_get_route_name(request)]
    # The URL contains a hash of the assets.
    headers = SECURITY_HEADERS | {"Cache-Control": "max-age=31536000, immutable"}
    return Response(asset.content, media_type=asset.media_type, headers=headers)


def _get_relative_path(scope: Any) -> str:
    # Litestar strips a mount's prefix from the path. Other frameworks keep it, and set root_path.
    path: str = scope["path"]
    return path if "route_handler" in scope else path.removeprefix(scope.get("root_path", ""))


def _get_route_name(request: DashboardRequest) -> str:
    return request.scope["path"].strip("/")


def _build_html_response(
    page: str, status: int = 200, headers: dict[str, str] | None = None
) -> Response[bytes]:
    headers = SECURITY_HEADERS | (headers or {})
    return Response(page.encode(), status_code=status, media_type="text/html", headers=headers)


def _build_redirect(location: str, headers: dict[str, str] | None = None) -> Response[bytes]:
    return _build_html_response("", HTTPStatus.SEE_OTHER, {"Location": location} | (headers or {}))


def _render_error(request: DashboardRequest, error: Exception) -> Response[bytes]:
    headers = None
    if isinstance(error, HTTPException):
        status, text, headers = HTTPStatus(error.status_code), error.detail, error.headers
        if text == status.phrase:
            is_not_found = isinstance(error, NotFoundException)
            text = (
                "There is no such page."
                if is_not_found
                else "Use GET for pages and POST for actions."
            )
    elif isinstance(error, Error):
        statuses = (status for types, status in _ERROR_STATUSES if isinstance(error, types))
        status = next(statuses, HTTPStatus.SERVICE_UNAVAILABLE)
        text = f"{str(error)[:1].upper()}{str(error)[1:]}."
    else:
        log.error("The dashboard failed on a request", exc_info=error)
        status, text = HTTPStatus.INTERNAL_SERVER_ERROR, "The server's log has the traceback."
    root = "../" * _get_relative_path(request.state["outer"]).strip("/").count("/")
    return _build_html_response(
        render_template("error", status=status, text=text, root=root), status, headers
    )
