"""The rows of schedules, and which of a schedule's due times runs next.

A schedule is either declared with `App.cron`, or upserted. Each worker evaluates its own
declarations, so a deploy needs no coordination. Any worker of the App evaluates the upserted rows,
which it finds by `next_run_at`. Times are seconds since the epoch, on the store's clock.
"""

from contextlib import suppress
from math import floor
from typing import Literal

from msgspec import Struct, json
from msgspec.structs import replace

from sendoff.core.cron import parse_recurrence, parse_stored_recurrence
from sendoff.core.job import InsertBatch
from sendoff.core.recurrence import MissedRunPolicy, Recurrence, truncate_to_milliseconds
from sendoff.errors import ConfigurationError

type OverlapPolicy = Literal["allow", "skip"]

# The time for which workers of two releases are expected to overlap in a deploy.
ROLLOUT_DURATION = 600.0
MAX_HANDLED_RANGES = 16


class ScheduleDefinition(Struct, frozen=True):
    """The due times of a schedule, and the job to enqueue at each of them."""

    recurrence: Recurrence
    batch: InsertBatch
    overlap: OverlapPolicy = "allow"
    # None for a declaration that is matched to its row by similarity.
    name: str | None = None
    # Identifies the arguments of an `App.cron` call, in every process. Empty for an upsert.
    declaration: str = ""


class ScheduleStatus(Struct, frozen=True):
    """A stored schedule. `payload` is its job's arguments as JSON. Times are Unix timestamps."""

    name: str
    app: str | None
    task: str
    queue: str
    payload: str | None
    expression: str
    tz: str
    missed: MissedRunPolicy
    overlap: OverlapPolicy
    paused: bool
    # Whether `App.cron` declares it.
    declared: bool
    last_run_at: float | None
    last_job_id: int | None
    next_run_at: float | None


class ScheduleRecord(Struct, frozen=True):
    """The stored row of one schedule."""

    app: str
    # Unique within `app`, and unchanged by an edit.
    name: str
    # What `App.cron` last declared, or "" if no code declares the schedule.
    declaration: str
    task: str
    queue: str
    expression: str
    zone: str
    missed: MissedRunPolicy = "once"
    overlap: OverlapPolicy = "allow"
    # An InsertBatch as JSON. It is None in a row from schema version 1.
    job: str | None = None
    # Whether the declaration has `name=`.
    is_named: bool = False
    # Whether `upsert_schedule` wrote the definition, which then overrides `declaration`.
    is_upserted: bool = False
    is_paused: bool = False
    # A declared schedule keeps its row when it is deleted, so that running workers stop it.
    is_deleted: bool = False
    # A sample of the declaring App's tasks, which distinguishes unnamed Apps.
    # It is empty in a row from schema version 1, which did not record the App.
    app_tasks: tuple[str, ...] = ()
    # Inclusive ranges in which every due time ran or was skipped, least recently written first.
    # A single high-water mark would stop the schedule after the clock steps forward and back.
    handled_ranges: tuple[tuple[float, float], ...] = ()
    # When `expression` took effect. An interval counts from this time.
    anchored_at: float = 0
    last_run_at: float | None = None
    last_job_id: int | None = None
    # A due time that was missed before an edit, and still has to run.
    missed_run_at: float | None = None
    # Only for an upserted schedule that is not paused: when a worker must evaluate it next, and
    # when that was computed. A clock that is behind `evaluated_at` also makes it due.
    next_run_at: float | None = None
    evaluated_at: float | None = None
    # When a worker of the App started without this declaration.
    removed_at: float | None = None
    # The stored revision that a write expects, or 0 for a new row. The store draws each revision at
    # random, so that a row that was deleted and created again matches no earlier read.
    revision: int = 0

    @property
    def is_declared(self) -> bool:
        """Whether `App.cron` declares the schedule."""
        return bool(self.declaration)

    def parse_recurrence(self) -> Recurrence:
        """Return the stored due times. Raises ConfigurationError if `zone` is not a known name."""
        recurrence = parse_stored_recurrence(self.expression, self.zone, self.missed)
        return recurrence.anchor_at(self.anchored_at)

    def decode_job(self) -> InsertBatch | None:
        """Return the job of each run, or None if no worker of this release has stored it."""
        return None if self.job is None else json.decode(self.job, type=InsertBatch)

    def find_next_run(self, now: float) -> float | None:
        """Return the first due time after `now`, or None if it is paused or `zone` is unknown."""
        with suppress(ConfigurationError):
            return None if self.is_paused else self.parse_recurrence().get_next_run(now)
        return None

    def build_status(self, now: float) -> ScheduleStatus:
        """Return the public form of this row at the time `now`."""
        batch = self.decode_job()
        return ScheduleStatus(
            name=self.name,
            app=self.app or None,
            task=self.task,
            queue=self.queue,
            payload=batch.payloads[0] if batch else None,
            expression=self.expression,
            tz=self.zone,
            missed=self.missed,
            overlap=self.overlap,
            paused=self.is_paused,
            declared=self.is_declared,
            last_run_at=self.last_run_at,
            last_job_id=self.last_job_id,
            next_run_at=self.find_next_run(now),
        )


