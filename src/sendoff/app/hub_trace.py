"""Adds the hub's view to the trace of the messages that an App has published."""

import asyncio

from sendoff.bus.system import System
from sendoff.core.message_trace import MessageTrace, TraceEntry, TraceStatus
from sendoff.monitoring.message_trace import list_departed_entries, list_unknown_entries


def add_hub_entries(trace: MessageTrace, system: System, id_or_key: str) -> MessageTrace:
    """Return `trace` with what the hub of `system` reports. Raises BusError if that fails.

    `trace` is returned unchanged if the bus is not a hub.
    """
    sent_by_id = {
        entry.message_id: entry
        for entry in trace
        if entry.status == "sent" and entry.source == system.name and entry.message_id
    }
    if not system.open_bus or not (
        response := asyncio.run(system.open_bus().trace_events(id_or_key, list(sent_by_id)))
    ):
        return trace
    pending = [
        TraceEntry(
            side="hub",
            status=delivery.status,
            message_id=event.id,
            source=event.source,
            receiver=delivery.receiver,
            attempts=delivery.attempts,
            stored_at=delivery.accepted_at,
        )
        for event in response.events
        for delivery in event.pending
    ]
    entries = [*trace, *pending]
    if not response.partial:
        accepted = (
            sent_by_id.get(event.id)
            or TraceEntry(side="hub", status="waiting", message_id=event.id, source=event.source)
            for event in response.events
            if not event.pending
        )
        status: TraceStatus = "forwarded" if response.has_broker else "acknowledged"
        entries += list_departed_entries(accepted, pending, status)
        entries += list_unknown_entries(entries, [system.name])
    return MessageTrace(entries, is_partial=trace.is_partial or response.partial)
