"""Finds a message, or all messages of one key, in the stores of senders, hubs and receivers."""

from collections.abc import Collection, Iterable, Sequence

from sendoff.bus.deduplication import build_dedup_key
from sendoff.bus.health import read_health
from sendoff.core import validation
from sendoff.core.hub_queues import HUB, HUB_DEDUP_SCOPE
from sendoff.core.hub_registry import REGISTRY_SECTION, HubRegistry
from sendoff.core.job import JobRecord
from sendoff.core.message_trace import (
    UNKNOWN_EVENT_ERROR,
    MessageTrace,
    TraceEntry,
    TraceStatus,
    build_trace_entry,
    get_search_text,
)
from sendoff.core.search import JobQuery
from sendoff.monitoring.search import SEARCH_TIMEOUT, search_jobs
from sendoff.stores.protocol import Store

# For each store. Beyond it, a trace has the newest entries.
MAX_ENTRY_COUNT = 1000


def trace_message(
    stores: Sequence[Store],
    id_or_key: str,
    *,
    app: str | None = None,
    source: str | None = None,
    sent_ids: Collection[str] = (),
    timeout: float = SEARCH_TIMEOUT,
) -> MessageTrace:
    """Return the entries in `stores` whose message id, order key or subject is `id_or_key`.

    `app` excludes the jobs of Apps with other names. `source` selects one system's messages,
    and `sent_ids` are more ids of that system to look up in a hub's deduplication keys.
    """
    query = JobQuery(
        get_search_text(validation.validate_key("id_or_key", id_or_key)),
        limit=MAX_ENTRY_COUNT,
        app=app,
    )

    def is_selected(entry: TraceEntry | None) -> bool:
        if entry is None or not entry.has_identifier(id_or_key):
            return False
        return source in (None, (entry.source or "").partition("/")[0])

    def is_match(job: JobRecord) -> bool:
        return is_selected(build_trace_entry(job))

    entries: list[TraceEntry] = []
    is_partial = False
    # A hub's store is read last, so it has accepted each message that a sender shows as sent.
    for store in sorted(stores, key=lambda store: store.get_revision(REGISTRY_SECTION) > 0):
        jobs = search_jobs(store, query, timeout, is_match)
        entries += filter(None, map(build_trace_entry, jobs))
        is_partial |= jobs.is_partial or jobs.has_more
    has_hub = False
    for store in stores:
        systems = HubRegistry(store.read_entries(REGISTRY_SECTION)).systems
        has_hub |= bool(systems)
        # An event that a partial search has missed may still be waiting.
        if systems and not is_partial:
            guesses = [
                TraceEntry(side="sender", status="sent", message_id=message_id, source=system)
                for system in ([source] if source else systems)
                for message_id in (id_or_key, *sent_ids)
            ]
            entries += _find_departed_events(store, entries, guesses)
            clients = [name for name, system in systems.items() if not system.amqp]
            entries += list_unknown_entries(entries, clients)
    has_ids = any(entry.side == "sender" or entry.message_id == id_or_key for entry in entries)
    return MessageTrace(
        entries, is_partial=is_partial, omits_delivered_events=has_hub and not has_ids
    )


def list_unknown_entries(entries: list[TraceEntry], sources: Collection[str]) -> list[TraceEntry]:
    """Return a hub entry for each message that one of `sources` has sent, if it has none."""
    sent = (
        entry
        for entry in entries
        if (entry.side, entry.status) == ("sender", "sent") and entry.source in sources
    )
    return list_departed_entries(sent, entries, "unknown")


def list_departed_entries(
    candidates: Iterable[TraceEntry], entries: Iterable[TraceEntry], status: TraceStatus
) -> list[TraceEntry]:
    """Return a hub entry with `status` for each of `candidates` that has none in `entries`."""
    stored = {(entry.source, entry.message_id) for entry in entries if entry.side == "hub"}
    departed: dict[object, TraceEntry] = {}
    for entry in candidates:
        if (identity := (entry.source, entry.message_id)) not in stored | departed.keys():
            departed[identity] = TraceEntry(
                side="hub",
                status=status,
                message_id=entry.message_id,
                source=entry.source,
                exchange=entry.exchange,
                routing_key=entry.routing_key,
                order_key=entry.order_key,
                subject=entry.subject,
                error=UNKNOWN_EVENT_ERROR if status == "unknown" else None,
            )
    return list(departed.values())


def _find_departed_events(
    hub_store: Store, entries: list[TraceEntry], guesses: Iterable[TraceEntry]
) -> list[TraceEntry]:
    """Return entries for the events that the hub has accepted, and no longer stores.

    A hub keeps only their deduplication keys, so their ids must come from `entries` or `guesses`.
    """
    candidates = {
        build_dedup_key(entry.source, entry.message_id): entry for entry in (*guesses, *entries)
    }
    accepted_keys = hub_store.find_dedup_keys(HUB_DEDUP_SCOPE, list(candidates))
    has_broker = any(link.system == HUB for link in read_health(hub_store))
    return list_departed_entries(
        (entry for key, entry in candidates.items() if key in accepted_keys),
        entries,
        "forwarded" if has_broker else "acknowledged",
    )
