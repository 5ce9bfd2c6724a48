"""Stores the messages that an App receives, each in one commit with its deduplication key."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from msgspec.structs import replace

from sendoff.bus.deduplicated_insert import insert_deduplicated
from sendoff.bus.deduplication import Deduplicator, reject_conflict
from sendoff.bus.subscriptions import RoutingStore, SubscriptionSet
from sendoff.core.admission import CapacityExceeded
from sendoff.core.attachment_reference import get_attachment_prefix
from sendoff.core.fanout import DeliveryPlan, format_unroutable_error
from sendoff.core.fifo_batches import FifoBatchBuilder, is_move_full
from sendoff.core.message import (
    KEYED_OVERFLOW_PREFIX,
    OUTBOX,
    UNROUTABLE_TASK,
    Message,
    get_inbox_dead_letter_queue,
    get_overflow_queue,
    get_publish_task,
)
from sendoff.core.message_move import (
    InsertMessagesRequest,
    MessageBatch,
    PeekRequest,
    RejectedMessage,
    StaleRequest,
)

# Returns a request for a prefix of the messages, and the length of that prefix.
type InsertPlanner = Callable[[Sequence[Message], Deduplicator], tuple[InsertMessagesRequest, int]]


class Inbox:
    """Deduplicates the messages that `system` receives, and inserts their deliveries.

    The `now` arguments are by the inbox's clock, which counts the seconds spent connected. The
    inbox of a `consumed_queue` has its own clock, and its own deduplication keys.
    """

    def __init__(self, store: RoutingStore, system: str, consumed_queue: str | None = None) -> None:
        self._store = store
        self._system = system
        self._dead_letter_queue = get_inbox_dead_letter_queue(system)
        self._consumed_queue = consumed_queue
        self._dedup_scope = " ".join(filter(None, (self._dead_letter_queue, consumed_queue)))
        self._subscriptions: SubscriptionSet | None = None
        # Why the last call stored nothing.
        self.capacity_error: CapacityExceeded | None = None
        # Names the full queue, if an overflow queue of this system had messages at the last call.
        self.overflow_reason: str | None = None

    def store_messages(
        self, messages: Sequence[Message], now: float, *, may_overflow: bool = False
    ) -> int:
        """Store a prefix of `messages` from the bus, and return its length.

        With `may_overflow`, deliveries for a full queue go to its overflow queue.
        """
        batch = self.check_overflow()
        # These queues can hold earlier messages of the same keys. The router preserves that order.
        uses_outbox = bool(batch.jobs or batch.overflow_queues)
        overflow_queues: set[str] = set()
        plan_insert = partial(self._plan_deliveries, uses_outbox, overflow_queues)
        while not (stored_count := self._commit_prefix(messages, now, plan_insert)):
            if not may_overflow or not self.capacity_error:
                break
            full_queue = self.capacity_error.queue
            if not (added := self._map_overflow_queues()[full_queue] - overflow_queues):
                break
            overflow_queues |= added
            self.overflow_reason = f'queue "{full_queue}" is full'
        return stored_count

    def forward_messages(self, messages: Sequence[Message], now: float) -> int:
        """Append a prefix of `messages` to the local outbox for this system. Return its length."""
        return self._commit_prefix(messages, now, self._plan_forwarding)

    def check_overflow(self) -> MessageBatch:
        """Update `overflow_reason`, and return the first message of the local outbox."""
        batch = self._store.peek_messages(PeekRequest(OUTBOX, 1))
        self.overflow_reason = None
        for overflow_queue in batch.overflow_queues:
            if quoted_names := [
                f'"{queue}"'
                for queue, overflow_queues in self._map_overflow_queues().items()
                if overflow_queue in overflow_queues
            ]:
                self.overflow_reason = f"queue {' or '.join(quoted_names)} is full"
        return batch

    def _get_subscriptions(self) -> SubscriptionSet:
        self._subscriptions = self._subscriptions or SubscriptionSet(self._store)
        return self._subscriptions

    def _map_overflow_queues(self) -> defaultdict[str, set[str]]:
        """Return the overflow queues of each of this system's subscriber queues."""
        overflow_queues = defaultdict(set)
        for subscription in self._get_subscriptions().list_for_system(self._system):
            destination = subscription.destination
            overflow_queues[destination.queue].add(get_overflow_queue(destination.queue))
            if destination.has_default_queue:
                keyed_queue = f"{KEYED_OVERFLOW_PREFIX}{destination.order_group}"
                overflow_queues[destination.queue].add(keyed_queue)
        return overflow_queues

    def _commit_prefix(
        self, messages: Sequence[Message], now: float, plan_insert: InsertPlanner
    ) -> int:
        """Commit a prefix of `messages` that capacity allows, and return its length."""
        while True:
            result, message_count = insert_deduplicated(
                self._store, partial(plan_insert, messages), self._dedup_scope, now
            )
            match result:
                case list():
                    self.capacity_error = None
                    self._store.notify_listeners()
                    return message_count
                case CapacityExceeded() if message_count == 1:
                    self.capacity_error = result
                    return 0
                case CapacityExceeded():
                    messages = messages[: max(1, min(message_count // 2, result.capacity))]
                case StaleRequest():
                    self._subscriptions = None

    def _create_request(self) -> InsertMessagesRequest:
        revision = self._get_subscriptions().expected_revision
        return InsertMessagesRequest(
            self._dead_letter_queue, expected_revision=revision, app=self._system
        )

    def _plan_deliveries(
        self,
        uses_outbox: bool,
        overflow_queues: set[str],
        messages: Sequence[Message],
        deduplicator: Deduplicator,
    ) -> tuple[InsertMessagesRequest, int]:
        request, deliveries, outbox = self._create_request(), DeliveryPlan(), FifoBatchBuilder()
        message_count = 0
        for message in messages:
            if is_move_full(deliveries.delivery_count, deliveries.byte_count):
                break
            message_count += 1
            if self._admit_message(message, request, deduplicator, deliveries) and uses_outbox:
                _append_to_outbox(outbox, message)
        request.batches = outbox.build_batches() or deliveries.build_batches(overflow_queues)
        return request, message_count

    def _plan_forwarding(
        self, messages: Sequence[Message], deduplicator: Deduplicator
    ) -> tuple[InsertMessagesRequest, int]:
        request, outbox = self._create_request(), FifoBatchBuilder()
        for message in filter(deduplicator.add_identity, messages):
            _append_to_outbox(outbox, replace(message, receiver=self._system))
        request.batches = outbox.build_batches()
        return request, len(messages)

    def _admit_message(
        self,
        message: Message,
        request: InsertMessagesRequest,
        deduplicator: Deduplicator,
        deliveries: DeliveryPlan,
    ) -> bool:
        """Add `message` to `deliveries` and return True, or else count or dead-letter it."""
        classification = "new" if message.decode_error else deduplicator.add_message(message)
        if classification == "duplicate":
            return False
        message.receiver, message.consumed_queue = self._system, self._consumed_queue
        if classification == "conflict":
            request.rejected_messages.append(reject_conflict(message))
            return False
        if message.decode_error:
            task, error = get_publish_task(message.exchange), message.decode_error
        elif destinations := self._get_subscriptions().routes.find_destinations(message):
            deliveries.add_message(message, message.to_payload(), destinations, message.expires_at)
            return True
        else:
            task, error = UNROUTABLE_TASK, format_unroutable_error(message)
        prefix = get_attachment_prefix(message.attachments)
        request.rejected_messages.append(RejectedMessage(task, message.to_payload(), error, prefix))
        return False


def _append_to_outbox(outbox: FifoBatchBuilder, message: Message) -> None:
    outbox.append(OUTBOX, get_publish_task(message.exchange), message, message.to_payload())
