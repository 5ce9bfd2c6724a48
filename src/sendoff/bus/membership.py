"""Records which systems of a store receive through the bus, and checks whether one may leave."""

from collections.abc import Mapping

from msgspec import json

from sendoff.bus.subscriptions import RoutingStore
from sendoff.core.job import UNSTARTED_STATES, JobFilter
from sendoff.core.message import get_bus_outbox, get_inbox_dead_letter_queue
from sendoff.errors import ConfigurationError
from sendoff.stores.roles import MetadataStore

MEMBERS_SECTION = "bus members"
# For "PUBLISHER RECEIVER" of one store, the deduplication keys of the last messages sent.
LAST_SENT_SECTION = "bus last sent"


def read_members(store: MetadataStore) -> set[str]:
    """Return the systems that currently receive through the bus."""
    return {name for name, is_member in read_memberships(store).items() if is_member}


def read_memberships(store: MetadataStore) -> dict[str, bool]:
    """Return whether each system that ever joined the bus is still a member."""
    return {
        name: value == "true" for name, value in store.read_entries(MEMBERS_SECTION).entries.items()
    }


def join_bus(store: MetadataStore, system: str) -> None:
    """Record that the bindings of `system` exist, so that it needs no local delivery."""
    if system not in read_members(store):
        store.write_entries(MEMBERS_SECTION, {system: "true"})


def leave_bus(store: RoutingStore, system: str) -> None:
    """Switch `system` to local delivery. Raises ConfigurationError if messages are in transit."""
    check_nothing_in_transit(store, system)
    if system in read_members(store):
        store.write_entries(MEMBERS_SECTION, {system: "false"})
        try:
            # A sender records its messages before it reads the members, so it cannot miss both.
            check_nothing_in_transit(store, system)
        except ConfigurationError:
            join_bus(store, system)
            raise


def record_last_sent(store: MetadataStore, publisher: str, keys: Mapping[str, list[str]]) -> None:
    """Store, for each receiver in `keys`, the deduplication keys of its last messages."""
    entries = {f"{publisher} {name}": json.encode(keys[name]).decode() for name in keys}
    store.write_entries(LAST_SENT_SECTION, entries)


def prune_membership(store: MetadataStore, system: str) -> None:
    """Delete the in-transit records of `system`, and the record that it has left the bus."""
    if read_memberships(store).get(system) is False:
        store.write_entries(MEMBERS_SECTION, {system: None})
    if pairs := [
        pair for pair in store.read_entries(LAST_SENT_SECTION).entries if system in pair.split()
    ]:
        store.write_entries(LAST_SENT_SECTION, dict.fromkeys(pairs))


def find_in_transit(store: RoutingStore, system: str) -> list[tuple[str, str]]:
    """Return the publishers and receivers, `system` among them, with messages still on the bus."""
    pairs = []
    for pair, value in store.read_entries(LAST_SENT_SECTION).entries.items():
        publisher, receiver = pair.split()
        if system in (publisher, receiver):
            keys = json.decode(value, type=list[str])
            if store.find_dedup_keys(get_inbox_dead_letter_queue(receiver), keys) != set(keys):
                pairs.append((publisher, receiver))
    return pairs


def check_nothing_in_transit(store: RoutingStore, system: str) -> None:
    """Raise ConfigurationError if `system` has messages in its bus outbox or on the bus."""
    outbox = get_bus_outbox(system)
    if store.list_jobs(
        JobFilter(queue=outbox, states=UNSTARTED_STATES, limit=1, preview_only=True)
    ):
        raise ConfigurationError(
            f'App "{system}" has no bus=, but "{outbox}" holds messages for the bus. Run '
            f"`sendoff worker --drain` with bus= first, or `sendoff cancel --queue {outbox}`"
        )
    if pairs := find_in_transit(store, system):
        publisher, receiver = pairs[0]
        raise ConfigurationError(
            f'App "{system}" has no bus=, but messages from "{publisher}" to "{receiver}" are '
            f'still on the bus. Run `sendoff worker --drain` for "{receiver}" with bus= first, '
            f'or `sendoff routes MODULE:APP --prune` for "{system}" to leave them there'
        )
