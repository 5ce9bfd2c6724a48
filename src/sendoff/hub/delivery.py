"""Delivers each receiver's queue one batch at a time, with long polls that occupy no thread.

A batch is the front of the queue, and its holder has the queue's lease. So an unacknowledged event
is redelivered in its original position, and no event overtakes it until it is dead-lettered.
"""

import asyncio
import re
import secrets
from contextlib import suppress
from hashlib import sha256
from itertools import chain
from time import monotonic
from typing import NamedTuple

from sendoff.bus.transports.http.contract import MAX_BATCH_EVENTS
from sendoff.core.hub_registry import get_receiver_queue
from sendoff.core.message_move import LeaseRequest, PeekRequest, PendingMessage
from sendoff.errors import StoreError
from sendoff.hub.database import AsyncStore
from sendoff.hub.errors import HttpError
from sendoff.hub.redelivery import BatchSelector
from sendoff.worker.poller import POLL_BACKOFF

# The maximum fraction of the time that is spent polling for other processes' events.
MAX_POLL_TIME_FRACTION = 0.1
# From this many queues, one count of the whole store is cheaper than a peek at each queue.
MIN_QUEUES_FOR_COUNT = 20
# A count that finds more jobs per queue is not cheaper, and suspends counting.
MAX_COUNTED_JOBS_PER_QUEUE = 100
COUNT_SUSPENSION_DURATION = 60.0

_RECEIPT = re.compile(rf"([^:]+):([0-9]{{1,18}}):((?:-?[0-9]{{1,18}},){{1,{MAX_BATCH_EVENTS}}})")


class DeliveryReceipt(NamedTuple):
    """Identifies a leased batch completely, so that any hub process can acknowledge it."""

    system: str
    holder_id: int
    job_ids: list[int]

    def __str__(self) -> str:
        return f"{self.system}:{self.holder_id}:{','.join(map(str, self.job_ids))}"

    @classmethod
    def parse(cls, text: str, caller: str) -> DeliveryReceipt:
        """Parse a receipt, which must have been issued to the system `caller`."""
        if not (match := _RECEIPT.fullmatch(f"{text},")):
            raise HttpError(400, "the receipt is malformed: send it exactly as it was received")
        if match[1] != caller:
            raise HttpError(403, f'the receipt was not issued to system "{caller}"')
        return cls(caller, int(match[2]), [int(job_id) for job_id in match[3][:-1].split(",")])


class ReceiveRequest:
    """A long poll for one batch. Requests with the same `consumer` name share a lease."""

    def __init__(
        self,
        limit: int,
        timeout: float,
        lease_duration: float,
        consumer: str | None,
        max_attempts: int,
    ) -> None:
        self.limit = limit
        self.timeout = timeout
        self.lease_duration = lease_duration
        self.max_attempts = max_attempts
        seed = sha256(consumer.encode()).digest() if consumer else secrets.token_bytes(7)
        self.holder_id = int.from_bytes(seed[:7])
        self.is_cancelled = False
        self.wakeup = asyncio.Event()

    def cancel(self) -> None:
        """End the poll, because the client has disconnected or the server is stopping."""
        self.is_cancelled = True
        self.wakeup.set()


class DeliveryService:
    """Leases, acknowledges and returns batches, and wakes the requests that wait for one."""

    def __init__(self, database: AsyncStore) -> None:
        self._database = database
        self._store = database.store
        self._selector = BatchSelector(database.store)
        self._requests_by_queue: dict[str, list[ReceiveRequest]] = {}
        self._poller_wakeup = asyncio.Event()
        self._count_suspended_until = 0.0
        self._is_closed = False

    def wake_requests(self, queues: list[str]) -> None:
        """Wake the first waiting request of each of `queues`. It wakes the next when it ends."""
        for queue in queues:
            if requests := self._requests_by_queue.get(queue):
                requests[0].wakeup.set()

    def wake_poller(self) -> None:
        """Wake `poll_queues`, because another process may have inserted events."""
        self._poller_wakeup.set()

    def close(self) -> None:
        """End all current and future long polls."""
        self._is_closed = True
        for request in chain(*self._requests_by_queue.values()):
            request.cancel()

    async def has_events(self, system: str) -> bool:
        """Return whether the queue of `system` has an unacknowledged event."""
        queue = get_receiver_queue(system)
        return bool(await self._database.run_in_thread(self._find_nonempty_queues, [queue]))

    async def lease_batch(self, system: str, request: ReceiveRequest) -> list[PendingMessage]:
        """Lease and return the first events for `system`, or none after `request.timeout`."""
        queue, deadline = get_receiver_queue(system), monotonic() + request.timeout
        lease = LeaseRequest(queue, request.limit, request.holder_id, request.lease_duration)
        waiting_requests = self._requests_by_queue.setdefault(queue, [])
        waiting_requests.append(request)
        try:
            while not request.is_cancelled and not self._is_closed:
                request.wakeup.clear()
                jobs = await self._database.run_in_thread(
                    self._selector.select_batch, lease, request.max_attempts
                )
                if jobs or (remaining := deadline - monotonic()) <= 0:
                    return jobs
                # Lease expiry sends no notification. `poll_queues` detects it.
                with suppress(TimeoutError):
                    await asyncio.wait_for(request.wakeup.wait(), remaining)
            return []
        finally:
            waiting_requests.remove(request)
            if not waiting_requests:
                del self._requests_by_queue[queue]
            self.wake_requests([queue])

    async def release_batch(
        self, receipt: DeliveryReceipt, *, acknowledged_count: int = 0, delay: float = 0
    ) -> None:
        """Delete the first `acknowledged_count` events, and redeliver the rest after `delay`."""
        queue = get_receiver_queue(receipt.system)

        def update_store() -> None:
            if acknowledged_ids := receipt.job_ids[:acknowledged_count]:
                self._store.ack_messages(queue, acknowledged_ids)
            if delay:
                self._store.acquire_lease(queue, receipt.holder_id, delay)
            else:
                self._store.release_lease(queue, receipt.holder_id)

        await self._database.run_in_thread(update_store)
        self.wake_requests([queue])

    async def poll_queues(self) -> None:
        """Until cancelled, wake the waiting requests whose queues have events."""
        delay = POLL_BACKOFF.initial
        while True:
            started_at, queues = monotonic(), list(self._requests_by_queue)
            with suppress(StoreError):  # Requests report outages.
                self.wake_requests(
                    await self._database.run_in_thread(self._find_nonempty_queues, queues)
                )
            duration = min(monotonic() - started_at, POLL_BACKOFF.maximum)
            await asyncio.sleep(duration / MAX_POLL_TIME_FRACTION - duration)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._poller_wakeup.wait(), delay)
            # Notifications are coalesced, so more events may follow one without another.
            delay = POLL_BACKOFF.get_next_delay(0 if self._poller_wakeup.is_set() else delay)
            self._poller_wakeup.clear()

    def _find_nonempty_queues(self, queues: list[str]) -> list[str]:
        """Return those of `queues` that have events. For many queues, it may include others."""
        if len(queues) >= MIN_QUEUES_FOR_COUNT and monotonic() >= self._count_suspended_until:
            counts = self._store.get_stats().counts
            if sum(count.job_count for count in counts) > MAX_COUNTED_JOBS_PER_QUEUE * len(queues):
                self._count_suspended_until = monotonic() + COUNT_SUSPENSION_DURATION
            return [count.queue for count in counts if count.state == "waiting"]
        return [queue for queue in queues if self._store.peek_messages(PeekRequest(queue, 1)).jobs]
