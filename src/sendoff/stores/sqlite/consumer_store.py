"""The SQLite store's methods for workers: claims, heartbeats, notifications and maintenance."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import override

from sendoff.core.claim import (
    AckAndClaimRequest,
    AckAndClaimResult,
    AckBatch,
    Deregistration,
    DiscoveredQueues,
    MaintenanceResult,
    WorkerRecord,
)
from sendoff.errors import Error
from sendoff.runtime.operations import Operation
from sendoff.stores.sqlite import (
    claim,
    maintenance,
    queue_lifecycle,
    workers,
)
from sendoff.stores.sqlite.base import CLAIM_POLICY, WORKER_POLICY, SqliteStoreBase
from sendoff.stores.transactions import TransactionAdapter

LISTEN_INTERVAL = 0.006


class SqliteConsumer(SqliteStoreBase):
    """Implements `JobConsumer`, `JobNotifier`, `WorkerRegistry` and `Maintenance`."""

    @override
    def listen_for_jobs(self, wake: Callable[[], None], stopped: threading.Event) -> None:
        last_version = None
        while not stopped.is_set():
            with suppress(Error):
                # On the writer, since data_version ignores that connection's own commits.
                version = self._writer.run(
                    lambda session: session.execute("get_data_version"), WORKER_POLICY
                )
                if version != last_version:
                    last_version = version
                    wake()
            time.sleep(LISTEN_INTERVAL)

    @override
    def ack_and_claim(self, request: AckAndClaimRequest) -> AckAndClaimResult:
        self._task_index.create_if_needed(request.claim_requests)
        only_claims = not request.ack_batches and request.held_tokens is None
        if only_claims and (result := self._poll(claim.get_empty_result, request)):
            return result
        result = self._write(claim.ack_and_claim, request, policy=CLAIM_POLICY)
        if result.has_group_wakeups or any(batch.released_ids for batch in request.ack_batches):
            self.notify_listeners()
        return result

    @override
    def complete_in_transaction(
        self, transaction: TransactionAdapter, worker_id: int, ack_batch: AckBatch
    ) -> Operation[bool]:
        complete = claim.complete_jobs(transaction, worker_id, ack_batch, self.clock())
        return self._transactions.run_writes(transaction, complete, self.clock)

    @override
    def list_active_queues(self, due_within: float) -> list[str]:
        return self._poll(queue_lifecycle.list_active_queues, due_within)

    @override
    def discover_queues(self, tasks: Sequence[str], app: str | None = None) -> DiscoveredQueues:
        return self._writer.run(lambda session: workers.discover_queues(session, tasks, app))

    @override
    def register_worker(self, worker_id: int, name: str) -> None:
        self._worker_ids.add(worker_id)
        self._write(workers.register_worker, worker_id, name)

    @override
    def send_heartbeat(self, worker_ids: Sequence[int]) -> list[WorkerRecord]:
        return self._write(workers.send_heartbeat, worker_ids, policy=WORKER_POLICY)

    @override
    def list_workers(self) -> list[WorkerRecord]:
        return self._reader.run(workers.list_workers)

    @override
    def deregister_worker(self, deregistration: Deregistration) -> bool:
        is_removed = self._write(workers.deregister_worker, deregistration, policy=WORKER_POLICY)
        return self._notify_after(is_removed)

    @override
    def run_maintenance(self, *, full_scan: bool) -> MaintenanceResult:
        if not full_scan and not self._poll(maintenance.is_maintenance_due):
            return MaintenanceResult([], has_more=False)
        result = self._write(maintenance.run_maintenance, full_scan, policy=WORKER_POLICY)
        return self._notify_after(result)

    @override
    def find_unreferenced_prefixes(self, prefixes: Sequence[str]) -> list[str]:
        find_prefixes = partial(maintenance.find_unreferenced_prefixes, prefixes=prefixes)
        return self._writer.write(find_prefixes, WORKER_POLICY)

    @override
    def pop_unreferenced_prefixes(self) -> list[str]:
        if not self._writer.run(maintenance.list_queued_prefixes, WORKER_POLICY):
            return []
        return self._writer.write(maintenance.pop_unreferenced_prefixes, WORKER_POLICY)
