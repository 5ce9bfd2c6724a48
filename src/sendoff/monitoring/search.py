"""Finds jobs among the stored ones and in the history. Every record that it returns is masked."""

from collections.abc import Callable, Iterator
from heapq import nlargest
from operator import attrgetter
from time import monotonic
from typing import Protocol

from msgspec.structs import replace

from sendoff.core.history import HistoryChunk, HistoryRow, decode_chunks
from sendoff.core.job import JobFilter, JobRecord
from sendoff.core.search import JobMatcher, JobQuery, SearchResult
from sendoff.monitoring.masking import mask_job, mask_jobs, read_policies
from sendoff.stores.history import HistoryStore
from sendoff.stores.roles import DebounceStore, JobAdmin, MetadataStore

SEARCH_TIMEOUT = 10.0
# Each read covers four times as many jobs as the previous one, so that a common text costs little.
MIN_SCAN_SIZE = 1000
MAX_SCAN_SIZE = 64_000
# Stored jobs have payloads of any size, so few are read at once.
MAX_READ_COUNT = 100


class SearchStore(DebounceStore, HistoryStore, JobAdmin, MetadataStore, Protocol):
    """The store roles that a search uses."""


def search_jobs(
    store: SearchStore,
    query: JobQuery,
    timeout: float = SEARCH_TIMEOUT,
    condition: Callable[[JobRecord], bool] = lambda _: True,
) -> SearchResult:
    """Return the jobs that match `query` and `condition`. Their masked values match no text."""
    return _Search(store, query, timeout, condition).run()


def find_job(store: SearchStore, job_id: int) -> JobRecord | None:
    """Return job `job_id` if it is stored, or else its record in the history, or None."""
    # In this order, a job that ends between the two reads is found.
    jobs = store.list_jobs(JobFilter(job_id))
    if (not jobs or jobs[0].state == "done") and (record := find_history_record(store, job_id)):
        jobs = [_combine_records(jobs[0], record) if jobs else record]
    return next(iter(mask_jobs(store, jobs)), None)


def find_history_record(store: HistoryStore, job_id: int) -> JobRecord | None:
    """Return the history's record of `job_id`, as it was masked then, or None."""
    reader = _HistoryReader(store, [f"[{job_id},"], job_id)
    for chunks in reader.read_chunks(lambda _: True):
        for chunk in chunks:
            for entry in chunk.list_entries():
                if entry.id == job_id and reader.is_retained(record := chunk.build_record(entry)):
                    return record
    return None


def find_ended_replacement_id(store: SearchStore, job_id: int) -> int | None:
    """Return the job that replaced the debounced `job_id`, if that is no longer stored."""
    # In this order, a reference that a merge moves to the history meanwhile is found.
    if ended_id := store.resolve_debounced_job(job_id).ended_id:
        return ended_id
    batches = _HistoryReader(store, [f"[{job_id},"], job_id).read_chunks(lambda _: True)
    pairs = (pair for chunks in batches for chunk in chunks for pair in chunk.replacements)
    return next((replacement for replaced, replacement in pairs if replaced == job_id), None)


def _combine_records(job: JobRecord, record: JobRecord) -> JobRecord:
    """Return `job` with the times of its history `record`, or `record` if that is more recent."""
    if job.state != record.state:
        return record
    return replace(job, started_at=record.started_at, finished_at=record.finished_at)


class _HistoryReader:
    """Reads the rows that have one of `terms`, highest job ids first, while compactions run."""

    def __init__(self, store: HistoryStore, terms: list[str], job_id: int | None = None) -> None:
        self._store = store
        self._terms = terms
        self._job_id = job_id
        self._now = 0.0

    def is_retained(self, record: JobRecord) -> bool:
        """Return whether `record` is within its retention. Its row may stay longer."""
        return record.expires_at is not None and record.expires_at > self._now

    def read_chunks(self, is_needed: Callable[[HistoryRow], bool]) -> Iterator[list[HistoryChunk]]:
        """Yield the chunks of each batch of rows. A chunk that is merged meanwhile may repeat."""
        visited_ids: set[int] = set()
        scan_size, has_missing_rows = MIN_SCAN_SIZE, True
        # A row that has disappeared may be part of a merged row, which has a new id.
        while has_missing_rows:
            index, has_missing_rows = self._store.list_history_rows(self._job_id), False
            self._now = index.now
            rows = [row for row in index.rows if row.id not in visited_ids]
            rows.sort(key=attrgetter("max_job_id"))
            while row_ids := _pop_batch(rows, is_needed, scan_size):
                text = self._store.read_history_rows(row_ids, self._terms)
                visited_ids.update(row_ids)
                has_missing_rows |= text.row_count < len(row_ids)
                scan_size = min(scan_size * 4, MAX_SCAN_SIZE)
                yield decode_chunks(text.records)


