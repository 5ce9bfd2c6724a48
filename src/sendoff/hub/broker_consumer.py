"""Moves a receiver's events from its broker queue to its queue in the hub's store.

The consumer runs only while the receiver polls, and refills the store's queue only when that is
empty. So a backlog stays on the broker, and delivery works as it does without a broker.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import monotonic

from sendoff.bus.deduplication import Deduplicator, reject_conflict
from sendoff.bus.prefetch_drain import store_prefetched
from sendoff.bus.transport import Consumer, Transport
from sendoff.core.hub_registry import build_private_binding, get_receiver_queue
from sendoff.core.message import Message
from sendoff.core.message_move import RejectedMessage
from sendoff.errors import BusError, QueueFull, StoreError
from sendoff.hub.admission import admit_message
from sendoff.hub.database import AsyncStore
from sendoff.hub.delivery import DeliveryService
from sendoff.hub.events import HubEvent
from sendoff.hub.fanout import HubDeliveryPlan, insert_events

PREFETCH_COUNT = 250
# The connection stays open for this long after the receiver's last request.
IDLE_TIMEOUT = 5.0
POLL_INTERVAL = 0.25
RECONNECT_DELAY = 1.0
CATCH_UP_TIMEOUT = 5.0
# A broker closes a channel that leaves a delivery unacknowledged for too long.
PREFETCH_TIMEOUT = 30.0
QUIET_INTERVAL = 1.0
DRAIN_POLL_INTERVAL = 0.01


class BrokerConsumer:
    """Consumes the broker queue of one HTTP receiver, `system`, on demand."""

    def __init__(
        self, transport: Transport, system: str, database: AsyncStore, delivery: DeliveryService
    ) -> None:
        self._transport = transport
        self._system = system
        self._database = database
        self._delivery = delivery
        self._task: asyncio.Task[None] | None = None
        self._request_count = 0
        self._last_request_at = self._caught_up_at = 0.0
        # The event on which the current `catch_up` calls wait.
        self._catch_up_request: asyncio.Event | None = None
        self._wakeup = asyncio.Event()

    @contextmanager
    def keep_running(self) -> Iterator[None]:
        """Consume during the `with` block, and for IDLE_TIMEOUT seconds after it."""
        self._request_count += 1
        self._wakeup.set()
        if not self._task or self._task.done():
            self._task = asyncio.create_task(self._run())
        try:
            yield
        finally:
            self._request_count -= 1
            self._last_request_at = monotonic()

    async def catch_up(self) -> bool:
        """Wait until the store's queue has events or the broker's is empty. False on timeout."""
        request = self._catch_up_request = self._catch_up_request or asyncio.Event()
        with self.keep_running(), suppress(TimeoutError):
            await asyncio.wait_for(request.wait(), CATCH_UP_TIMEOUT)
        return request.is_set()

    async def close(self) -> None:
        """Stop consuming and disconnect."""
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    @property
    def _is_in_use(self) -> bool:
        return self._request_count > 0 or monotonic() < self._last_request_at + IDLE_TIMEOUT

    async def _run(self) -> None:
        while self._is_in_use:
            try:
                request = self._catch_up_request
                self._wakeup.clear()
                if await self._delivery.has_events(self._system):
                    await self._wait_for_receiver(request)
                    continue
                bindings = [build_private_binding(self._system)]
                async with self._transport.open_consumer(bindings, PREFETCH_COUNT) as consumer:
                    await self._consume_messages(consumer)
                    await self._drain_consumer(consumer)
            except BusError, StoreError, QueueFull:  # The sender and the requests report outages.
                await asyncio.sleep(RECONNECT_DELAY)

    async def _consume_messages(self, consumer: Consumer) -> None:
        deadline = monotonic() + PREFETCH_TIMEOUT
        while self._is_in_use and monotonic() < deadline:
            request = self._catch_up_request
            self._wakeup.clear()
            # A draining App sends one request after another, and none can interrupt `receive`.
            is_draining = monotonic() < self._caught_up_at + POLL_INTERVAL
            timeout = DRAIN_POLL_INTERVAL if is_draining else POLL_INTERVAL
            messages = await consumer.receive(0 if request else timeout)
            if messages and await self._delivery.has_events(self._system):
                await self._wait_for_receiver(request)
                continue
            deadline = monotonic() + PREFETCH_TIMEOUT
            if messages:
                await consumer.acknowledge(await self._store_messages(messages))
            elif request and await consumer.is_empty():
                self._complete_request(request)

    async def _drain_consumer(self, consumer: Consumer) -> None:
        async def is_drained(stored_count: int, idle_duration: float) -> bool:
            return (
                stored_count >= PREFETCH_COUNT
                or idle_duration > QUIET_INTERVAL
                or await consumer.is_empty()
            )

        await store_prefetched(consumer, self._store_messages, is_drained, DRAIN_POLL_INTERVAL)

    async def _store_messages(self, messages: list[Message]) -> int:
        """Store a prefix of `messages`, and return its length."""
        database, scope = self._database, get_receiver_queue(self._system)
        count, queues = await database.run_in_thread(
            insert_events, database, scope, messages, self._plan_message
        )
        self._delivery.wake_requests(queues)
        return count

    async def _wait_for_receiver(self, request: asyncio.Event | None) -> None:
        """Complete `request` or else sleep, because the store's queue still has events."""
        if request:
            self._complete_request(request)
        else:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._wakeup.wait(), POLL_INTERVAL)

    def _complete_request(self, request: asyncio.Event) -> None:
        request.set()
        self._catch_up_request, self._caught_up_at = None, monotonic()

    def _plan_message(
        self, message: Message, plan: HubDeliveryPlan, deduplicator: Deduplicator
    ) -> None:
        match admit_message(message, self._system, plan.registry):
            case RejectedMessage() as rejected_message:
                plan.rejected_messages.append(rejected_message)
            case HubEvent() as event:
                match deduplicator.add_message(message):
                    case "new":
                        plan.add_deliveries(event, [self._system])
                    case "conflict":
                        message.receiver = self._system
                        plan.rejected_messages.append(reject_conflict(message))
