"""Builds the insert batches for FIFO message queues: outboxes and a hub's receiver queues."""

from collections import defaultdict

from sendoff.core.attachment_reference import get_attachment_prefix
from sendoff.core.claim import MAX_CLAIM_BYTES
from sendoff.core.job import InsertBatch, JobAttributes
from sendoff.core.message import WHOLE_QUEUE_KEY, Message

MAX_DELIVERIES_PER_MOVE = 10_000


def is_move_full(delivery_count: int, payload_bytes: int) -> bool:
    """Return whether further messages must wait for the next commit."""
    return delivery_count >= MAX_DELIVERIES_PER_MOVE or payload_bytes >= MAX_CLAIM_BYTES


class FifoBatchBuilder:
    """Groups payloads into as few insert batches as preserve the order within each queue."""

    def __init__(self) -> None:
        self._delivery_count = self._payload_bytes = 0
        self._batches: defaultdict[str, list[InsertBatch]] = defaultdict(list)

    @property
    def is_full(self) -> bool:
        """Whether further messages must wait for the next commit."""
        return is_move_full(self._delivery_count, self._payload_bytes)

    @property
    def queues(self) -> list[str]:
        """The queues that have payloads."""
        return list(self._batches)

    def append(self, queue: str, task: str, message: Message, payload: str) -> None:
        """Append `payload`, an encoding of `message`, to `queue` as a job of `task`."""
        self._delivery_count += 1
        self._payload_bytes += len(payload)
        batches, prefix = self._batches[queue], get_attachment_prefix(message.attachments)
        last = batches[-1].attributes if batches else None
        if last is None or last.task != task or last.attachment_prefix != prefix:
            attributes = JobAttributes(
                task, queue, order_key=WHOLE_QUEUE_KEY, attachment_prefix=prefix
            )
            batches.append(InsertBatch(attributes, []))
        batches[-1].payloads.append(payload)

    def build_batches(self) -> list[InsertBatch]:
        """Return the batches of all queues."""
        return [batch for batches in self._batches.values() for batch in batches]
