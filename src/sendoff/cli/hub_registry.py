"""The `hub company`, `hub system` and `hub token` commands."""

import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Annotated

import cyclopts
from cyclopts import Parameter

from sendoff.app.client import Client, get_state
from sendoff.cli.loading import require_durable
from sendoff.cli.options import Age, AsJson, Flag, Integer, Url
from sendoff.cli.output import print_json, print_table
from sendoff.core import validation
from sendoff.core.hub_registry import get_receiver_queue
from sendoff.core.text import escape_control_characters
from sendoff.errors import ConfigurationError
from sendoff.hub.admin import HubAdmin
from sendoff.stores.protocol import Store

Rate = Annotated[str | None, Parameter(help="The maximum publish rate, such as 100/s.")]
Backlog = Annotated[
    Integer | None, Parameter(help="The maximum number of pending deliveries of its events.")
]
UploadQuota = Annotated[
    Integer | None, Parameter(help="The maximum total size of its stored files, in MiB.")
]

MEBIBYTE = 1024 * 1024
MAX_UPLOAD_QUOTA = 1024**3

company = cyclopts.App(name="company", help="The companies whose systems use the hub.")
system = cyclopts.App(name="system", help="The systems that publish and receive.")
token = cyclopts.App(name="token", help="The tokens that authenticate systems.")


def open_store(url: str | None, *, create: bool = False) -> Store:
    """Open the durable store at `url`. With `create`, create its schema if that is missing."""
    require_durable(client := Client(url))
    store = get_state(client).store
    store.prepare(create=create)
    return store


def parse_upload_quota(mebibytes: int | None) -> int | None:
    """Validate the value of --upload-quota, and return it in bytes."""
    if mebibytes is None:
        return None
    return validation.validate_int("--upload-quota", mebibytes, 1, MAX_UPLOAD_QUOTA) * MEBIBYTE


def print_rows(name: str, rows: Sequence[Mapping[str, object]], as_json: bool) -> None:
    """Print `rows` as a table or as JSON. `name` is the plural noun for them."""
    if as_json:
        print_json({name: rows})
    elif rows:
        cells = [["-" if cell is None else cell for cell in row.values()] for row in rows]
        print_table([title.upper() for title in rows[0]], cells)
    else:
        print(f"There are no {name}.")


@company.command(name="add")
def add_company(name: str, /, *, url: Url = None) -> None:
    """Add a company. The store is created if it is missing."""
    store = open_store(url, create=True)
    HubAdmin(store).add_company(name)
    print(escape_control_characters(f'Added company "{name}" to {store.display_name}.'))


@company.command(name="remove")
def remove_company(name: str, /, *, url: Url = None) -> None:
    """Remove a company that has no systems."""
    HubAdmin(open_store(url)).remove_company(name)
    print(f'Removed company "{name}".')


@company.command(name="list")
def list_companies(*, url: Url = None, as_json: AsJson = False) -> None:
    """List the companies."""
    registry = HubAdmin(open_store(url)).registry
    systems = Counter(entry.company for entry in registry.systems.values())
    rows = [{"name": name, "systems": systems[name]} for name in registry.companies]
    print_rows("companies", rows, as_json)


@system.command(name="add")
def add_system(
    name: str,
    /,
    *,
    company: str,
    rate: Rate = None,
    backlog: Backlog = None,
    upload_quota: UploadQuota = None,
    amqp: Flag = False,
    url: Url = None,
) -> None:
    """Add a system, and print its first token.

    Parameters
    ----------
    amqp
        The system connects to the broker behind the hub, so it gets no token.
    """
    admin = HubAdmin(open_store(url))
    quota = parse_upload_quota(upload_quota)
    admin.add_system(name, company, rate=rate, backlog=backlog, upload_quota=quota, amqp=amqp)
    if amqp:
        print(f'Added system "{name}", on the broker.')
    else:
        _print_token(admin.add_token(name), name)


