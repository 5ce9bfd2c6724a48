"""Passes the result of an action to the next page, in its URL.

The text is signed, so that a link from elsewhere cannot put text on the page. The key is the
store's id, which no page displays, and which every process that serves the dashboard can read.
"""

import hmac

from sendoff.dashboard.query import Query
from sendoff.stores.roles import SchemaManager


def build_notice_query(store: SchemaManager, notice: str) -> Query:
    """Return the query parameters with which a page displays `notice`."""
    return {"notice": notice, "signature": _sign_notice(store, notice)}


def pop_notice(store: SchemaManager, query: Query) -> str | None:
    """Remove the notice from `query`, and return it if its signature is valid."""
    notice, signature = query.pop("notice", ""), query.pop("signature", "")
    if notice and hmac.compare_digest(signature.encode(), _sign_notice(store, notice).encode()):
        return notice
    return None


def _sign_notice(store: SchemaManager, notice: str) -> str:
    return hmac.digest(store.get_store_id().encode(), notice.encode(), "sha256").hex()[:32]
