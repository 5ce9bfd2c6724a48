"""Changes the hub's registry. A running hub applies each change from its next request."""

import secrets
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from msgspec import json
from msgspec.structs import replace

from sendoff.bus.system import MAX_SYSTEM_NAME_LENGTH
from sendoff.bus.transports.http.wire import MAX_EXCHANGE_LENGTH
from sendoff.core import validation
from sendoff.core.headers import validate_message_headers
from sendoff.core.hub_registry import (
    CHANGE_MARKER_SECTION,
    REGISTRY_SECTION,
    Company,
    HubRegistry,
    HubSystem,
    HubToken,
    RegistryEntry,
    Route,
    get_receiver_queue,
    hash_token,
)
from sendoff.core.job import JobFilter
from sendoff.core.rate_limit import parse_rate
from sendoff.core.routing import Binding
from sendoff.errors import ConfigurationError
from sendoff.stores.roles import JobAdmin, MessageStore, MetadataStore

MAX_BACKLOG = 1_000_000_000
DELETE_BATCH_SIZE = 100


class HubAdminStore(MetadataStore, MessageStore, JobAdmin, Protocol):
    """The store roles that `HubAdmin` uses."""


class HubAdmin:
    """Validates and stores changes to a hub's companies, systems, tokens and routes."""

    def __init__(self, store: HubAdminStore) -> None:
        self.store = store
        self.registry = HubRegistry(store.read_entries(REGISTRY_SECTION))

    def add_company(self, name: str) -> None:
        """Add a company. Adding an existing one has no effect."""
        self._write_entries([Company(validation.validate_name("company", name))])

    def remove_company(self, name: str) -> None:
        """Remove a company, which must have no systems."""
        company = _get_entry("company", name, self.registry.companies)
        systems = self.registry.systems.values()
        if system_names := [system.name for system in systems if system.company == name]:
            raise ConfigurationError(
                f'company "{name}" still has systems: remove {", ".join(system_names)} first'
            )
        self._write_entries(removed=[company])

    def get_system(self, name: str) -> HubSystem:
        """Return the system `name`, or raise `ConfigurationError`."""
        return _get_entry("system", name, self.registry.systems)

    def add_system(self, name: str, company: str, **settings: Any) -> None:
        """Add a system with no token. `settings` are the optional fields of `HubSystem`."""
        validation.validate_identifier("system", name, MAX_SYSTEM_NAME_LENGTH)
        _get_entry("company", company, self.registry.companies)
        if existing := self.registry.systems.get(name):
            raise ConfigurationError(
                f'company "{existing.company}" already has a system "{name}": choose another '
                "name, or create a new token for it with `sendoff hub token add`"
            )
        system = _validate_limits(HubSystem(name, company, secrets.token_hex(32), **settings))
        # An interrupted removal may have left another company's events under this name.
        self._delete_events(name)
        self._write_entries([system])

    def set_system_limits(self, name: str, **limits: Any) -> None:
        """Set a system's `rate`, `backlog` or `upload_quota`. None removes the limit."""
        self._write_entries([_validate_limits(replace(self.get_system(name), **limits))])

    def remove_system(self, name: str, *, discard: bool) -> None:
        """Remove a system, its tokens and its routes. Unless `discard`, its queue must be empty."""
        system = self.get_system(name)
        if not discard and self.store.list_jobs(JobFilter(queue=get_receiver_queue(name), limit=1)):
            raise ConfigurationError(
                f'system "{name}" has undelivered events: let it receive them, or pass --discard'
            )
        routes = [route for route in self.registry.routes if name in (route.source, route.receiver)]
        self._write_entries(removed=[system, *self._list_tokens(name), *routes])
        self._delete_events(name)

    def add_token(self, name: str, *, overlap: float | None = None) -> str:
        """Return a new token for system `name`. Its others expire in `overlap` seconds, if set."""
        if self.get_system(name).amqp:
            raise ConfigurationError(f'system "{name}" is on the broker, so it takes no token')
        secret, now = f"sendoff_{secrets.token_urlsafe(32)}", self.registry.now
        existing_tokens = self._list_tokens(name)
        expiring_tokens = [
            replace(token, expires_at=now + overlap)
            for token in existing_tokens
            if overlap is not None and token.is_valid(now + overlap)
        ]
        expired_tokens = [token for token in existing_tokens if not token.is_valid(now)]
        new_token = HubToken(hash_token(secret), name, now)
        self._write_entries([new_token, *expiring_tokens], expired_tokens)
        return secret

    def revoke_token(self, identifier: str) -> HubToken:
        """Delete and return the token whose id or secret is `identifier`."""
        tokens = self.registry.tokens
        tokens_by_id = {token.id: token for token in tokens.values()}
        # `identifier` may be a secret, so the error omits it.
        if not (token := tokens_by_id.get(identifier) or tokens.get(hash_token(identifier))):
            raise ConfigurationError("there is no such token: see `sendoff hub token list`")
        self._write_entries(removed=[token])
        return token

    def revoke_all_tokens(self) -> None:
        """Delete the tokens of every system."""
        self._write_entries(removed=self.registry.tokens.values())

    def add_route(
        self, source: str, binding: Binding, receiver: str, *, cross_company: bool = False
    ) -> Route:
        """Route the events of `source` that match `binding` to `receiver`."""
        validation.validate_identifier("exchange", binding.exchange, MAX_EXCHANGE_LENGTH)
        validation.validate_routing_key("pattern", binding.pattern)
        validate_message_headers(binding.headers)
        source_system, receiver_system = self.get_system(source), self.get_system(receiver)
        if source_system.company != receiver_system.company and not cross_company:
            raise ConfigurationError(
                f'"{source}" belongs to "{source_system.company}" and "{receiver}" to '
                f'"{receiver_system.company}": pass --cross-company to route between companies'
            )
        if source_system.amqp and receiver_system.amqp:
            raise ConfigurationError(
                f'"{source}" and "{receiver}" are both on the broker, so their events bypass the '
                "hub: subscribe the receiver on the broker"
            )
        route = Route(source, binding, receiver)
        self._validate_exchange_type(route)
        self._write_entries([route])
        return route

    def remove_route(self, route_id: str) -> None:
        """Remove a route. Events that it has already routed stay queued."""
        routes = {route.id: route for route in self.registry.routes}
        self._write_entries(removed=[_get_entry("route", route_id, routes)])

    def _validate_exchange_type(self, new_route: Route) -> None:
        def uses_broker(route: Route) -> bool:
            return self.get_system(route.source).amqp or self.get_system(route.receiver).amqp

        if not uses_broker(new_route):
            return
        for route in filter(uses_broker, self.registry.routes):
            exchange, exchange_type = route.binding.exchange, route.binding.type
            if exchange == new_route.binding.exchange and exchange_type != new_route.binding.type:
                raise ConfigurationError(
                    f'route {route.id} declares "{exchange}" as a {exchange_type} exchange on the '
                    "broker, where an exchange has one type: use that type, or another exchange"
                )

    def _list_tokens(self, system: str) -> list[HubToken]:
        return [token for token in self.registry.tokens.values() if token.system == system]

    def _delete_events(self, system: str) -> None:
        queue = get_receiver_queue(system)
        # Otherwise `sendoff retry` would deliver dead letters to a later system of the same name.
        while self.store.delete_jobs(JobFilter(queue=queue, states=("dead",))):
            pass
        waiting_filter = JobFilter(queue=queue, states=("waiting",), limit=DELETE_BATCH_SIZE)
        while jobs := self.store.list_jobs(waiting_filter):
            self.store.ack_messages(queue, [job.id for job in jobs])

    def _write_entries(
        self, added: Iterable[RegistryEntry] = (), removed: Iterable[RegistryEntry] = ()
    ) -> None:
        deletions = {entry.key: None for entry in removed}
        upserts = {entry.key: json.encode(entry).decode() for entry in added}
        self.store.write_entries(REGISTRY_SECTION, deletions | upserts)
        self.store.write_entries(CHANGE_MARKER_SECTION, {})
        self.registry = HubRegistry(self.store.read_entries(REGISTRY_SECTION))


def _validate_limits(system: HubSystem) -> HubSystem:
    if system.rate is not None:
        parse_rate(system.rate)
    if system.backlog is not None:
        validation.validate_int("backlog", system.backlog, 1, MAX_BACKLOG)
    if system.amqp and (system.rate or system.backlog or system.upload_quota):
        raise ConfigurationError(
            "the hub cannot limit a system on the broker: omit --rate, --backlog and --upload-quota"
        )
    return system


def _get_entry[T](kind: str, name: str, entries: Mapping[str, T]) -> T:
    if name not in entries:
        remedy = (
            validation.suggest_name(name, entries)
            if entries
            else f"add it with `sendoff hub {kind} add`"
        )
        raise ConfigurationError(f"there is no {kind} {name!r}: {remedy}")
    return entries[name]
