"""Decides which messages of an outbox a sender may publish. All methods block.

A lease only avoids duplicates. Every sender publishes the waiting messages of a key in order, so
two that overlap keep the order too.
"""

from collections import deque
from typing import Protocol, override
from zlib import crc32

from msgspec import Struct, json
from msgspec.structs import replace

from sendoff.bus.held_keys import lease_deliverable_messages
from sendoff.core.message_move import LeaseRequest, MessageBatch, PeekRequest, PendingMessage
from sendoff.stores.roles import LeaseStore, MessageStore

LEASE_DURATION = 5.0
LEASE_RENEWAL_INTERVAL = 1.0
# The senders of a sharded outbox all hold its lease under this id, which no worker has.
SHARED_HOLDER_ID = 0
# For a backlog below this size, a sender leases only the shards that have messages.
SAMPLE_SIZE = 100


class OutboxStore(MessageStore, LeaseStore, Protocol):
    """The store roles that `OutboxLease` uses."""


class _KeyedMessage(Struct, gc=False):
    """The one field of a stored message that leasing needs."""

    order_key: str | None = None


_decode_keyed_message = json.Decoder(_KeyedMessage).decode


class OutboxLease:
    """Gives the whole outbox `queue` to one worker at a time."""

    def __init__(self, store: OutboxStore, queue: str, worker_id: int) -> None:
        self._store = store
        self._queue = queue
        self._worker_id = worker_id
        # The name of the lease that this worker holds.
        self.held_name: str | None = None

    def lease_batch(
        self, limit: int, skip_ids: list[int], in_flight_ids: list[int]
    ) -> MessageBatch:
        """Lease up to `limit` messages, which are in neither `skip_ids` nor `in_flight_ids`."""
        request = LeaseRequest(
            self._queue, limit, self._worker_id, LEASE_DURATION, skip_ids + in_flight_ids
        )
        batch = lease_deliverable_messages(self._store, request, _get_order_key)
        if batch.jobs or batch.held_keys:
            self.held_name = self._queue
        return batch

    def renew(self) -> None:
        """Extend the lease by LEASE_DURATION seconds, unless another worker has it now."""
        if self.held_name:
            self._store.acquire_lease(self.held_name, self._worker_id, LEASE_DURATION)

    def release(self) -> None:
        """Release the lease, if this worker holds it."""
        if self.held_name:
            self._store.release_lease(self.held_name, self._worker_id)
            self.held_name = None


class ShardedOutboxLease(OutboxLease):
    """Divides the outbox into `shard_count` shards by order key, and leases one for each batch.

    A worker takes the next shard that is free, so any number of workers serves all of them.
    """

    def __init__(self, store: OutboxStore, queue: str, worker_id: int, shard_count: int) -> None:
        super().__init__(store, queue, worker_id)
        # The least recently leased shard is first.
        self._shards = deque(range(shard_count))

    @override
    def lease_batch(
        self, limit: int, skip_ids: list[int], in_flight_ids: list[int]
    ) -> MessageBatch:
        # The next batch belongs to another shard, so there is no reading ahead.
        if in_flight_ids:
            return MessageBatch(now=0)
        self.release()
        request = PeekRequest(self._queue, min(limit, SAMPLE_SIZE), skip_ids)
        sample = self._store.peek_messages(request)
        occupied_shards = set(map(self._get_shard, sample.jobs))
        is_leased_by_other = False
        for shard in [*self._shards]:
            if len(sample.jobs) < SAMPLE_SIZE and shard not in occupied_shards:
                continue
            batch = self._lease_shard(shard, limit, skip_ids)
            if batch.jobs:
                self._shards.remove(shard)
                self._shards.append(shard)
                return batch
            is_leased_by_other |= batch.is_leased_by_other
            self.release()
        return replace(sample, jobs=[], is_leased_by_other=is_leased_by_other)

    @override
    def renew(self) -> None:
        super().renew()
        self._store.acquire_lease(self._queue, SHARED_HOLDER_ID, LEASE_DURATION)

    def _lease_shard(self, shard: int, limit: int, skip_ids: list[int]) -> MessageBatch:
        name = f"{self._queue} shard {shard} of {len(self._shards)}"
        if not self._store.acquire_lease(name, self._worker_id, LEASE_DURATION):
            return MessageBatch(now=0, is_leased_by_other=True)
        self.held_name = name
        # The outbox's own lease keeps `cancel` from deleting a message that is being sent.
        request = LeaseRequest(
            self._queue, limit * len(self._shards), SHARED_HOLDER_ID, LEASE_DURATION, skip_ids
        )
        batch = lease_deliverable_messages(self._store, request, _get_order_key)
        batch.jobs = [job for job in batch.jobs if self._get_shard(job) == shard][:limit]
        return batch

    def _get_shard(self, job: PendingMessage) -> int:
        order_key = _get_order_key(job.payload)
        return (crc32(order_key.encode()) if order_key else job.id) % len(self._shards)


def _get_order_key(payload: str) -> str | None:
    return _decode_keyed_message(payload).order_key
