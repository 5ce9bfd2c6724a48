"""Builds the history's rows from the attempts that a worker has finished."""

from sendoff.core.claim import ClaimedJob
from sendoff.core.history import (
    HistoryChunk,
    HistoryEntry,
    HistoryEntryDetails,
    HistoryRow,
    build_row,
)
from sendoff.worker.config import WorkerConfig

# A worker compacts the history after it has added this many rows or records, and periodically.
COMPACTION_ROW_COUNT = 1000
COMPACTION_RECORD_COUNT = 50_000


class HistoryWriter:
    """Packs entries by the policies of the handlers in `config`, and counts what it has packed."""

    def __init__(self, config: WorkerConfig) -> None:
        self._handlers = config.handlers
        self._app_name = config.app_name or None
        # The first compaction is immediate, since a short drain may never reach a later one.
        self._row_count, self._record_count = COMPACTION_ROW_COUNT, 0

    def pack_entries(
        self, queue: str, base_time: float, entries: list[HistoryEntry]
    ) -> HistoryRow | None:
        """Return the row for those `entries` whose tasks keep a history, or None if none does."""
        tasks = {entry.task for entry in entries}
        policies = {
            task: policy for task in tasks if (policy := self._handlers[task].history).retention
        }
        if not policies:
            return None
        if len(policies) < len(tasks):
            entries = [entry for entry in entries if entry.task in policies]
        self._row_count += 1
        self._record_count += len(entries)
        # The tasks of an App that keep a history have the same retention.
        retention = next(iter(policies.values())).retention
        chunk = HistoryChunk(queue, "done", base_time, retention, entries, self._app_name)
        return build_row(chunk, policies)

    def consume_compaction_request(self) -> bool:
        """Return whether enough was packed since this last returned True to need a compaction."""
        if self._row_count < COMPACTION_ROW_COUNT and self._record_count < COMPACTION_RECORD_COUNT:
            return False
        self._row_count = self._record_count = 0
        return True


def build_details(job: ClaimedJob) -> HistoryEntryDetails:
    """Return the details of the history entry of `job`."""
    return HistoryEntryDetails(
        job.order_key, job.partition_key, job.headers, job.attempts, *(job.details or ())
    )
