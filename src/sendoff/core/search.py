"""The conditions of a search over stored jobs and the history."""

import re
from collections.abc import Iterable
from json import dumps
from math import inf
from unicodedata import normalize

from msgspec import DecodeError, Struct, json

from sendoff.core.history import HistoryChunk, HistoryEntry, HistoryEntryDetails, HistoryRow
from sendoff.core.job import JOB_STATES, MAX_JOB_ID, JobRecord, RecordState
from sendoff.core.message import decode_message, is_message
from sendoff.core.routing import Header

RECORD_STATES: tuple[RecordState, ...] = (*JOB_STATES, "cancelled")
MAX_TEXT_LENGTH = 1000
MAX_TERM_LENGTH = 64
# The characters that an excerpt keeps before its match.
EXCERPT_CONTEXT_LENGTH = 16

# JSON escapes these differently at each level of nesting, and % is a wildcard in SQL.
_TERM_SEPARATORS = re.compile(r'["\\%\x00-\x1f]')


class JobQuery(Struct, frozen=True):
    """Selects the `limit` matching jobs with the highest ids below `before`.

    `since` and `until` are Unix timestamps, and apply to a job's end, or else to its enqueue.
    `app` excludes the jobs of Apps with other names.
    """

    text: str = ""
    task: str | None = None
    queue: str | None = None
    states: tuple[RecordState, ...] = RECORD_STATES
    order_key: str | None = None
    partition_key: str | None = None
    headers: dict[str, Header] = {}
    since: float | None = None
    until: float | None = None
    before: int = MAX_JOB_ID
    limit: int = 100
    app: str | None = None

    @property
    def job_id(self) -> int | None:
        """The job id that `text` spells, if any."""
        is_number = self.text.isascii() and self.text.isdecimal() and len(self.text) < 19
        return int(self.text) if is_number else None


class JobScan(Struct):
    """The ids that one batch of a scan of stored jobs found, in descending order.

    `next_before` is where the scan continues, or None if it is complete.
    """

    job_ids: list[int]
    next_before: int | None

    @classmethod
    def from_batch(cls, job_ids: list[int], limit: int, min_id: int) -> JobScan:
        """Build the result of a scan for `limit` jobs down to `min_id`, which is 0 at the end."""
        return cls(job_ids, job_ids[-1] if len(job_ids) == limit else min_id or None)


class SearchResult(list[JobRecord]):
    """The matching jobs, newest first.

    `has_more` is true if `limit` excluded older matches. `is_partial` is true if the search
    reached its timeout, so that it may have missed some.
    """

    def __init__(
        self, jobs: Iterable[JobRecord] = (), *, has_more: bool = False, is_partial: bool = False
    ) -> None:
        super().__init__(jobs)
        self.has_more = has_more
        self.is_partial = is_partial


