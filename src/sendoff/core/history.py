"""The history: records of the jobs that succeeded or were cancelled.

A commit that ends jobs inserts one row, whose `records` is one line of JSON: a `HistoryChunk`.
Maintenance concatenates small rows and deletes old ones, so a million records take a few thousand
rows. PostgreSQL builds the chunks of cancelled jobs in functions/history.sql.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import batched, groupby
from operator import attrgetter
from typing import Literal

from msgspec import Raw, Struct, json
from msgspec.structs import replace

from sendoff.core.failures import Failure
from sendoff.core.job import APP_SEPARATOR, JobRecord, qualify_name
from sendoff.core.masking import Masker
from sendoff.core.message import decode_message, is_message
from sendoff.core.summary import MAX_SUMMARY_BYTES, summarize_json
from sendoff.core.validation import RESERVED_PREFIX

# history.sql repeats these two.
DEFAULT_RETENTION = 86400.0
POLICIES_SECTION = "history policies"
MAX_RECORD_COUNT = 1_000_000
# Small rows are merged until they have this many records, or span this many seconds.
MERGED_RECORD_COUNT = 500
MAX_MERGED_SPAN = 600.0
# A batch that may have secrets is tested again in groups of this size, which are mostly clean.
SCREENING_GROUP_SIZE = 32


class HistoryPolicy(Struct, frozen=True, dict=True):
    """The seconds for which a task's records stay, or 0 for none, and its sensitive names."""

    retention: float = DEFAULT_RETENTION
    sensitive_names: tuple[str, ...] = ()

    @cached_property
    def masker(self) -> Masker:
        """The masker of the task's arguments and headers."""
        return Masker(self.sensitive_names)


DEFAULT_POLICY = HistoryPolicy()


class StoredPolicies:
    """The policies in the `entries` of POLICIES_SECTION, for a process without the tasks' code."""

    def __init__(self, entries: Mapping[str, str]) -> None:
        self._entries = entries
        self._cache: dict[tuple[str, str | None], HistoryPolicy] = {}

    def get_policy(self, task: str, app: str | None) -> HistoryPolicy:
        """Return the policy of a job, or the strictest of those that may apply to it."""
        if (task, app) not in self._cache:
            policies = [
                json.decode(value, type=HistoryPolicy)
                for key, value in self._entries.items()
                # A message that is not delivered yet may reach any subscriber.
                if task.startswith(RESERVED_PREFIX)
                or (key == qualify_name(task, app) if app else key.split(APP_SEPARATOR)[0] == task)
            ]
            self._cache[task, app] = HistoryPolicy(
                min((policy.retention for policy in policies), default=DEFAULT_RETENTION),
                tuple({name for policy in policies for name in policy.sensitive_names}),
            )
        return self._cache[task, app]


class HistoryEntryDetails(Struct, omit_defaults=True, gc=False):
    """The attributes of a `HistoryEntry` that most jobs do not have."""

    order_key: str | None = None
    partition_key: str | None = None
    headers: str | None = None
    # The attempts that failed.
    failure_count: int = 0
    # Seconds from the enqueue to the last due time.
    due_after: float = 0
    priority: int = 0
    debounce_key: str | None = None
    # Only the first line of its error.
    last_failure: Failure | None = None


class HistoryEntry(Struct, array_like=True, gc=False):
    """One job in a chunk. Times are in microseconds, and `started_after` is from `base_time`."""

    id: int
    task: str
    payload: str
    created_at: int
    started_after: int
    run_time: int
    details: HistoryEntryDetails | None


class HistoryChunk(Struct, omit_defaults=True):
    """The jobs of one queue that one commit ended. `base_time` is a Unix timestamp."""

    queue: str
    state: Literal["done", "cancelled"]
    base_time: float
    retention: float
    entries: list[HistoryEntry]
    app: str | None = None
    # Set by a store that did not end every job. The entries with other ids are not records.
    ended_ids: set[int] | None = None
    # Set instead of `entries` once debounced jobs have ended: the id of each job that one of them
    # replaced, and the id of that replacement.
    replacements: list[tuple[int, int]] = []

    def list_entries(self) -> list[HistoryEntry]:
        """Return the entries of the jobs that the commit ended."""
        if self.ended_ids is None:
            return self.entries
        return [entry for entry in self.entries if entry.id in self.ended_ids]

    def build_record(self, entry: HistoryEntry) -> JobRecord:
        """Return the record of one of the entries."""
        details, is_done = entry.details or HistoryEntryDetails(), self.state == "done"
        created_at = entry.created_at / 1e6
        # Rounding to microseconds must not put the start before the enqueue.
        started_at = max(self.base_time + entry.started_after / 1e6, created_at)
        finished_at = started_at + entry.run_time / 1e6
        return JobRecord(
            id=entry.id,
            queue=self.queue,
            task=entry.task,
            state=self.state,
            priority=details.priority,
            attempts=details.failure_count + is_done,
            crashes=0,
            created_at=created_at,
            due_at=created_at + details.due_after,
            expires_at=finished_at + self.retention,
            order_key=details.order_key,
            holds_key=False,
            payload=entry.payload,
            headers=details.headers,
            context=None,
            result=None,
            failures=[details.last_failure] if details.last_failure else [],
            line=None,
            worker=None,
            app=self.app,
            debounce_key=details.debounce_key,
            partition_key=details.partition_key,
            started_at=started_at if is_done else None,
            finished_at=finished_at,
            is_history=True,
        )


