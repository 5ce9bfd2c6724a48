"""The hub's registry: companies, their systems and tokens, and the routes between systems."""

import hmac
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache
from hashlib import sha256

from msgspec import Struct, json

from sendoff.core.attachment_reference import BUS_PREFIX
from sendoff.core.fanout import ROUTE_CACHE_SIZE
from sendoff.core.hub_queues import RECEIVER_QUEUE_PREFIX
from sendoff.core.message import Message
from sendoff.core.message_move import MetadataSection
from sendoff.core.routing import Binding, Header, Router

REGISTRY_SECTION = "hub"
# An empty section whose revision increases after each change, so that polling it is cheap.
CHANGE_MARKER_SECTION = "hub stamp"
# Its one entry is the location of the files, as the hub was last started with it.
FILES_SECTION = "hub files"
ID_LENGTH = 12
# With a broker, each HTTP receiver has a private exchange for events that the hub has routed.
PRIVATE_EXCHANGE_PREFIX = "sendoff.hub."


class Company(Struct, tag="company"):
    """A tenant. A route between the systems of two companies must be allowed explicitly."""

    name: str

    @property
    def key(self) -> str:
        """The entry's key in REGISTRY_SECTION."""
        return f"company {self.name}"


class HubSystem(Struct, tag="system"):
    """An application that publishes or receives events, with its limits as a source."""

    name: str
    company: str
    # The HMAC key of `sign_path`.
    secret: str
    # Whether it connects to the broker behind the hub, in which case it has no token.
    amqp: bool = False
    rate: str | None = None
    backlog: int | None = None
    # In bytes. None selects the quota that the hub is started with.
    upload_quota: int | None = None

    @property
    def key(self) -> str:
        """The entry's key in REGISTRY_SECTION."""
        return f"system {self.name}"

    @property
    def signed_routing_key(self) -> str:
        """Proves that the hub sent a message to this system, and not to a removed namesake."""
        return self.sign_path(PRIVATE_EXCHANGE_PREFIX)

    def sign_path(self, path: str) -> str:
        """Return the ticket with which this system, and no other, can download the file `path`."""
        return hmac.new(self.secret.encode(), path.encode(), "sha256").hexdigest()[:32]


class HubToken(Struct, tag="token"):
    """The hash of a system's bearer token, with its validity period."""

    digest: str
    system: str
    created_at: float
    expires_at: float | None = None

    @property
    def id(self) -> str:
        """The identifier that the CLI shows."""
        return self.digest[:ID_LENGTH]

    @property
    def key(self) -> str:
        """The entry's key in REGISTRY_SECTION."""
        return f"token {self.digest}"

    def is_valid(self, now: float) -> bool:
        """Return whether the token is unexpired at `now`."""
        return self.expires_at is None or now < self.expires_at


class Route(Struct, tag="route"):
    """Delivers the events of the system `source` that match `binding` to the system `receiver`."""

    source: str
    binding: Binding
    receiver: str

    @property
    def id(self) -> str:
        """The identifier that the CLI shows, which is a hash of the route."""
        return sha256(json.encode(self, order="sorted")).hexdigest()[:ID_LENGTH]

    @property
    def key(self) -> str:
        """The entry's key in REGISTRY_SECTION."""
        return f"route {self.id}"


type RegistryEntry = Company | HubSystem | HubToken | Route

_decode_entry: Callable[[str], RegistryEntry] = json.Decoder(RegistryEntry).decode


class HubRegistry:
    """A snapshot of the registry. The store rejects an insert planned from an outdated one."""

    def __init__(self, section: MetadataSection) -> None:
        self.expected_revision = (REGISTRY_SECTION, section.revision)
        self.now = section.now
        entries = [_decode_entry(section.entries[key]) for key in sorted(section.entries)]
        self.companies = {entry.name: entry for entry in entries if isinstance(entry, Company)}
        self.systems = {entry.name: entry for entry in entries if isinstance(entry, HubSystem)}
        # Concurrent commands can leave tokens and routes of a removed system.
        self.tokens = {
            entry.digest: entry
            for entry in entries
            if isinstance(entry, HubToken) and entry.system in self.systems
        }
        self.routes = [
            entry
            for entry in entries
            if isinstance(entry, Route) and {entry.source, entry.receiver} <= self.systems.keys()
        ]
        routes_by_source = defaultdict(list)
        for route in self.routes:
            routes_by_source[route.source].append((route.binding, route))
        self._routers = {source: Router(routes) for source, routes in routes_by_source.items()}
        self._match_routes_cached = lru_cache(ROUTE_CACHE_SIZE)(self._match_routes)

    def find_token_owner(self, secret: str) -> HubSystem | None:
        """Return the system that owns the token `secret`, or None if that is not valid."""
        token = self.tokens.get(hash_token(secret))
        return self.systems[token.system] if token and token.is_valid(self.now) else None

    def find_routes(self, source: str, message: Message) -> list[Route]:
        """Return one matching route from `source` for each receiver of `message`."""
        if message.headers:
            return self._match_routes(source, message.exchange, message.key, message.headers)
        return self._match_routes_cached(source, message.exchange, message.key)

    def _match_routes(
        self, source: str, exchange: str, key: str, headers: dict[str, Header] | None = None
    ) -> list[Route]:
        router = self._routers.get(source)
        routes = router.route(exchange, key, headers or {}) if router else []
        return list({route.receiver: route for route in routes}.values())


def hash_token(secret: str) -> str:
    """Return a token's digest. A token has 256 random bits, so it needs no slow hash."""
    return sha256(secret.encode()).hexdigest()


def get_system_name(message: Message) -> str:
    """Return the system that published `message`, whose source is "SYSTEM" or "SYSTEM/PATH"."""
    return (message.source or "").partition("/")[0]


def get_receiver_queue(receiver: str) -> str:
    """Return the name of the store's queue for the system `receiver`."""
    return RECEIVER_QUEUE_PREFIX + receiver


def get_source_task(source: str) -> str:
    """Return the task name of the deliveries from `source`, by which its backlog is counted."""
    return f"sendoff:hub:from:{source}"


def build_private_binding(receiver: str) -> Binding:
    """Return the binding of the broker queue of `receiver` to its private exchange."""
    return Binding(PRIVATE_EXCHANGE_PREFIX + receiver, "fanout")


def is_attachment_owner(system: str, path: str) -> bool:
    """Return whether `path` is under the prefix to which `system` uploads."""
    return path.startswith(f"{BUS_PREFIX}/{system}/")
