"""Stores the schedules that a worker's code declares, and tracks when each is next due."""

from collections.abc import Iterator
from itertools import batched, cycle, islice
from math import inf

from msgspec.structs import replace

from sendoff.core.schedule_declarations import reconcile_schedules
from sendoff.core.schedules import ScheduleDefinition, ScheduleRecord
from sendoff.stores.schedules import (
    BATCH_SIZE,
    AppliedWrites,
    DeclaredSchedules,
    NamedSchedules,
    ScheduleStore,
    ScheduleWrite,
)
from sendoff.worker.config import WorkerConfig

# How many rows that are not due a pass reads, to notice that they were removed or lost.
REFRESH_BATCH_SIZE = 20
# A conflict usually means that another worker made progress, but a row can also stay locked.
MAX_CONFLICT_COUNT = 5


class DeclaredScheduleIndex:
    """Maps the declarations of `config` to their rows, so that only due rows have to be read."""

    def __init__(self, store: ScheduleStore, config: WorkerConfig) -> None:
        self._store = store
        self._config = config
        # Both are keyed by row name.
        self._definitions: dict[str, ScheduleDefinition] = {}
        self._due_times: dict[str, float] = {}
        self._refresh_order: Iterator[str] = iter(())
        # The number of declarations when all of them were last stored.
        self._stored_count: int | None = None
        # A lower bound of `_due_times`, and the store's time in the latest pass.
        self._min_due_at = self._checked_at = -inf

    def reset(self) -> None:
        """Make the next call of `store_declarations` store them again."""
        self._stored_count = None

    def store_declarations(self) -> None:
        """Write the declarations that differ from their rows, unless that has been done."""
        # The application can add schedules while this worker runs.
        if self._stored_count == len(self._config.schedules):
            return
        declared, app = self._config.schedules.copy(), self._config.app_name
        tasks = list(self._config.handlers)
        # Upserted rows are read only if a declaration needs their name.
        required_names = {schedule.name for schedule in declared.values() if schedule.name}
        for _ in range(MAX_CONFLICT_COUNT):
            page = self._store.read_schedules(DeclaredSchedules(app))
            rows = {(row.app, row.name): row for row in page.records}
            if missing_names := [name for name in required_names if (app, name) not in rows]:
                page = self._store.read_schedules(NamedSchedules(app, missing_names))
                rows |= {(row.app, row.name): row for row in page.records}
            names, records = reconcile_schedules(app, tasks, declared, [*rows.values()], page.now)
            if not (conflicts := self._write_records(records)):
                self._stored_count = len(declared)
                break
            required_names.update(record.name for record in conflicts)
        unstored_names = {record.name for record in conflicts if record.app == app}
        self._definitions = {
            name: declared[key] for key, name in names.items() if name not in unstored_names
        }
        self._due_times = dict.fromkeys(self._definitions, -inf)
        self._refresh_order, self._min_due_at = cycle(self._definitions), -inf

    def list_names_to_check(self, now: float) -> list[str]:
        """Return the names of the rows that may be due at `now`, and a few others in rotation."""
        has_clock_stepped_back, self._checked_at = now < self._checked_at, now
        if has_clock_stepped_back:
            self._due_times, self._min_due_at = dict.fromkeys(self._definitions, -inf), -inf
        due_names = []
        if self._min_due_at <= now:
            due_names = [name for name, due_at in self._due_times.items() if due_at <= now]
        return list(dict.fromkeys([*due_names, *islice(self._refresh_order, REFRESH_BATCH_SIZE)]))

    def get_definition(self, row: ScheduleRecord) -> ScheduleDefinition:
        """Return this worker's declaration of `row`, which may be older or newer than the row's."""
        definition = self._definitions[row.name]
        return replace(definition, recurrence=definition.recurrence.anchor_at(row.anchored_at))

    def mark_checked(self, row: ScheduleRecord, now: float) -> None:
        """Record that `row` has no unhandled due time up to `now`."""
        self._due_times[row.name] = due_at = self.get_definition(row).recurrence.get_next_run(now)
        self._min_due_at = min(self._min_due_at, due_at)

    def get_next_due_time(self) -> float:
        """Return the first due time after the latest pass. A refused run waits for any pass."""
        if self._min_due_at > self._checked_at:
            return self._min_due_at
        due_times = self._due_times.values()
        self._min_due_at = min(due_times, default=inf)
        return min((due_at for due_at in due_times if due_at > self._checked_at), default=inf)

    def _write_records(self, records: list[ScheduleRecord]) -> list[ScheduleRecord]:
        """Store `records`, and return those whose row has changed or is locked."""
        conflicts = []
        # Concurrent workers insert rows in the same order, so they cannot deadlock.
        records = sorted(records, key=lambda record: (record.app, record.name))
        for batch in batched(records, BATCH_SIZE, strict=False):
            result = self._store.write_schedules([*map(ScheduleWrite, batch)], skip_locked=True)
            assert isinstance(result, AppliedWrites)
            applied = set(result.indexes)
            conflicts += [record for index, record in enumerate(batch) if index not in applied]
        return conflicts