class JobMatcher:
    """Tests rows, entries and records against `query`. Only the test of a record is exact."""

    def __init__(self, query: JobQuery) -> None:
        self._query = query
        self._job_id = query.job_id
        self._since = -inf if query.since is None else query.since
        self._until = inf if query.until is None else query.until
        self._text_forms = _list_json_forms(query.text)

    def list_terms(self) -> list[str]:
        """Return substrings, one of which the ASCII lower case of each stored match has.

        An empty list excludes nothing.
        """
        query = self._query
        values = (value for value in query.headers.values() if isinstance(value, str))
        conditions = (query.text, query.order_key, query.partition_key, *values, *query.headers)
        return _list_terms(next(filter(None, conditions), ""))

    def list_history_terms(self) -> list[str]:
        """Like `list_terms`, for the history, whose rows have no column for any condition."""
        query = self._query
        state = "cancelled" if "done" not in query.states else ""
        return self.list_terms() or _list_terms(state or query.task or query.queue or "")

    def may_match_row(self, row: HistoryRow) -> bool:
        """Return False only if no record of `row` matches."""
        is_in_period = row.max_finished_at >= self._since - 1 and row.min_finished_at <= self._until
        return is_in_period and row.min_job_id < self._query.before

    def list_candidates(self, chunk: HistoryChunk) -> list[HistoryEntry]:
        """Return the entries of `chunk` that may match."""
        query, job_id = self._query, self._job_id
        if chunk.state not in query.states or query.queue not in (None, chunk.queue):
            return []
        entries = chunk.list_entries()
        if query.task:
            entries = [entry for entry in entries if entry.task == query.task]
        if query.order_key or query.partition_key:
            entries = [
                entry
                for entry in entries
                if (details := entry.details)
                and query.order_key in (None, details.order_key)
                and query.partition_key in (None, details.partition_key)
            ]
        if query.text:
            has_text = self._has_text
            entries = [
                entry
                for entry in entries
                if entry.id == job_id
                or has_text(entry.payload)
                or ((details := entry.details) and has_text(_join_details(details)))
            ]
        return entries

    def matches_record(self, job: JobRecord) -> bool:
        """Return whether `job` meets every condition."""
        query = self._query
        return (
            job.id < query.before
            and job.state in query.states
            and query.task in (None, job.task)
            and query.queue in (None, job.queue)
            and query.order_key in (None, job.order_key)
            and query.partition_key in (None, job.partition_key)
            and (query.app is None or job.app in (None, query.app))
            and self._since <= (job.finished_at or job.created_at) <= self._until
            and (not query.headers or query.headers.items() <= _decode_headers(job).items())
            and (job.id == self._job_id or self._has_text(_join_searched_text(job)))
        )

    def _has_text(self, text: str) -> bool:
        return any(map(text.lower().__contains__, self._text_forms))


def build_excerpt(text: str, search_text: str, length: int) -> str | None:
    """Return about `length` characters of `text` around `search_text`, or None if it is absent."""
    pattern = "|".join(map(re.escape, _list_json_forms(search_text)))
    if not search_text or not (match := re.search(pattern, text, re.IGNORECASE)):
        return None
    start = max(match.start() - EXCERPT_CONTEXT_LENGTH, 0) if len(text) > length else 0
    end = start + length
    return f"{'…' if start else ''}{text[start:end]}{'…' if end < len(text) else ''}"


def _list_unicode_forms(text: str) -> set[str]:
    """Return `text` as it is, and with its accented letters composed and decomposed."""
    return {text, normalize("NFC", text), normalize("NFD", text)}


def _list_json_forms(text: str) -> set[str]:
    """Return `text` in lower case: as it is, and as JSON encoders escape it."""
    forms = set()
    for form in _list_unicode_forms(text):
        escaped = (dumps(form), dumps(form.lower()), json.encode(form).decode())
        forms |= {form, *(quoted[1:-1] for quoted in escaped)}
    return {form.lower() for form in forms}


def _list_terms(text: str) -> list[str]:
    """Return the longest part of each spelling of `text` that no level of JSON escapes."""
    # The stores lower only ASCII letters, so the usual spellings of other letters are listed.
    spellings = {text} if text.isascii() else {text, text.lower(), text.upper(), text.title()}
    spellings = {form for spelling in spellings for form in _list_unicode_forms(spelling)}
    spellings |= {dumps(spelling)[1:-1] for spelling in spellings if not text.isascii()}
    terms = {max(_TERM_SEPARATORS.split(spelling), key=len) for spelling in spellings}
    if "" in terms:
        return []
    return sorted({term[:MAX_TERM_LENGTH].encode().lower().decode() for term in terms})


def _join_searched_text(job: JobRecord) -> str:
    keys = (job.order_key, job.partition_key, job.debounce_key)
    errors = (failure.error for failure in job.failures)
    return "\0".join(filter(None, (job.payload, job.headers, *keys, *errors)))


def _join_details(details: HistoryEntryDetails) -> str:
    error = details.last_failure and details.last_failure.error
    keys = f"{details.order_key} {details.partition_key} {details.debounce_key}"
    return f"{keys} {details.headers} {error}"


def _decode_headers(job: JobRecord) -> dict[str, Header]:
    try:
        if is_message(job.payload):
            return decode_message(job.payload).headers
        return json.decode(job.headers or "{}", type=dict[str, Header])
    except DecodeError:
        return {}
