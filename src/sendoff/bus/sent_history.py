"""Builds the history's rows for the messages that a bus has confirmed."""

from msgspec import Raw

from sendoff.core.history import DEFAULT_POLICY, HistoryChunk, HistoryEntry, HistoryRow, build_row
from sendoff.core.message import Message, get_bus_outbox, get_publish_task
from sendoff.core.message_move import PendingMessage

_NO_BODY = Raw(b"null")


class SentHistoryWriter:
    """Collects a record of each message that `system` sends, to keep for `retention` seconds.

    A record identifies its message. It has neither the body nor the headers, since the sender does
    not know which of their values the receivers declare as sensitive.
    """

    def __init__(self, system: str, retention: float) -> None:
        self._system = system
        self._retention = retention
        self._entries: list[HistoryEntry] = []

    def add_message(self, job: PendingMessage, message: Message) -> None:
        """Add the record of `message`, which is stored as `job`, unless `retention` is 0."""
        if not self._retention:
            return
        subject = message.attributes.get("subject")
        payload = Message(
            message.exchange,
            message.key,
            _NO_BODY,
            message.order_key,
            attributes={} if subject is None else {"subject": subject},
            source=message.source,
            id=message.id,
        ).to_payload()
        task, created_at = get_publish_task(message.exchange), int(job.created_at * 1e6)
        self._entries.append(HistoryEntry(job.id, task, payload, created_at, 0, 0, None))

    def pop_row(self, now: float) -> HistoryRow | None:
        """Remove the added records, and return their row, or None if there are none."""
        entries, self._entries = self._entries, []
        if not entries:
            return None
        queue = get_bus_outbox(self._system)
        chunk = HistoryChunk(queue, "done", now, self._retention, entries, self._system)
        return build_row(chunk, {entry.task: DEFAULT_POLICY for entry in entries})
