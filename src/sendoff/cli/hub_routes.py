"""The `hub route` commands."""

from typing import Annotated

import cyclopts
from cyclopts import Parameter
from msgspec.structs import asdict

from sendoff.cli.hub_registry import open_store, print_rows
from sendoff.cli.options import AsJson, Flag, Url, parse_header
from sendoff.core.routing import Binding, ExchangeType, Match
from sendoff.errors import ConfigurationError
from sendoff.hub.admin import HubAdmin

route = cyclopts.App(name="route", help="The routes that deliver one system's events to another.")


@route.command(name="add")
def add_route(
    source: str,
    receiver: str,
    /,
    *,
    exchange: str,
    pattern: str | None = None,
    header: list[str] | None = None,
    match: Match | None = None,
    exchange_type: Annotated[ExchangeType | None, Parameter(name="--type")] = None,
    cross_company: Flag = False,
    url: Url = None,
) -> None:
    """Add a route. Without a pattern or a header, it matches all of the exchange's events.

    Parameters
    ----------
    pattern
        Matches the routing key: * is one word, and # is any number.
    header
        As NAME=VALUE. May be repeated.
    match
        Whether all of the headers must match, which is the default, or any.
    exchange_type
        The exchange's type. By default topic, or headers if there is a --header.
    cross_company
        Allow the source and the receiver to belong to different companies.
    """
    exchange_type = exchange_type or ("headers" if header else "topic")
    uses_key, uses_headers = exchange_type in ("direct", "topic"), exchange_type == "headers"
    if (pattern is not None and not uses_key) or ((header or match) and not uses_headers):
        allowed = (
            "--pattern" if uses_key else "--header and --match" if uses_headers else "no condition"
        )
        raise ConfigurationError(f"a {exchange_type} route takes {allowed}: omit the other options")
    if pattern is None and exchange_type == "direct":
        raise ConfigurationError("a direct route needs its routing key: pass --pattern")
    pattern = pattern if pattern is not None else "#" if uses_key else ""
    binding = Binding(
        exchange, exchange_type, pattern, dict(map(parse_header, header or ())), match or "all"
    )
    added = HubAdmin(open_store(url)).add_route(
        source, binding, receiver, cross_company=cross_company
    )
    print(f"Added route {added.id}.")


@route.command(name="remove")
def remove_route(identifier: Annotated[str, Parameter(name="ID")], /, *, url: Url = None) -> None:
    """Remove a route. Events that it has already routed stay queued."""
    HubAdmin(open_store(url)).remove_route(identifier)
    print(f"Removed route {identifier}.")


@route.command(name="list")
def list_routes(*, url: Url = None, as_json: AsJson = False) -> None:
    """List the routes."""
    routes = HubAdmin(open_store(url)).registry.routes
    rows = [
        {"id": entry.id, "source": entry.source, "receiver": entry.receiver}
        | (
            asdict(entry.binding)
            if as_json
            else {"exchange": entry.binding.exchange, "condition": entry.binding.condition}
        )
        for entry in sorted(routes, key=lambda entry: (entry.source, entry.receiver))
    ]
    print_rows("routes", rows, as_json)