@system.command(name="limit")
def limit_system(
    name: str,
    /,
    *,
    rate: Rate = None,
    backlog: Backlog = None,
    upload_quota: UploadQuota = None,
    lift: Flag = False,
    url: Url = None,
) -> None:
    """Change a system's limits. An omitted limit is unchanged.

    Parameters
    ----------
    lift
        Remove the omitted limits.
    """
    limits = {"rate": rate, "backlog": backlog, "upload_quota": parse_upload_quota(upload_quota)}
    if not (changes := {key: value for key, value in limits.items() if lift or value is not None}):
        raise ConfigurationError(
            "nothing would change: pass --rate, --backlog, --upload-quota or --lift"
        )
    admin = HubAdmin(open_store(url))
    admin.set_system_limits(name, **changes)
    updated = admin.get_system(name)
    rate_text, backlog_text = updated.rate or "unlimited", updated.backlog or "unlimited"
    quota = updated.upload_quota
    quota_text = f", upload quota {quota // MEBIBYTE:,} MiB" if quota else ""
    print(f'System "{name}" has rate {rate_text}, backlog {backlog_text}{quota_text}.')


@system.command(name="remove")
def remove_system(name: str, /, *, discard: Flag = False, url: Url = None) -> None:
    """Remove a system, with its tokens and its routes.

    Parameters
    ----------
    discard
        Delete its undelivered events.
    """
    HubAdmin(open_store(url)).remove_system(name, discard=discard)
    print(f'Removed system "{name}".')


@system.command(name="list")
def list_systems(*, url: Url = None, as_json: AsJson = False) -> None:
    """List the systems, with their numbers of undelivered events."""
    admin = HubAdmin(open_store(url))
    waiting = Counter({queue.name: queue.waiting for queue in admin.store.list_queue_statuses()})
    rows = [
        {
            "name": entry.name,
            "company": entry.company,
            "via": "amqp" if entry.amqp else "http",
            "waiting": waiting[get_receiver_queue(entry.name)],
            "rate": entry.rate,
            "backlog": entry.backlog,
        }
        | ({"upload_quota_bytes": entry.upload_quota} if as_json else {})
        for entry in admin.registry.systems.values()
    ]
    print_rows("systems", rows, as_json)


@token.command(name="add")
def add_token(system: str, /, *, url: Url = None) -> None:
    """Create and print a token for a system. Its other tokens stay valid."""
    _print_token(HubAdmin(open_store(url)).add_token(system), system)


@token.command(name="rotate")
def rotate_token(system: str, /, *, overlap: Age = 86400, url: Url = None) -> None:
    """Create and print a token for a system, and let its other tokens expire.

    Parameters
    ----------
    overlap
        How long the other tokens stay valid, such as 15m.
    """
    overlap = validation.validate_duration("--overlap", overlap)
    _print_token(HubAdmin(open_store(url)).add_token(system, overlap=overlap), system)


@token.command(name="revoke")
def revoke_token(identifier: Annotated[str, Parameter(name="ID")], /, *, url: Url = None) -> None:
    """Revoke a token immediately. Pass its id from `token list`, or the token itself."""
    revoked = HubAdmin(open_store(url)).revoke_token(identifier)
    print(f'Revoked token {revoked.id} of system "{revoked.system}".')


@token.command(name="list")
def list_tokens(*, url: Url = None, as_json: AsJson = False) -> None:
    """List the valid tokens' ids."""
    registry = HubAdmin(open_store(url)).registry
    rows = [
        {
            "id": entry.id,
            "system": entry.system,
            "created": format_utc_seconds(entry.created_at),
            "expires": entry.expires_at and format_utc_seconds(entry.expires_at),
        }
        for entry in sorted(
            registry.tokens.values(), key=lambda entry: (entry.system, entry.created_at)
        )
        if entry.is_valid(registry.now)
    ]
    print_rows("tokens", rows, as_json)


def _print_token(secret: str, owner: str) -> None:
    """Print only the token on standard output, so that a script can capture it."""
    print(f'The token of system "{owner}" is shown only this once.', file=sys.stderr)
    print(secret)


def format_utc_seconds(timestamp: float) -> str:
    """Return a Unix timestamp in ISO 8601 format, in UTC."""
    return datetime.fromtimestamp(timestamp, UTC).isoformat(timespec="seconds")
