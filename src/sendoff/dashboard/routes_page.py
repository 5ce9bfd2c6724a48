"""The page of exchanges and bindings, on which a routing key and headers can be traced."""

from collections import defaultdict
from reprlib import repr as short_repr

from sendoff.core import validation
from sendoff.core.headers import decode_headers
from sendoff.core.message import Subscription
from sendoff.core.routing import Header, Router
from sendoff.dashboard.query import PAGE_SIZE, Context, Query
from sendoff.dashboard.totals import JobTotals
from sendoff.errors import ConfigurationError


def build_routes_context(totals: JobTotals, query: Query) -> Context:
    """List the bindings by exchange, and mark those that the message in `query` matches."""
    subscriptions = totals.snapshot.subscriptions
    exchanges: defaultdict[tuple[str, str], list[Subscription]] = defaultdict(list)
    for subscription in sorted(subscriptions, key=lambda route: route.binding.condition):
        exchanges[subscription.binding.exchange, subscription.binding.type].append(subscription)
    exchange_names = sorted({name for name, _ in exchanges})
    matched_keys = trace_error = None
    exchange = query.get("exchange") or (exchange_names[0] if len(exchange_names) == 1 else "")
    if query.keys() & {"exchange", "key", "headers"}:
        try:
            routing_key = validation.validate_routing_key("key", query.get("key", ""))
            headers = _parse_headers(query.get("headers", ""))
            validation.validate_choice("exchange", exchange, exchange_names)
        except ConfigurationError as error:
            trace_error = str(error)
        else:
            router = Router((route.binding, route.key) for route in subscriptions)
            matched_keys = set(router.route(exchange, routing_key, headers))
            for routes in exchanges.values():
                if len(routes) > PAGE_SIZE:  # The page shows only the first PAGE_SIZE.
                    routes.sort(key=lambda route: route.key not in matched_keys)
    return {
        "exchanges": sorted(exchanges.items(), key=lambda item: (item[0][0] != exchange, item[0])),
        "exchange_names": exchange_names,
        "selected_exchange": exchange,
        "matched_keys": matched_keys,
        "trace_error": trace_error,
        "max_rows": PAGE_SIZE,
    }


def _parse_headers(text: str) -> dict[str, Header]:
    try:
        headers: dict[str, Header] = decode_headers(text.strip() or "{}")
    except ValueError, RecursionError:
        raise ConfigurationError(
            f'headers={short_repr(text)}: pass a JSON object, such as {{"region": "eu"}}'
        ) from None
    return headers
