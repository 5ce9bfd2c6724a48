"""Enqueues the runs of an App's schedules. Every worker tries, and the store accepts one."""

import logging
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from itertools import batched
from math import inf
from time import monotonic
from typing import NamedTuple

from msgspec.structs import replace

from sendoff.core.admission import CapacityExceeded
from sendoff.core.schedules import (
    ROLLOUT_DURATION,
    ScheduleDefinition,
    ScheduleRecord,
    find_due_time,
    mark_handled,
    set_next_evaluation,
    start_at,
)
from sendoff.errors import ConfigurationError
from sendoff.stores.schedules import (
    BATCH_SIZE,
    AppliedWrites,
    DueSchedules,
    NamedSchedules,
    SchedulePage,
    ScheduleStore,
    ScheduleWrite,
)
from sendoff.worker.config import WorkerConfig
from sendoff.worker.declared_schedules import DeclaredScheduleIndex

log = logging.getLogger("sendoff")

# The seconds after which a burst of due schedules lets the worker's other maintenance run.
TIME_SLICE = 0.25
INVALID_ROW_RETRY_DELAY = 60.0


class _Run(NamedTuple):
    """The write that advances a schedule, and the level and message to log once it is applied."""

    write: ScheduleWrite
    log_entry: tuple[int, str] | None = None


