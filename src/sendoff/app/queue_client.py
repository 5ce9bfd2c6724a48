"""The methods that pause, resume and delete queues, and that list and configure partitions."""

from typing import Unpack

from sendoff.app.options import PartitionOptions, build_partition_override
from sendoff.app.state import AppState
from sendoff.core import validation
from sendoff.core.partitions import PartitionStatus
from sendoff.errors import QueueNotEmpty
from sendoff.runtime.operations import Operation, arun_operation, run_operation
from sendoff.stores.partitions import SAMPLE_SIZE

NO_OVERRIDE: PartitionOptions = {"concurrency": None, "rate": None, "paused": False}


class QueueClient:
    """A base class of `Client`."""

    _state: AppState

    def pause(self, queue: str) -> None:
        """Stop workers from claiming the jobs of `queue`. The queue still accepts new jobs."""
        self._state.get_checked_store().upsert_queue(
            validation.validate_name("queue", queue), {"paused": True}
        )

    def resume(self, queue: str) -> None:
        """Let workers claim the jobs of a paused `queue` again."""
        store = self._state.get_checked_store()
        store.upsert_queue(validation.validate_name("queue", queue), {"paused": False})
        store.notify_listeners()

    def list_partitions(self, queue: str, *, limit: int = 10) -> list[PartitionStatus]:
        """Return up to `limit` each of the largest, throttled and paused partitions of `queue`."""
        queue = validation.validate_name("queue", queue)
        limit = validation.validate_int("limit", limit, 1, SAMPLE_SIZE)
        return self._state.get_checked_store().list_partitions(queue, limit)

    async def alist_partitions(self, queue: str, *, limit: int = 10) -> list[PartitionStatus]:
        """Like `list_partitions`, without blocking the event loop."""
        return await self._state.acall_blocking(lambda: self.list_partitions(queue, limit=limit))

    def configure_partition(
        self, queue: str, key: str, *, tx: object = None, **options: Unpack[PartitionOptions]
    ) -> None:
        """Override the queue's partition limits for one `key`, or pause it.

        An omitted option keeps its stored value, and None restores the queue's limit.
        """
        run_operation(self._configure_partition(queue, key, options, tx))

    async def aconfigure_partition(
        self, queue: str, key: str, *, tx: object = None, **options: Unpack[PartitionOptions]
    ) -> None:
        """Like `configure_partition`, without blocking the event loop."""
        await arun_operation(self._configure_partition(queue, key, options, tx))

    def reset_partition(self, queue: str, key: str, *, tx: object = None) -> None:
        """Remove everything that `configure_partition` has stored for `key`."""
        self.configure_partition(queue, key, tx=tx, **NO_OVERRIDE)

    async def areset_partition(self, queue: str, key: str, *, tx: object = None) -> None:
        """Like `reset_partition`, without blocking the event loop."""
        await self.aconfigure_partition(queue, key, tx=tx, **NO_OVERRIDE)

    def delete_queue(self, queue: str) -> None:
        """Delete an empty `queue`, with its settings. A new job creates it again.

        Raises `QueueNotEmpty` if it has a job in any state.
        """
        if not self._state.get_checked_store().delete_queue(
            validation.validate_queue_name("queue", queue)
        ):
            raise QueueNotEmpty(
                f'queue "{queue}" has jobs, and only an empty queue can be deleted: cancel its '
                "pending jobs, purge its dead ones, and wait for running jobs and kept results"
            )
        # A job that creates the queue again must find the limits that this App declares.
        if config := self._state.registry.queue_configs.get(queue):
            self._state.store.declare_queue(queue, config)

    async def adelete_queue(self, queue: str) -> None:
        """Like `delete_queue`, without blocking the event loop."""
        await self._state.acall_blocking(lambda: self.delete_queue(queue))

    def _configure_partition(
        self, queue: str, key: str, options: PartitionOptions, tx: object
    ) -> Operation[None]:
        queue = validation.validate_queue_name("queue", queue)
        key, override = validation.validate_key("key", key), build_partition_override(options)
        store = self._state.store
        if tx is None:
            yield self._state.create_step(
                lambda: self._state.get_checked_store().update_partition(queue, key, override)
            )
            store.notify_listeners()
        else:
            transaction = store.adapt_transaction(tx)
            yield from store.update_partition_in_transaction(transaction, queue, key, override)
