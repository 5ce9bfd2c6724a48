"""The store role that reads and compacts the history, and scans stored jobs for a search."""

from abc import abstractmethod
from collections.abc import Sequence
from itertools import batched
from typing import NamedTuple, Protocol

from sendoff.core.history import HistoryCompaction, HistoryIndex, plan_compaction
from sendoff.core.search import JobQuery, JobScan

# One commit of a compaction deletes up to this many rows, or writes up to this many.
MAX_DELETED_ROW_COUNT = 200
MAX_MERGED_ROW_COUNT = 20


class HistoryText(NamedTuple):
    """The `records` of the rows that match a search term, and the number of rows that exist."""

    records: bytes
    row_count: int


class HistoryStore(Protocol):
    """Stores the rows that `sendoff.core.history` describes. Ending a job adds one."""

    @abstractmethod
    def list_history_rows(self, job_id: int | None = None) -> HistoryIndex:
        """Return every row without its records, or only those whose id range has `job_id`."""

    @abstractmethod
    def read_history_rows(self, row_ids: Sequence[int], terms: Sequence[str]) -> HistoryText:
        """Return the records of those of `row_ids` whose ASCII lower case has any of `terms`.

        With no `terms`, every row is returned.
        """

    @abstractmethod
    def apply_history_compaction(self, compaction: HistoryCompaction) -> None:
        """Delete rows, and replace each group with a row that has a new id. Skips missing rows."""

    @abstractmethod
    def scan_jobs(self, query: JobQuery, terms: Sequence[str], scan_limit: int) -> JobScan:
        """Read up to `scan_limit` stored jobs below `query.before`, and return the candidates.

        Like `read_history_rows`, it tests `terms` instead of `query.text` and `query.headers`.
        """

    def compact_history(self) -> None:
        """Delete the old rows of the history, and merge its small ones, in short commits."""
        plan = plan_compaction(self.list_history_rows())
        for row_ids in batched(plan.deleted_ids, MAX_DELETED_ROW_COUNT, strict=False):
            self.apply_history_compaction(HistoryCompaction(list(row_ids), []))
        for groups in batched(plan.merged_groups, MAX_MERGED_ROW_COUNT, strict=False):
            self.apply_history_compaction(HistoryCompaction([], list(groups)))
