"""The dashboard's authentication, and its protection against DNS rebinding and CSRF."""

import hmac
from collections.abc import Awaitable, Callable, Iterable
from inspect import isawaitable
from reprlib import repr as short_repr
from typing import Any, Literal

from litestar import Request
from litestar.concurrency import sync_to_thread
from litestar.exceptions import ClientException, NotAuthorizedException, PermissionDeniedException

from sendoff.errors import ConfigurationError
from sendoff.web.security import HostAllowlist, is_foreign_origin, parse_bearer_token

# The argument is the ASGI scope, for which each framework has its own type.
type AuthCallback = Callable[[Any], bool | Awaitable[bool]]
type Auth = Token | AuthCallback | Literal["external"]
type DashboardRequest = Request[Any, Any, Any]

MIN_TOKEN_LENGTH = 16


class Token:
    """Authenticates requests that carry `secret`, as `?token=` in the URL or as a bearer token."""

    def __init__(self, secret: str) -> None:
        if not isinstance(secret, str) or len(secret) < MIN_TOKEN_LENGTH:
            raise ConfigurationError(
                "the dashboard's token must be a string of at least "
                f"{MIN_TOKEN_LENGTH} characters: generate one with secrets.token_urlsafe()"
            )
        self._secret = secret.encode()
        # Cookies ignore ports, so each dashboard on a host needs its own cookie name.
        self._cookie_name = f"sendoff-{hmac.digest(self._secret, b'name', 'sha256').hex()[:8]}"
        self._session_id = hmac.digest(self._secret, b"session", "sha256").hex()

    def _verify_request(self, request: DashboardRequest) -> bool:
        credentials = (
            (request.query_params.get("token", ""), self._secret),
            (parse_bearer_token(request.headers.get("authorization", "")), self._secret),
            (request.cookies.get(self._cookie_name, ""), self._session_id.encode()),
        )
        return any(
            hmac.compare_digest(actual.encode(), expected) for actual, expected in credentials
        )

    def _build_session_cookie(self, request: DashboardRequest) -> str:
        # With no Path attribute, a browser scopes the cookie to the dashboard's mount prefix.
        secure = "; Secure" if request.scope.get("scheme") == "https" else ""
        return f"{self._cookie_name}={self._session_id}; HttpOnly; SameSite=Lax{secure}"


class AccessControl:
    """Checks a request's Host and Origin headers against `hosts`, and its user against `auth`."""

    def __init__(self, auth: Auth | None, hosts: Iterable[str]) -> None:
        if not (isinstance(auth, Token) or callable(auth) or auth == "external"):
            raise ConfigurationError(
                "the dashboard shows and deletes jobs, so auth is required: pass "
                'auth=Token(secret), a function of the ASGI scope, or "external" if a proxy or '
                "middleware authenticates users"
            )
        self.auth = auth
        self._allowlist = HostAllowlist([hosts] if isinstance(hosts, str) else hosts)

    def check_host_and_origin(self, request: DashboardRequest) -> None:
        """Raise if the request's Host is not allowed, or if another site initiated the request."""
        host = request.headers.get("host", "").lower()
        if not self._allowlist.allows_host(host):
            raise ClientException(
                f"The host {short_repr(host)} is not allowed. If it is this dashboard's, "
                "add its name with `hosts=` or `--allow-host`."
            )
        fetch_site = request.headers.get("sec-fetch-site")
        # The browser sets this header, so it is correct even if a proxy rewrites Host.
        if fetch_site == "same-origin":
            return
        origin = request.headers.get("origin", "").lower()
        if is_foreign_origin(origin, host) or (fetch_site and request.method == "POST"):
            raise PermissionDeniedException(
                "This request came from another site: use the dashboard's own pages."
            )

    async def authenticate_request(self, request: DashboardRequest, scope: object) -> None:
        """Raise unless `auth` accepts the request. A callback receives the outer ASGI `scope`."""
        if isinstance(self.auth, Token):
            if not self.auth._verify_request(request):
                raise NotAuthorizedException(
                    "Add `?token=` and the token to this address. "
                    "`sendoff dashboard` prints such a link when it starts.",
                    headers={"WWW-Authenticate": "Bearer"},
                )
        elif callable(self.auth):
            result = await sync_to_thread(self.auth, scope)
            # Only True passes, because a redirect to a login page is truthy too.
            if (await result if isawaitable(result) else result) is not True:
                raise PermissionDeniedException("Sign in as someone who may use this dashboard.")