def _pop_batch(
    rows: list[HistoryRow], is_needed: Callable[[HistoryRow], bool], record_count: int
) -> list[int]:
    """Remove the last `rows`, and return the needed ones' ids, up to `record_count` records."""
    row_ids = []
    while rows and record_count > 0:
        if is_needed(row := rows.pop()):
            row_ids.append(row.id)
            record_count -= row.record_count
    return row_ids


class _Search:
    """The state of one search. It collects one match beyond the limit, to compute `has_more`."""

    def __init__(
        self,
        store: SearchStore,
        query: JobQuery,
        timeout: float,
        condition: Callable[[JobRecord], bool],
    ) -> None:
        self._condition = condition
        self._store = store
        self._query = query
        self._timeout = timeout
        self._matcher = JobMatcher(query)
        self._policies = read_policies(store)
        self._matches: dict[int, JobRecord] = {}
        # A job with a lower id cannot be in the result.
        self._min_id = 0
        self._is_partial = False

    def run(self) -> SearchResult:
        query, started_at = self._query, monotonic()
        # In this order, a job that ends during the search is found. A large backlog must leave
        # time for the history.
        if query.states != ("cancelled",):
            self._search_stored_jobs(started_at + self._timeout / 2)
        if "done" in query.states or "cancelled" in query.states:
            self._search_history(started_at + self._timeout)
        jobs = nlargest(query.limit, self._matches.values(), key=attrgetter("id"))
        has_more = len(self._matches) > query.limit
        return SearchResult(jobs, has_more=has_more, is_partial=self._is_partial)

    def _search_stored_jobs(self, deadline: float) -> None:
        query = replace(self._query, limit=min(self._query.limit + 1, MAX_READ_COUNT))
        terms, scan_size = self._matcher.list_terms(), MIN_SCAN_SIZE
        if job_id := query.job_id:
            self._add_stored_jobs([job_id])
        while query.before > self._min_id:
            scan = self._store.scan_jobs(query, terms, scan_size)
            self._add_stored_jobs(scan.job_ids)
            if scan.next_before is None or self._has_timed_out(deadline):
                return
            query = replace(query, before=scan.next_before)
            scan_size = min(scan_size * 4, MAX_SCAN_SIZE)

    def _add_stored_jobs(self, job_ids: list[int]) -> None:
        if job_ids:
            for job in self._store.list_jobs(JobFilter(ids=job_ids, limit=len(job_ids))):
                self._add_match(job)
            self._discard_old_matches()

    def _search_history(self, deadline: float) -> None:
        matcher = self._matcher
        reader = _HistoryReader(self._store, matcher.list_history_terms())
        for chunks in reader.read_chunks(
            lambda row: row.max_job_id >= self._min_id and matcher.may_match_row(row)
        ):
            for chunk in chunks:
                for entry in reversed(matcher.list_candidates(chunk)):
                    if self._min_id <= entry.id < self._query.before and reader.is_retained(
                        record := chunk.build_record(entry)
                    ):
                        self._add_match(record)
            self._discard_old_matches()
            if self._has_timed_out(deadline):
                return

    def _add_match(self, job: JobRecord) -> None:
        if not self._matcher.matches_record(job):
            return
        job = mask_job(job, self._policies.get_policy(job.task, job.app).masker)
        if self._matcher.matches_record(job) and self._condition(job):
            stored = self._matches.get(job.id)
            self._matches[job.id] = _combine_records(stored, job) if stored else job
            if len(self._matches) > 2 * (self._query.limit + 1):
                self._discard_old_matches()

    def _discard_old_matches(self) -> None:
        if len(self._matches) > self._query.limit:
            job_ids = nlargest(self._query.limit + 1, self._matches)
            self._matches = {job_id: self._matches[job_id] for job_id in job_ids}
            self._min_id = job_ids[-1]

    def _has_timed_out(self, deadline: float) -> bool:
        has_timed_out = monotonic() >= deadline
        self._is_partial |= has_timed_out
        return has_timed_out
