"""Tells a source which receivers have yet to acknowledge its events."""

import asyncio
from collections.abc import Sequence
from functools import partial

from sendoff.bus.transports.http.contract import EventTrace, PendingDelivery, TraceResponse
from sendoff.monitoring.message_trace import trace_message
from sendoff.stores.protocol import Store

TRACE_TIMEOUT = 10.0


class TraceService:
    """Runs one search at a time, so that traces cannot occupy all of the store's connections."""

    def __init__(self, store: Store, *, has_broker: bool) -> None:
        self._store = store
        self._has_broker = has_broker
        self._lock = asyncio.Lock()

    async def trace_events(
        self, source: str, id_or_key: str, sent_ids: Sequence[str] = ()
    ) -> TraceResponse:
        """Return the events of the system `source` that have `id_or_key` or are in `sent_ids`."""
        search = partial(trace_message, source=source, sent_ids=sent_ids, timeout=TRACE_TIMEOUT)
        async with self._lock:
            trace = await asyncio.to_thread(search, [self._store], id_or_key)
        events: dict[tuple[str, str], EventTrace] = {}
        for entry in trace:
            is_accepted = entry.side == "hub" and entry.status != "unknown"
            if is_accepted and entry.message_id and entry.source:
                identity = (entry.message_id, entry.source)
                event = events.setdefault(identity, EventTrace(*identity, []))
                if entry.stored_at and entry.status in ("waiting", "dead"):
                    is_dead = entry.status == "dead"
                    event.pending.append(
                        PendingDelivery(
                            entry.receiver,
                            "dead" if is_dead else "waiting",
                            entry.attempts,
                            entry.stored_at,
                        )
                    )
        return TraceResponse(list(events.values()), trace.is_partial, self._has_broker)