class HistoryRow(Struct):
    """The columns of a row. Its records' ids and finish times are within the bounds."""

    min_job_id: int
    max_job_id: int
    record_count: int
    min_finished_at: float
    max_finished_at: float
    retention: float
    # One chunk on each line. A listing of rows omits it.
    records: str = ""
    # 0 until the row is stored.
    id: int = 0


class HistoryIndex(Struct):
    """The store's time, and its rows without their `records`, in order of row id."""

    now: float
    rows: list[HistoryRow]


class HistoryCompaction(Struct):
    """The ids of the rows to delete, and those of each group of rows to merge into one."""

    deleted_ids: list[int]
    merged_groups: list[list[int]]


_encode = json.Encoder().encode
_decode_chunks = json.Decoder(HistoryChunk).decode_lines


def decode_chunks(records: str | bytes) -> list[HistoryChunk]:
    """Return the chunk on each line of `records`."""
    return _decode_chunks(records)


def build_row(chunk: HistoryChunk, policies: Mapping[str, HistoryPolicy]) -> HistoryRow:
    """Return the row that stores `chunk`, masked and shortened. `policies` is by task."""
    entries = _summarize_entries(chunk.entries, policies)
    if entries is not chunk.entries:
        chunk = replace(chunk, entries=entries)
    job_ids = [entry.id for entry in entries]
    duration = max([entry.started_after + entry.run_time for entry in entries]) / 1e6
    return HistoryRow(
        min(job_ids),
        max(job_ids),
        len(entries),
        chunk.base_time,
        chunk.base_time + duration,
        chunk.retention,
        _encode(chunk).decode(),
    )


def plan_compaction(index: HistoryIndex) -> HistoryCompaction:
    """Select the rows that are expired or beyond MAX_RECORD_COUNT, and group the small ones."""
    compaction, small_rows, newer_count = HistoryCompaction([], []), [], 0
    for row in sorted(index.rows, key=attrgetter("max_finished_at", "max_job_id"), reverse=True):
        if newer_count >= MAX_RECORD_COUNT or row.max_finished_at + row.retention <= index.now:
            compaction.deleted_ids.append(row.id)
            continue
        newer_count += row.record_count
        if row.record_count < MERGED_RECORD_COUNT // 2:
            small_rows.append(row)
    small_rows.sort(key=attrgetter("retention", "max_finished_at"))
    for _, rows in groupby(small_rows, attrgetter("retention")):
        compaction.merged_groups += (ids for ids in _group_rows(rows, index.now) if len(ids) > 1)
    return compaction


def _group_rows(rows: Iterable[HistoryRow], now: float) -> Iterator[list[int]]:
    """Yield the ids of each complete group of `rows`, which are in order of time."""
    row_ids: list[int] = []
    record_count, closes_at = 0, 0.0
    for row in rows:
        if row_ids and (record_count >= MERGED_RECORD_COUNT or row.max_finished_at >= closes_at):
            yield row_ids
            row_ids, record_count = [], 0
        if not row_ids:
            # A merged row stays until its last record expires, so the span also bounds that delay.
            span = min(MAX_MERGED_SPAN, row.retention / 10)
            closes_at = (row.max_finished_at // span + 1) * span
        row_ids.append(row.id)
        record_count += row.record_count
    if record_count >= MERGED_RECORD_COUNT or now >= closes_at:
        yield row_ids


def _summarize_entries(
    entries: list[HistoryEntry], policies: Mapping[str, HistoryPolicy]
) -> list[HistoryEntry]:
    """Return `entries` masked and shortened. It is the same list if none needs a change."""
    # One pass over the concatenated text is much cheaper than a test of each entry.
    if not _may_need_changes(entries, set(policies.values())):
        return entries
    if len(entries) <= SCREENING_GROUP_SIZE:
        return [_summarize_entry(entry, policies[entry.task].masker) for entry in entries]
    groups = batched(entries, SCREENING_GROUP_SIZE, strict=False)
    return [entry for group in groups for entry in _summarize_entries(list(group), policies)]


def _may_need_changes(entries: Sequence[HistoryEntry], policies: Iterable[HistoryPolicy]) -> bool:
    texts = [entry.payload for entry in entries]
    texts += [entry.details.headers for entry in entries if entry.details and entry.details.headers]
    max_length = max(map(len, texts))
    if max_length > MAX_SUMMARY_BYTES:
        return True
    text = "".join(texts)
    if not text.isascii() and max_length * 4 > MAX_SUMMARY_BYTES:
        return True
    return any(policy.masker.may_have_secrets(text) for policy in policies)


def _summarize_entry(entry: HistoryEntry, masker: Masker) -> HistoryEntry:
    details = entry.details
    if details and details.headers:
        details = replace(details, headers=summarize_json(details.headers, masker))
    return replace(entry, payload=_summarize_payload(entry.payload, masker), details=details)


def _summarize_payload(payload: str, masker: Masker) -> str:
    """Return the summary of a job's arguments. A message stays decodable."""
    if not is_message(payload):
        return summarize_json(payload, masker)
    try:
        message = decode_message(masker.mask_json(payload))
    except ValueError:  # Arguments that were stored unchecked may only look like a message.
        return summarize_json(payload, masker)
    body = summarize_json(bytes(message.body).decode(), masker)
    content = message.content and replace(message.content, original=None)
    return replace(message, body=Raw(body), content=content, hints=None).to_payload()
