"""Converts the job records of messages to the entries of a trace, and orders those entries."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Literal

from msgspec import DecodeError, Struct, json

from sendoff.core.hub_queues import BROKER_OUTBOX, HUB, HUB_DEAD_LETTERS, RECEIVER_QUEUE_PREFIX
from sendoff.core.hub_registry import PRIVATE_EXCHANGE_PREFIX
from sendoff.core.job import JobRecord
from sendoff.core.message import (
    OUTBOX,
    DeliveryStatus,
    Message,
    decode_message,
    get_delivery_status,
    is_message,
)
from sendoff.core.text import get_first_line
from sendoff.core.validation import RESERVED_PREFIX

type Side = Literal["sender", "hub", "receiver"]
# The last three describe an event that a hub does not store. `forwarded` implies a broker.
type TraceStatus = DeliveryStatus | Literal["cancelled", "acknowledged", "forwarded", "unknown"]

UNKNOWN_EVENT_ERROR = (
    "The hub has no record of this id: it was restored from an older backup, "
    "the event has no route, or it is more than 30 days old"
)

SIDES: tuple[Side, ...] = ("sender", "hub", "receiver")

# The format of `Message.get_bus_id`.
_GENERATED_ID = re.compile(r"\d+-\d+-([0-9a-f]{16})")


class TraceEntry(Struct, kw_only=True):
    """One message on a sender, a hub or a receiver. Times are Unix timestamps."""

    side: Side
    status: TraceStatus
    message_id: str | None
    source: str | None
    exchange: str | None = None
    routing_key: str | None = None
    order_key: str | None = None
    subject: str | None = None
    # On a hub the receiving system, and on a receiver the subscriber.
    receiver: str | None = None
    job_id: int | None = None
    attempts: int = 0
    error: str | None = None
    published_at: float | None = None
    stored_at: float | None = None
    finished_at: float | None = None

    def has_identifier(self, id_or_key: str) -> bool:
        """Return whether `id_or_key` is the message's id, its order key or its subject."""
        return id_or_key in (self.message_id, self.order_key, self.subject)


class MessageTrace(list[TraceEntry]):
    """Entries by message in publication order, and for each message from sender to receiver.

    `is_partial` is true if the search reached its limit or its timeout, and may have missed some.
    `omits_delivered_events` is true if a hub was searched by key without the sender's event ids.
    """

    def __init__(
        self,
        entries: Iterable[TraceEntry] = (),
        *,
        is_partial: bool = False,
        omits_delivered_events: bool = False,
    ) -> None:
        entries_by_message: dict[object, list[TraceEntry]] = {}
        for entry in sorted(
            entries, key=lambda entry: (SIDES.index(entry.side), entry.job_id or 0)
        ):
            identity = (entry.source, entry.message_id) if entry.message_id else entry.job_id
            entries_by_message.setdefault(identity, []).append(entry)
        # The history rounds times, so within one side they must not override the order of job ids.
        latest_times = dict.fromkeys(SIDES, 0.0)

        def get_sort_time(group: list[TraceEntry]) -> float:
            side = group[0].side
            latest_times[side] = max(latest_times[side], _get_publication_time(group))
            return latest_times[side]

        groups = sorted(entries_by_message.values(), key=get_sort_time)
        super().__init__(entry for group in groups for entry in group)
        self.is_partial = is_partial
        self.omits_delivered_events = omits_delivered_events

    def list_notes(self) -> list[str]:
        """Return a sentence for each reason that entries may be missing."""
        notes = []
        if self.is_partial:
            notes.append(
                "The search reached its limit or its timeout, so older entries may be missing."
            )
        if self.omits_delivered_events:
            notes.append(
                "A hub keeps only the ids of delivered events, so this key may have events that "
                "are not shown. Trace an event's id, or trace the key on its sender's store."
            )
        elif not self:
            notes.append(
                "The text must match exactly. A store has only its own side of a message, and a "
                "finished message only for the history's retention."
            )
        return notes


class _StoredEvent(Struct):
    """The attributes that a trace shows of a CloudEvent in a hub's queue."""

    id: str
    source: str
    exchange: str
    type: str
    routingkey: str | None = None
    partitionkey: str | None = None
    subject: str | None = None


def get_search_text(id_or_key: str) -> str:
    """Return text that each record with `id_or_key` contains. An outbox stores a part of an id."""
    return match[1] if (match := _GENERATED_ID.fullmatch(id_or_key)) else id_or_key


def build_trace_entry(job: JobRecord) -> TraceEntry | None:
    """Return the entry for `job`, or None if it is neither a message nor a delivery."""
    with suppress(DecodeError):  # Arguments that were stored unchecked may only look like one.
        if job.queue.startswith(RECEIVER_QUEUE_PREFIX):
            receiver = job.queue.removeprefix(RECEIVER_QUEUE_PREFIX)
            return _add_job_fields(_describe_event(job.payload, receiver), job)
        if is_message(job.payload):
            return _add_job_fields(_describe_message(decode_message(job.payload), job), job)
    return None


def _describe_event(text: str | bytes, receiver: str) -> TraceEntry:
    event = json.decode(text, type=_StoredEvent)
    return TraceEntry(
        side="hub",
        status="waiting",
        message_id=event.id,
        source=event.source,
        exchange=event.exchange,
        routing_key=event.type if event.routingkey is None else event.routingkey,
        order_key=event.partitionkey,
        subject=event.subject,
        receiver=receiver,
    )


def _describe_message(message: Message, job: JobRecord) -> TraceEntry:
    if message.source == HUB and message.exchange.startswith(PRIVATE_EXCHANGE_PREFIX):
        system = message.exchange.removeprefix(PRIVATE_EXCHANGE_PREFIX)
        return _describe_event(bytes(message.body), system)
    side: Side = "receiver"
    receiver = message.destination.task if message.destination else message.receiver
    if job.queue in (BROKER_OUTBOX, HUB_DEAD_LETTERS):
        side = "hub"
    elif job.queue.startswith(OUTBOX) and not receiver:
        side = "sender"
    elif not job.queue.startswith(RESERVED_PREFIX):
        receiver = job.task
    subject = message.attributes.get("subject")
    return TraceEntry(
        side=side,
        status="waiting",
        message_id=message.get_bus_id(job.id, job.created_at),
        source=message.source,
        exchange=message.exchange,
        routing_key=message.key,
        order_key=message.order_key or job.order_key or None,
        subject=None if subject is None else str(subject),
        receiver=receiver,
        published_at=message.time or (job.created_at if side == "sender" else None),
    )


def _add_job_fields(entry: TraceEntry, job: JobRecord) -> TraceEntry:
    is_cancelled = job.state == "cancelled"
    status = get_delivery_status(job.queue, job.task, job.state)
    entry.status = "cancelled" if is_cancelled else status
    entry.job_id, entry.attempts = job.id, job.attempts
    entry.stored_at, entry.finished_at = job.created_at, job.finished_at
    if job.failures and job.state != "done":
        entry.error = get_first_line(job.failures[-1].error)
    return entry


def _get_publication_time(entries: list[TraceEntry]) -> float:
    times = (entry.published_at or entry.stored_at for entry in entries)
    return next(filter(None, times), 0)
