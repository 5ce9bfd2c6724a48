"""Routes within the database: a message leaves the outbox in the commit of its deliveries."""

import threading
from collections import defaultdict
from contextlib import suppress
from math import inf
from time import monotonic
from typing import override

from msgspec import DecodeError

from sendoff.bus.dead_letter_log import log_dead_letters
from sendoff.bus.overflow_queues import relocate_deliveries
from sendoff.bus.subscriptions import RoutingStore, SubscriptionSet
from sendoff.core.admission import CapacityExceeded
from sendoff.core.fanout import (
    DeliveryPlan,
    dead_letter_message,
    dead_letter_unreadable,
    dead_letter_unroutable,
)
from sendoff.core.fifo_batches import is_move_full
from sendoff.core.message import OUTBOX, decode_message
from sendoff.core.message_move import MessageBatch, MoveMessagesRequest, PeekRequest, StaleRequest
from sendoff.core.outcome import EXPIRED_ERROR
from sendoff.errors import StoreError
from sendoff.runtime.background_service import BackgroundService
from sendoff.runtime.wakeup import WakeupEvent
from sendoff.worker.poller import POLL_BACKOFF

MAX_BATCH_SIZE = 2500
MIN_BATCH_GROWTH = 8
# After this many seconds with no message, notifications are assumed to concern jobs, and ignored.
NOTIFICATION_TIMEOUT = 60.0
# How long a router waits after another has moved the same messages first.
CONTENTION_DELAY = 0.02


class OutboxRouter(BackgroundService):
    """Delivers the local outbox to subscribers' queues, and retries those that were full."""

    def __init__(self, store: RoutingStore, *, expects_messages: bool) -> None:
        self._store = store
        self._subscriptions: SubscriptionSet | None = None
        # Whether every overflowed delivery is in the queue that `_subscriptions` assigns to it.
        self._is_relocated = False
        self._batch_sizes: defaultdict[str, int] = defaultdict(lambda: MAX_BATCH_SIZE)
        self._notified_until = inf if expects_messages else 0.0
        self._due_in: float | None = None
        self._had_contention = False
        self._wakeup = WakeupEvent()
        self._stopped = threading.Event()
        self._lock = threading.Lock()

    @override
    def run(self, stopped: threading.Event) -> None:
        self._stopped, poll_interval = stopped, POLL_BACKOFF.initial
        while not stopped.is_set():
            is_active = False
            with suppress(StoreError):  # The dispatcher reports outages.
                is_active = self.process_pending()
            if self._had_contention:
                stopped.wait(CONTENTION_DELAY)
            if not is_active:
                started_at, delay = monotonic(), get_poll_delay(poll_interval, self._due_in)
                self._wakeup.wait(delay)
                is_active = monotonic() - started_at < delay
            poll_interval = POLL_BACKOFF.get_next_delay(0 if is_active else poll_interval)

    @override
    def notify(self) -> None:
        if monotonic() < self._notified_until or self._stopped.is_set():
            self._wakeup.set()

    @override
    def process_pending(self) -> bool:
        with self._lock:
            self._had_contention = False
            batch = self._peek_messages(OUTBOX)
            self._due_in = batch.due_in
            if not self._is_relocated and (batch.jobs or batch.overflow_queues):
                self._subscriptions = SubscriptionSet(self._store)
                self._is_relocated = relocate_deliveries(
                    self._store, self._subscriptions, self._peek_messages(OUTBOX).overflow_queues
                )
                batch = self._peek_messages(OUTBOX)
            # While an overflow queue has deliveries, newer ones are appended to it.
            occupied = frozenset(batch.overflow_queues)
            has_more = self._is_relocated and self._route_batch(OUTBOX, batch, occupied)
            for queue in batch.overflow_queues:
                has_more |= self._route_batch(queue, self._peek_messages(queue), occupied - {queue})
            return has_more or (batch.due_in is not None and batch.due_in <= 0)

    def _peek_messages(self, queue: str) -> MessageBatch:
        return self._store.peek_messages(PeekRequest(queue, self._batch_sizes[queue]))

    def _route_batch(
        self, queue: str, batch: MessageBatch, overflow_queues: frozenset[str]
    ) -> bool:
        """Move a prefix of `batch` out of `queue`. Returns whether to poll again immediately."""
        if not batch.jobs or not self._subscriptions:
            return False
        self._notified_until = max(self._notified_until, monotonic() + NOTIFICATION_TIMEOUT)
        request, deliveries = _plan_move(queue, batch, self._subscriptions)
        message_count = len(request.removed_ids)
        while True:
            request.batches = deliveries.build_batches(overflow_queues)
            match result := self._store.move_messages(request):
                # A delivery that is already in its overflow queue stays there.
                case CapacityExceeded() if added := (
                    deliveries.list_overflow_queues(result.queue) - overflow_queues - {queue}
                ):
                    overflow_queues |= added
                case CapacityExceeded():
                    self._batch_sizes[queue] = max(1, min(message_count // 2, result.capacity))
                    return message_count > 1
                case StaleRequest(is_revision_outdated):
                    self._is_relocated &= not is_revision_outdated
                    self._had_contention = not is_revision_outdated
                    return True
                case list():
                    batch_size = 2 * message_count + MIN_BATCH_GROWTH
                    self._batch_sizes[queue] = min(batch_size, MAX_BATCH_SIZE)
                    log_dead_letters(queue, request.final_states)
                    self._store.notify_listeners()
                    return True
                case _:
                    return True


def get_poll_delay(poll_interval: float, due_in: float | None) -> float:
    """Return `poll_interval`, or less if a delayed message is due in `due_in` seconds."""
    return min(poll_interval, max(due_in or poll_interval, 0.001))


def _plan_move(
    queue: str, batch: MessageBatch, subscriptions: SubscriptionSet
) -> tuple[MoveMessagesRequest, DeliveryPlan]:
    """Return a request that removes a prefix of `batch`, and the deliveries of those messages."""
    request = MoveMessagesRequest(queue, expected_revision=subscriptions.expected_revision)
    deliveries = DeliveryPlan()
    for job in batch.jobs:
        try:
            message = decode_message(job.payload)
        except DecodeError as decode_error:
            request.final_states.append(dead_letter_unreadable(job.id, str(decode_error)))
            continue
        is_expired = job.expires_at and job.expires_at <= batch.now
        if error := message.decode_error or (is_expired and EXPIRED_ERROR):
            request.final_states.append(dead_letter_message(job.id, message, error))
        elif (destinations := subscriptions.routes.find_destinations(message)) or message.droppable:
            request.finished_ids.append(job.id)
            expires_at = job.expires_at or message.expires_at
            deliveries.add_message(message, job.payload, destinations, expires_at)
            if is_move_full(deliveries.delivery_count, deliveries.byte_count):
                break
        else:
            request.final_states.append(dead_letter_unroutable(job.id, message))
    return request, deliveries