def build_record(
    app: str, name: str, definition: ScheduleDefinition, row: ScheduleRecord | None, now: float
) -> ScheduleRecord:
    """Return a new row for `definition`, which continues the runs of `row` if there is one."""
    attributes, recurrence = definition.batch.attributes, definition.recurrence
    record = ScheduleRecord(
        app=app,
        name=name,
        declaration=definition.declaration,
        task=attributes.task,
        queue=attributes.queue,
        expression=recurrence.expression,
        zone=str(recurrence.zone),
        missed=recurrence.missed,
        overlap=definition.overlap,
        job=json.encode(definition.batch).decode(),
        is_named=definition.name is not None,
        anchored_at=truncate_to_milliseconds(now),
    )
    if row is None or row.is_deleted:
        return start_at(record, now)
    record = replace(
        record,
        is_paused=row.is_paused,
        handled_ranges=row.handled_ranges,
        last_run_at=row.last_run_at,
        last_job_id=row.last_job_id,
        missed_run_at=row.missed_run_at,
    )
    if row.removed_at is None and (row.expression, row.zone) == (record.expression, record.zone):
        return replace(record, anchored_at=row.anchored_at)
    missed_run_at = None
    if row.removed_at is None or now - row.removed_at < ROLLOUT_DURATION:
        try:
            previous = row.parse_recurrence()
        except ConfigurationError:  # The zone has no IANA name.
            previous = parse_recurrence(row.expression, recurrence.zone, "once")
        missed_run_at = find_due_time(row, previous, row.removed_at or now)
    return start_at(replace(record, missed_run_at=missed_run_at), now)


def find_due_time(record: ScheduleRecord, recurrence: Recurrence, now: float) -> float | None:
    """Return the latest due time up to `now` that `record` has not handled."""
    ranges = record.handled_ranges
    handled_until = max((end for start, end in ranges if start <= now), default=now)
    due_at = recurrence.get_latest_run(handled_until, now) if handled_until < now else None
    if due_at is None:
        return record.missed_run_at
    # After a small step back, the run that ended a downtime also covers `due_at`.
    is_covered = any(0 < start - now < now - due_at for start, _ in ranges)
    return record.missed_run_at if is_covered else due_at


def mark_handled(record: ScheduleRecord, recurrence: Recurrence, due_at: float) -> ScheduleRecord:
    """Return `record` with `due_at`, and any missed run before it, marked as handled."""
    ranges, first = list(record.handled_ranges), due_at
    earlier = [time_range for time_range in ranges if time_range[1] < due_at]
    previous = max(earlier, key=lambda time_range: time_range[1], default=None)
    if previous and recurrence.get_next_run(previous[1]) == due_at:
        ranges.remove(previous)
        first = previous[0]
    ranges.append((first, due_at))
    return replace(record, handled_ranges=tuple(ranges[-MAX_HANDLED_RANGES:]), missed_run_at=None)


def start_at(record: ScheduleRecord, now: float) -> ScheduleRecord:
    """Return `record` with no due time before `now`, apart from its `missed_run_at`."""
    ranges = (*record.handled_ranges, (now, now))
    return replace(record, handled_ranges=ranges[-MAX_HANDLED_RANGES:])


def set_next_evaluation(record: ScheduleRecord, next_run_at: float, now: float) -> ScheduleRecord:
    """Return the upserted `record` with the time at which workers find it due."""
    return replace(record, next_run_at=next_run_at, evaluated_at=floor(now))


def index_record(record: ScheduleRecord, now: float) -> ScheduleRecord:
    """Return the edited `record` with its `next_run_at` and `evaluated_at` recomputed."""
    if not record.is_upserted or record.is_paused or record.is_deleted:
        return replace(record, next_run_at=None, evaluated_at=None)
    recurrence = record.parse_recurrence()
    next_run_at = find_due_time(record, recurrence, now) or recurrence.get_next_run(now)
    return set_next_evaluation(record, next_run_at, now)
