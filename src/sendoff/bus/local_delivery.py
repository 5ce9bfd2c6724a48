"""Delivers a bus publisher's messages to the systems of its store that are not on the bus.

Such a delivery stores the message's deduplication key in the receiver's inbox. So a receiver that
joins the bus at any time, and gets the message both ways, handles it once.
"""

from collections.abc import Sequence
from itertools import islice

from sendoff.bus.deduplication import get_dedup_key
from sendoff.bus.health import read_health
from sendoff.bus.inbox import Inbox
from sendoff.bus.membership import read_members, record_last_sent
from sendoff.bus.subscriptions import RoutingStore, SubscriptionSet
from sendoff.core.fanout import RoutingTable
from sendoff.core.message import Message
from sendoff.core.message_move import SUBSCRIPTIONS
from sendoff.errors import BusError

# Confirms can arrive slightly out of queue order, so more than the last message is recorded.
LAST_SENT_COUNT = 20
# When each system that never had a bus got its first local delivery.
CLOCK_SECTION = "local delivery clocks"


class LocalDelivery:
    """Inserts the messages of `publisher` for the systems in its store that have no bus."""

    def __init__(self, store: RoutingStore, publisher: str) -> None:
        self._store = store
        self._publisher = publisher
        self._revision = 0
        self._routes: dict[str, RoutingTable] = {}
        self._members: set[str] = set()
        # The systems that were members when the batch in flight was prepared.
        self._batch_members: set[str] = set()

    def is_routable(self, message: Message) -> bool:
        """Return whether a system that is not on the bus subscribes to `message`."""
        return any(
            routes.find_destinations(message)
            for system, routes in self._routes.items()
            if system not in self._batch_members
        )

    def deliver_batch(self, sent: Sequence[Message], batch: Sequence[Message]) -> None:
        """Deliver `batch` before the bus gets it. `sent` is confirmed and not yet acknowledged."""
        self._load_routes()
        self.confirm_sent(sent)
        self._batch_members = self._members
        for system in self._routes.keys() - self._members:
            self._forward_messages(system, batch)

    def confirm_sent(self, sent: Sequence[Message]) -> None:
        """Record `sent` as in transit, and deliver it to any member that has just left the bus.

        Call this before `sent` leaves the outbox.
        """
        if not self._routes:
            return
        last_keys = {}
        for system in self._routes.keys() & self._batch_members:
            matching = filter(self._routes[system].find_destinations, reversed(sent))
            if keys := list(map(get_dedup_key, islice(matching, LAST_SENT_COUNT))):
                last_keys[system] = keys
        if last_keys:
            record_last_sent(self._store, self._publisher, last_keys)
        self._members = read_members(self._store)
        for system in last_keys.keys() - self._members:
            self._forward_messages(system, sent)

    def _load_routes(self) -> None:
        if self._store.get_revision(SUBSCRIPTIONS) != self._revision:
            stored = SubscriptionSet(self._store)
            systems = {subscription.system for subscription in stored.subscriptions}
            self._routes = {
                system: RoutingTable(stored.list_for_system(system)) for system in systems
            }
            self._revision = stored.expected_revision[1]

    def _forward_messages(self, system: str, messages: Sequence[Message]) -> None:
        if not (pending := list(filter(self._routes[system].find_destinations, messages))):
            return
        inbox, now = Inbox(self._store, system), self._read_inbox_clock(system)
        while pending:
            del pending[: inbox.forward_messages(pending, now)]
            if inbox.capacity_error:
                raise BusError(str(inbox.capacity_error.to_error()))

    def _read_inbox_clock(self, system: str) -> float:
        """Return the inbox's clock: its time on the bus, plus the real time since then."""
        clocks = self._store.read_entries(CLOCK_SECTION)
        for health in read_health(self._store):
            if (health.system, health.role, health.queue) == (system, "receiving", None):
                return health.connected + clocks.now - health.at
        if system not in clocks.entries:
            self._store.write_entries(CLOCK_SECTION, {system: str(clocks.now)})
        return clocks.now - float(clocks.entries.get(system, clocks.now))
