"""The web dashboard: an ASGI app that displays and administers a store."""

from sendoff.runtime.extras import require_extra

require_extra("the dashboard", "dashboard")

from sendoff.dashboard.access import Token  # noqa: E402
from sendoff.dashboard.application import Dashboard  # noqa: E402

__all__ = ["Dashboard", "Token"]
