"""Consumes a queue that another program has declared, for `App.consume`."""

import asyncio
from time import monotonic
from typing import override

from sendoff.bus.health import HealthReporter
from sendoff.bus.inbox import Inbox
from sendoff.bus.outbox_lease import LEASE_DURATION, LEASE_RENEWAL_INTERVAL
from sendoff.bus.receiver import Receiver
from sendoff.bus.sender import SenderStore
from sendoff.bus.transport import Consumer, Transport
from sendoff.core.routing import Binding
from sendoff.errors import BusError

LEASE_POLL_INTERVAL = 0.25


class QueueReceiver(Receiver):
    """Passes the messages of the broker's `queue` to the inbox of `system`.

    The queue may allow several active consumers, which would reorder its messages. So only the
    worker that holds a lease consumes it.
    """

    def __init__(
        self, store: SenderStore, transport: Transport, system: str, queue: str, worker_id: int
    ) -> None:
        super().__init__(store, transport.select_queue(queue), system)
        self._inbox = Inbox(store, system, queue)
        self._reporter = HealthReporter(store, system, "receiving", transport.display_name, queue)
        self._lease_store = store
        self._lease_name = f"sendoff:consume:{system}:{queue}"
        self._worker_id = worker_id
        self._renewed_at = 0.0

    @override
    async def _run_connection(self) -> None:
        polled_at = monotonic()
        if not await self._acquire_lease():
            self.has_attempted_connection, self._idle_at = True, polled_at
            await self._wait_for_wakeup(LEASE_POLL_INTERVAL)
            return
        try:
            await super()._run_connection()
        finally:
            await asyncio.to_thread(
                self._lease_store.release_lease, self._lease_name, self._worker_id
            )

    @override
    async def _read_bindings(self) -> list[Binding]:
        return []

    @override
    async def _maintain_bindings(self, consumer: Consumer) -> None:
        """Renew the lease. The queue's bindings belong to the program that declared it."""
        is_due = monotonic() >= self._renewed_at + LEASE_RENEWAL_INTERVAL
        if is_due and not await self._acquire_lease():
            raise BusError("the lease on the queue expired, and another worker consumes it")

    async def _acquire_lease(self) -> bool:
        requested_at = monotonic()
        is_acquired = await asyncio.to_thread(
            self._lease_store.acquire_lease, self._lease_name, self._worker_id, LEASE_DURATION
        )
        self._renewed_at = requested_at
        return is_acquired
