"""Assembles the hub's services and runs their background tasks, independently of HTTP."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING

from msgspec import Raw

from sendoff.bus.transports.http.contract import MAX_BATCH_EVENTS, Delivery
from sendoff.core.hub_queues import BROKER_OUTBOX, HUB
from sendoff.core.hub_registry import PRIVATE_EXCHANGE_PREFIX
from sendoff.core.message import decode_message
from sendoff.core.message_move import PeekRequest
from sendoff.errors import AttachmentError, ConfigurationError, StoreError
from sendoff.hub.attachments import AttachmentService
from sendoff.hub.database import AsyncStore
from sendoff.hub.delivery import DeliveryReceipt, DeliveryService, ReceiveRequest
from sendoff.hub.errors import HttpError
from sendoff.hub.publish import PublishService
from sendoff.hub.request_log import HubCounters
from sendoff.hub.trace import TraceService
from sendoff.runtime.extras import require_extra
from sendoff.stores.protocol import Store
from sendoff.stores.roles import MessageStore

if TYPE_CHECKING:
    from sendoff.hub.broker import BrokerBridge

log = logging.getLogger("sendoff")

GARBAGE_COLLECTION_INTERVAL = 600.0
SENDER_STOP_TIMEOUT = 2.0


class Hub:
    """One hub process. With `broker_url`, events reach their receivers through RabbitMQ."""

    def __init__(
        self, store: Store, attachments: AttachmentService, broker_url: str | None
    ) -> None:
        self.database = AsyncStore(store)
        self.attachments = attachments
        attachments.record_location(store)
        self.counters = HubCounters()
        self.delivery = DeliveryService(self.database)
        self.publisher = PublishService(
            self.database, self._notify_queues, has_broker=broker_url is not None
        )
        self.tracer = TraceService(store, has_broker=broker_url is not None)
        self._broker: BrokerBridge | None = None
        if broker_url is None:
            _require_empty_broker_outbox(store)
        else:
            require_extra("--bus", "rabbitmq")
            from sendoff.hub import broker

            self._broker = broker.BrokerBridge(broker_url, self.database, self.delivery)

    @asynccontextmanager
    async def run_background_tasks(self) -> AsyncIterator[None]:
        """Run the tasks during the `with` block. If one fails, the block is cancelled."""
        self._loop, stopped, broker = asyncio.get_running_loop(), threading.Event(), self._broker
        threading.Thread(
            target=self.database.store.listen_for_jobs,
            args=(self._wake_poller, stopped),
            daemon=True,
        ).start()
        try:
            async with asyncio.TaskGroup() as group:
                coroutines = [
                    self.delivery.poll_queues(),
                    self._collect_attachments(),
                    self.publisher.poll_retried_events(),
                ]
                coroutines += [broker.maintain_bindings(), broker.sender.run()] if broker else []
                tasks = [group.create_task(coroutine) for coroutine in coroutines]
                yield
                if broker:
                    broker.sender.stop()
                    await broker.close()
                    await asyncio.wait(tasks[-1:], timeout=SENDER_STOP_TIMEOUT)
                for task in tasks:
                    task.cancel()
        finally:
            stopped.set()
            self.database.close()

    async def receive_events(self, token: str, system: str, request: ReceiveRequest) -> Delivery:
        """Lease a batch for `system`. Raises if `token` is no longer valid after the wait."""
        broker = self._broker
        with broker.get_consumer(system).keep_running() if broker else nullcontext():
            if broker and not request.timeout and not await self.delivery.has_events(system):
                await broker.catch_up(system)
            jobs = await self.delivery.lease_batch(system, request)
        receipt = DeliveryReceipt(system, request.holder_id, [job.id for job in jobs])
        try:
            await self.database.authenticate_token(token)
        except HttpError:
            await self.delivery.release_batch(receipt)
            raise
        if request.is_cancelled and jobs:
            await self.delivery.release_batch(receipt)
            jobs = []
        return Delivery(str(receipt) if jobs else None, [Raw(job.payload) for job in jobs])

    async def has_events(self, system: str) -> bool:
        """Return whether `system` has an unacknowledged event. True if the broker times out."""
        is_unknown = self._broker is not None and not await self._broker.catch_up(system)
        return is_unknown or await self.delivery.has_events(system)

    def _notify_queues(self, queues: list[str]) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self.delivery.wake_requests, queues)
            if self._broker and BROKER_OUTBOX in queues:
                self._broker.sender.wake()

    def _wake_poller(self) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self.delivery.wake_poller)

    async def _collect_attachments(self) -> None:
        # The store has no record of the files that messages on a broker refer to.
        collect_garbage = partial(
            self.attachments.collect_garbage, self.database.store, deletes_files=not self._broker
        )
        while True:
            try:
                await asyncio.to_thread(collect_garbage)
                if quotas := self.attachments.quotas:
                    for system in self.database.registry.systems:
                        await quotas.measure_usage(system)
            except (AttachmentError, StoreError) as error:
                log.warning("Cannot delete unused attachments, and will retry: %s", error)
            await asyncio.sleep(GARBAGE_COLLECTION_INTERVAL)


def _require_empty_broker_outbox(store: MessageStore) -> None:
    """Raise if the outbox has events for HTTP receivers, which new events would overtake."""
    for job in store.peek_messages(PeekRequest(BROKER_OUTBOX, MAX_BATCH_EVENTS)).jobs:
        if (message := decode_message(job.payload)).source == HUB:
            raise ConfigurationError(
                f'"{BROKER_OUTBOX}" has events for system '
                f'"{message.exchange.removeprefix(PRIVATE_EXCHANGE_PREFIX)}": run with --bus '
                "until every receiver has emptied its queue"
            )
