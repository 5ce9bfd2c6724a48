"""Checks the Host, Origin and Authorization headers of every request before it is routed."""

import socket
from collections.abc import Collection

from litestar.datastructures import Headers
from litestar.types import ASGIApp, Receive, Scope, Send

from sendoff.errors import ConfigurationError, StoreError
from sendoff.hub.database import AsyncStore
from sendoff.hub.errors import HttpError, report_unavailable
from sendoff.hub.proxy import parse_path_prefix
from sendoff.web.security import HostAllowlist, is_foreign_origin, parse_bearer_token

# These need no token.
PUBLIC_PATHS = ("/openapi.json", "/health", "/health/live", "/health/ready")
API_PATH_PREFIXES = ("/v1/events", "/v1/queue", "/v1/attachments", "/v1/system", "/v1/trace")


class AuthMiddleware:
    """ASGI middleware that stores the calling system in `scope["user"]` and its token in "auth"."""

    def __init__(
        self, app: ASGIApp, database: AsyncStore, hosts: Collection[str], path_prefix: str
    ) -> None:
        self._app = app
        self._path_prefix = path_prefix
        self._database = database
        self._allowlist = HostAllowlist(
            filter(None, (socket.gethostname(), *hosts)), allows_ip_addresses=True
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._authenticate_request(scope)
        except HttpError as error:
            await error.build_response()(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    async def _authenticate_request(self, scope: Scope) -> None:
        headers = Headers.from_scope(scope)
        self._apply_path_prefix(scope, headers)
        host = headers.get("host", "")
        if not self._allowlist.allows_host(host):
            raise HttpError(
                421, f"Host {host!r} is not allowed: start the hub with --allow-host and that name"
            )
        if is_foreign_origin(headers.get("origin", ""), host):
            raise HttpError(403, "cross-origin requests are not allowed: send no Origin header")
        if scope["path"] in PUBLIC_PATHS:
            return
        if not (token := parse_bearer_token(headers.get("authorization", "")).strip()):
            raise HttpError(401, 'send your system\'s token, as "Authorization: Bearer TOKEN"')
        try:
            scope["user"], scope["auth"] = await self._database.authenticate_token(token), token
        except StoreError as error:
            raise report_unavailable(error) from None

    def _apply_path_prefix(self, scope: Scope, headers: Headers) -> None:
        """Store the prefix in the scope, and remove it from the path if the proxy has not."""
        prefix = self._path_prefix
        if not prefix and (header := headers.get("x-forwarded-prefix")):
            try:
                prefix = parse_path_prefix("X-Forwarded-Prefix", header)
            except ConfigurationError as error:
                raise HttpError(400, str(error)) from None
        scope.setdefault("state", {})["path_prefix"] = prefix
        # The prefix occurs twice if a client appends an attachment's URL to the hub's URL.
        while prefix and scope["path"].startswith(f"{prefix}/") and not _is_routable(scope["path"]):
            scope["path"] = scope["path"].removeprefix(prefix)


def _is_routable(path: str) -> bool:
    return path in PUBLIC_PATHS or path.startswith(API_PATH_PREFIXES)