class Scheduler:
    """Stores the declared schedules of `config`, and enqueues a job at each due time."""

    def __init__(self, store: ScheduleStore, config: WorkerConfig) -> None:
        self._store = store
        self._app = config.app_name
        self._time_slice = inf if config.drain else TIME_SLICE
        self._declared = DeclaredScheduleIndex(store, config)
        self._unfinished_pass: Generator[None, None, float] | None = None
        # The queues that refused a run, in this pass and in the previous one.
        self._blocked_queues: set[str] = set()
        self._previously_blocked_queues: set[str] = set()
        self._ahead_of_clock_names: set[str] = set()
        self._pass_started_at = 0.0

    def enqueue_due_runs(self) -> float:
        """Enqueue a job for each schedule that is due. Returns the seconds to the next due time.

        Unless the worker drains, it returns 0 after `TIME_SLICE`, and the next call continues.
        """
        steps, self._unfinished_pass = self._unfinished_pass or self._run_pass(), None
        deadline = monotonic() + self._time_slice
        try:
            while monotonic() < deadline:
                next(steps)
        except StopIteration as stop:
            return max(0, float(stop.value))
        self._unfinished_pass = steps
        return 0

    def store_declarations(self) -> None:
        """Store the declared schedules, as `enqueue_due_runs` also does."""
        self._declared.store_declarations()

    def get_upserted_delay(self) -> float:
        """Return the seconds to the next due time of an upserted schedule. Enqueues nothing."""
        page = self._store.read_schedules(DueSchedules(self._app, limit=0))
        return (page.next_due_at or inf) - page.now

    def _run_pass(self) -> Generator[None, None, float]:
        """Advance the schedules that are due now, and yield after each batch."""
        self._previously_blocked_queues, self._blocked_queues = self._blocked_queues, set()
        self._declared.store_declarations()
        page = self._store.read_schedules(DueSchedules(self._app))
        self._pass_started_at = started_at = page.now
        yield from self._advance_declared_schedules(started_at)
        while page.records:
            self._write_runs([self._plan_upserted_run(row, page) for row in page.records])
            yield
            query = DueSchedules(self._app, started_at, list(self._blocked_queues))
            page = self._store.read_schedules(query)
        return min(page.next_due_at or inf, self._declared.get_next_due_time()) - page.now

    def _advance_declared_schedules(self, now: float) -> Iterator[None]:
        for names in batched(self._declared.list_names_to_check(now), BATCH_SIZE, strict=False):
            page = self._store.read_schedules(NamedSchedules(self._app, list(names)))
            if len(page.records) < len(names):
                self._declared.reset()  # The store was emptied or replaced.
                return
            rows = {row.name: row for row in page.records}
            runs = [
                run
                for row in map(rows.__getitem__, names)  # Jobs follow the order of declaration.
                if (run := self._plan_declared_run(row, page)).write.record != row
            ]
            unwritten_names = {run.write.record.name for run in runs} - self._write_runs(runs)
            for row in page.records:
                if row.name not in unwritten_names:
                    self._declared.mark_checked(row, page.now)
            yield

    def _plan_declared_run(self, row: ScheduleRecord, page: SchedulePage) -> _Run:
        if row.is_deleted or row.is_upserted:
            return _Run(ScheduleWrite(row))
        if row.removed_at is not None and page.now - row.removed_at > ROLLOUT_DURATION:
            # This worker outlived the deploy, so the schedule is still in use.
            row = replace(row, removed_at=None)
        if row.is_paused:
            return _Run(ScheduleWrite(row))
        return self._plan_run(row, self._declared.get_definition(row), page)

    def _plan_upserted_run(self, row: ScheduleRecord, page: SchedulePage) -> _Run:
        now, batch = page.now, row.decode_job()
        assert batch
        try:
            recurrence = row.parse_recurrence()
        except ConfigurationError as error:  # This machine's time zone database lacks the zone.
            postponed = set_next_evaluation(row, now + INVALID_ROW_RETRY_DELAY, now)
            return _Run(ScheduleWrite(postponed), (logging.ERROR, f"cannot run: {error}"))
        record = set_next_evaluation(row, recurrence.get_next_run(now), now)
        return self._plan_run(record, ScheduleDefinition(recurrence, batch, row.overlap), page)

    def _plan_run(
        self, record: ScheduleRecord, definition: ScheduleDefinition, page: SchedulePage
    ) -> _Run:
        now, recurrence = page.now, definition.recurrence
        self._warn_if_clock_stepped_back(record, now)
        if all(start > now for start, _ in record.handled_ranges):
            record = start_at(record, now)
        if (due_at := find_due_time(record, recurrence, now)) is None:
            return _Run(ScheduleWrite(record))
        record = mark_handled(record, recurrence, due_at)
        # The time that a burst of schedules takes does not make its last runs missed ones.
        if not recurrence.should_enqueue(due_at, self._pass_started_at):
            message = f"skips the run that it missed {now - due_at:.0f} s ago"
            return _Run(ScheduleWrite(record), (logging.WARNING, message))
        if definition.overlap == "skip" and record.last_job_id in page.pending_job_ids:
            message = f"skips a run, since its job {record.last_job_id} has not ended"
            return _Run(ScheduleWrite(record), (logging.INFO, message))
        return _Run(ScheduleWrite(replace(record, last_run_at=due_at), definition.batch))

    def _write_runs(self, runs: Sequence[_Run]) -> set[str]:
        """Write `runs` with a commit for each queue. Returns the names of the written rows."""
        runs_by_queue = defaultdict(list)
        for run in runs:
            runs_by_queue[run.write.record.queue].append(run)
        written_names = set()
        for queue, queue_runs in runs_by_queue.items():
            for run in self._write_while_admitted(queue, queue_runs):
                written_names.add(name := run.write.record.name)
                if run.log_entry:
                    log.log(run.log_entry[0], "schedule %r %s", name, run.log_entry[1])
        return written_names

    def _write_while_admitted(self, queue: str, runs: list[_Run]) -> Iterator[_Run]:
        """Write as many of `runs` as `queue` admits, and yield those that were written."""
        was_blocked = queue in self._previously_blocked_queues
        batch_size = 1 if was_blocked else len(runs)
        while runs and queue not in self._blocked_queues:
            writes = [run.write for run in runs[:batch_size]]
            result = self._store.write_schedules(writes, skip_locked=True)
            if isinstance(result, AppliedWrites):
                yield from (runs[index] for index in result.indexes)
                runs, batch_size = runs[batch_size:], batch_size * 2
            elif len(writes) > 1:
                batch_size = len(writes) // 2
            else:
                self._blocked_queues.add(queue)
                if isinstance(result, CapacityExceeded) and not was_blocked:
                    name = writes[0].record.name
                    log.warning("schedule %r waits for capacity: %s", name, result.to_error())

    def _warn_if_clock_stepped_back(self, row: ScheduleRecord, now: float) -> None:
        if row.last_run_at is None or row.last_run_at <= now:
            self._ahead_of_clock_names.discard(row.name)
        elif row.name not in self._ahead_of_clock_names:
            self._ahead_of_clock_names.add(row.name)
            log.warning(
                "The store's clock is %.0f s behind the last run of schedule %r. "
                "Due times that already ran are not repeated",
                row.last_run_at - now,
                row.name,
            )
