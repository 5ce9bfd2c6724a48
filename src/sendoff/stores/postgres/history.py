"""Reads and compacts the history on PostgreSQL, through history.sql."""

from collections.abc import Sequence
from typing import override

from msgspec import json, to_builtins

from sendoff.core.history import HistoryCompaction, HistoryIndex
from sendoff.core.search import JobQuery, JobScan
from sendoff.stores.history import HistoryText
from sendoff.stores.postgres.base import ADMIN_TIMEOUT, PostgresStoreBase


class PostgresHistoryStore(PostgresStoreBase):
    """Implements `HistoryStore`."""

    @override
    def list_history_rows(self, job_id: int | None = None) -> HistoryIndex:
        response = self._call_function("list_history_rows", {"job_id": job_id})
        return json.decode(response, type=HistoryIndex)

    @override
    def read_history_rows(self, row_ids: Sequence[int], terms: Sequence[str]) -> HistoryText:
        response = self._call_function("read_history_rows", {"row_ids": row_ids, "terms": terms})
        row_count, _, records = response.partition(b"\n")
        return HistoryText(records, int(row_count))

    @override
    def apply_history_compaction(self, compaction: HistoryCompaction) -> None:
        self._call_function("apply_history_compaction", compaction)

    @override
    def scan_jobs(self, query: JobQuery, terms: Sequence[str], scan_limit: int) -> JobScan:
        request = to_builtins(query) | {"terms": terms, "scan_limit": scan_limit}
        del request["text"], request["headers"]
        response = self._call_function("scan_search_candidates", request, timeout=ADMIN_TIMEOUT)
        job_ids, min_id = json.decode(response, type=tuple[list[int], int])
        return JobScan.from_batch(job_ids, query.limit, min_id)
