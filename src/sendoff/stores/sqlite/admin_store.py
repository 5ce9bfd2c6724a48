"""The SQLite store's methods for operators: listing, searching, changing and cancelling jobs."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import override

from sendoff.core.cancellation import CancellationRequest, CancellationResponse
from sendoff.core.history import HistoryCompaction, HistoryIndex
from sendoff.core.job import JobFilter, JobRecord
from sendoff.core.partitions import PartitionOverride, PartitionSample, PartitionStates
from sendoff.core.progress import ProgressUpdate
from sendoff.core.queue import QueueConfig
from sendoff.core.search import JobQuery, JobScan
from sendoff.core.stats import EXACT_COUNT_LIMIT, DatabaseHealth, StoreStats, UndecodableJobs
from sendoff.runtime.operations import Operation
from sendoff.stores.history import HistoryText
from sendoff.stores.lifecycle import JobAction
from sendoff.stores.sqlite import (
    cancellation,
    enqueue,
    history,
    lifecycle,
    partitions,
    queries,
    queue_lifecycle,
    transitions,
    workflow_events,
)
from sendoff.stores.sqlite.base import CLAIM_POLICY, WORKER_POLICY, SqliteStoreBase
from sendoff.stores.sqlite.session import Session
from sendoff.stores.transactions import TransactionAdapter


class SqliteAdmin(SqliteStoreBase):
    """Implements `JobAdmin`, and the cancellation, lifecycle, partition and history roles."""

    @override
    def upsert_queue(self, queue: str, config: QueueConfig) -> None:
        self._write_operation(
            lambda adapter: enqueue.upsert_queues(adapter, {queue: config}, self.clock(), now=0)
        )

    @override
    def update_partition(self, queue: str, key: str, override: PartitionOverride) -> None:
        self._write_operation(partitions.update_partition, queue, key, override)

    @override
    def update_partition_in_transaction(
        self, transaction: TransactionAdapter, queue: str, key: str, override: PartitionOverride
    ) -> Operation[None]:
        update = partitions.update_partition(transaction, queue, key, override)
        return self._transactions.run_writes(transaction, update, self.clock)

    @override
    def sample_partitions(self, queue: str, sample_size: int) -> PartitionSample:
        return self._reader.run(
            lambda session: partitions.sample_partitions(session, queue, sample_size)
        )

    @override
    def read_partitions(self, queue: str, keys: Sequence[str], count_limit: int) -> PartitionStates:
        return self._read(partitions.read_partitions, queue, keys, count_limit)

    @override
    def delete_queue(self, queue: str) -> bool:
        return self._writer.write(partial(queue_lifecycle.delete_queue, queue=queue))

    @override
    def list_jobs(self, job_filter: JobFilter) -> list[JobRecord]:
        return self._read(queries.list_jobs, job_filter)

    @override
    def get_stats(self, exact_up_to: int = EXACT_COUNT_LIMIT) -> StoreStats:
        return self._read(queries.get_stats, exact_up_to)

    @override
    def get_health(self) -> DatabaseHealth:
        wal_path = Path(f"{self._path}-wal")
        wal_bytes = wal_path.stat().st_size if wal_path.exists() else 0
        return DatabaseHealth("sqlite", self._path.stat().st_size, wal_bytes)

    @override
    def retry_jobs(self, job_filter: JobFilter) -> list[int]:
        return self._notify_after(self._write(transitions.retry_jobs, job_filter))

    @override
    def delete_jobs(self, job_filter: JobFilter) -> list[int]:
        def delete_jobs(session: Session, now: float) -> list[int]:
            job_ids = cancellation.delete_jobs(session, job_filter, now)
            workflow_events.process_events(session, now)
            return job_ids

        return self._notify_after(self._write(delete_jobs))

    def discard_jobs(self, job_filter: JobFilter) -> None:
        """Delete the jobs that match `job_filter` as a rollback does, with no history record."""

        def delete_jobs(session: Session, now: float) -> None:
            last_row_id = session.execute("get_last_history_id")
            cancellation.delete_jobs(session, job_filter, now)
            session.execute("delete_later_history_rows", row_id=last_row_id)

        self._write(delete_jobs)

    @override
    def count_undecodable_jobs(self, due_within: float) -> list[UndecodableJobs]:
        return self._read(queries.count_undecodable_jobs, due_within)

    @override
    def request_cancellation(
        self, request_id: int, job_ids: Sequence[int], interrupts: bool = False
    ) -> None:
        self._write(cancellation.insert_requests, request_id, job_ids, interrupts)

    @override
    def list_cancellation_requests(self, worker_id: int | None = None) -> list[CancellationRequest]:
        return self._poll(cancellation.list_requests, worker_id)

    @override
    def respond_to_cancellation(self, response: CancellationResponse) -> None:
        self._write(cancellation.store_response, response, policy=WORKER_POLICY)

    @override
    def close_cancellation(self, request_id: int) -> int:
        return self._writer.write(partial(cancellation.close_requests, request_id=request_id))

    @override
    def write_progress(self, worker_id: int, updates: Sequence[ProgressUpdate]) -> None:
        write = partial(lifecycle.write_progress, worker_id=worker_id, updates=updates)
        self._writer.write(write, CLAIM_POLICY)

    @override
    def run_jobs_now(self, job_filter: JobFilter) -> list[int]:
        return self._notify_after(self._write(lifecycle.run_jobs_now, job_filter))

    @override
    def change_jobs_in_transaction(
        self, transaction: TransactionAdapter, action: JobAction, job_filter: JobFilter
    ) -> Operation[list[int]]:
        change = lifecycle.change_jobs(transaction, action, job_filter, self.clock())
        return self._transactions.run_writes(transaction, change, self.clock)

    @override
    def list_history_rows(self, job_id: int | None = None) -> HistoryIndex:
        return self._read(history.list_rows, job_id)

    @override
    def read_history_rows(self, row_ids: Sequence[int], terms: Sequence[str]) -> HistoryText:
        return self._reader.run(lambda session: history.read_rows(session, row_ids, terms))

    @override
    def apply_history_compaction(self, compaction: HistoryCompaction) -> None:
        self._writer.write(partial(history.apply_compaction, compaction=compaction), CLAIM_POLICY)

    @override
    def scan_jobs(self, query: JobQuery, terms: Sequence[str], scan_limit: int) -> JobScan:
        return self._read(history.scan_jobs, query, terms, scan_limit)
