"""Changes one stored schedule at a time, in the caller's transaction or in a commit of its own."""

from collections.abc import Callable
from reprlib import repr as short_repr

from msgspec.structs import replace

from sendoff.app.state import AppState
from sendoff.core import validation
from sendoff.core.admission import CapacityExceeded, LockConflict
from sendoff.core.job import InsertResult
from sendoff.core.recurrence import truncate_to_milliseconds
from sendoff.core.schedules import (
    ScheduleDefinition,
    ScheduleRecord,
    build_record,
    index_record,
    start_at,
)
from sendoff.errors import ConfigurationError, TransactionError
from sendoff.runtime.operations import Operation
from sendoff.stores.schedules import NamedSchedules, SchedulePage, ScheduleWrite
from sendoff.stores.transactions import TransactionAdapter

# Takes the stored row, if any, and the page that it came from. Returns None to change nothing.
type _Edit = Callable[[ScheduleRecord | None, SchedulePage], ScheduleWrite | None]


class ScheduleEditor:
    """Edits the schedule `name` of the App `app`, which defaults to the App of `state`."""

    def __init__(self, state: AppState, name: str, tx: object, app: str | None = None) -> None:
        self._state = state
        self._name = validation.validate_key("name", name)
        self._tx = tx
        self._app = (
            state.system.name if app is None else app and validation.validate_key("app", app)
        )
        # The row as it was before the latest edit.
        self.row: ScheduleRecord | None = None

    def upsert(self, definition: ScheduleDefinition) -> Operation[None]:
        """Create the schedule, or replace its definition."""

        def edit(row: ScheduleRecord | None, page: SchedulePage) -> ScheduleWrite | None:
            record = build_record(self._app, self._name, definition, row, page.now)
            record = replace(record, is_upserted=True, is_named=False)
            if row:
                record = replace(
                    record,
                    declaration=row.declaration if row.app_tasks else "",
                    is_named=row.is_named,
                    app_tasks=row.app_tasks,
                    revision=row.revision,
                    next_run_at=row.next_run_at,
                    evaluated_at=row.evaluated_at,
                )
            return None if record == row else ScheduleWrite(index_record(record, page.now))

        yield from self._apply_edit(edit)

    def delete(self) -> Operation[bool]:
        """Delete the schedule. Returns whether it existed."""

        def edit(row: ScheduleRecord | None, page: SchedulePage) -> ScheduleWrite | None:
            if row is None or row.is_deleted:
                return None
            if row.is_declared and row.app_tasks:
                return ScheduleWrite(index_record(replace(row, is_deleted=True), page.now))
            return ScheduleWrite(row, is_deletion=True)

        return (yield from self._apply_edit(edit)) is not None

    def set_paused(self, is_paused: bool) -> Operation[None]:
        """Pause or resume the schedule. The due times in between never run."""

        def edit(row: ScheduleRecord | None, page: SchedulePage) -> ScheduleWrite | None:
            row = self._require_row(row, page.now)
            if row.is_paused == is_paused:
                return None
            record = replace(row, is_paused=is_paused, missed_run_at=None)
            if not is_paused:
                record = start_at(record, page.now)
            return ScheduleWrite(index_record(record, page.now))

        yield from self._apply_edit(edit)

    def run(self) -> Operation[InsertResult]:
        """Enqueue the schedule's job. With overlap="skip", a pending job counts as a duplicate."""

        def edit(row: ScheduleRecord | None, page: SchedulePage) -> ScheduleWrite | None:
            row = self._require_row(row, page.now)
            if row.last_job_id in page.pending_job_ids:
                return None
            if (batch := row.decode_job()) is None:
                raise ConfigurationError(
                    f"schedule {self._name!r} was stored by release 0.1, without its job: "
                    "start a worker that declares it first"
                )
            if not row.revision:
                return ScheduleWrite(row)
            last_run_at = truncate_to_milliseconds(page.now)
            return ScheduleWrite(replace(row, last_run_at=last_run_at), batch)

        # The result is empty if the edit has only stored a declaration.
        while (results := (yield from self._apply_edit(edit))) == []:
            pass
        if results:
            return results[0]
        assert self.row and self.row.last_job_id
        return InsertResult([self.row.last_job_id], duplicate=True)

    def _require_row(self, row: ScheduleRecord | None, now: float) -> ScheduleRecord:
        """Return `row`, or a new one if the code declares this name and no worker has stored it."""
        if row and not row.is_deleted:
            return row
        is_own_app = self._app == self._state.system.name
        definition = self._state.registry.schedules.get(self._name) if is_own_app else None
        if row is None and definition and definition.name:
            record = build_record(self._app, self._name, definition, None, now)
            return replace(record, app_tasks=(record.task,))
        raise ConfigurationError(
            f"there is no schedule {short_repr(self._name)}: pass a name from list_schedules()"
        )

    def _apply_edit(self, edit: _Edit) -> Operation[list[InsertResult] | None]:
        """Repeat `edit` until its write has no conflict. Returns None if it changes nothing."""

        def read_and_write(tx: TransactionAdapter | None) -> Operation[list[InsertResult] | None]:
            query = NamedSchedules(self._app, [self._name])
            store = self._state.store
            if tx is None:
                store.prepare()
            while True:
                if tx:
                    page = yield from store.read_schedules_in_transaction(tx, query)
                else:
                    page = store.read_schedules(query)
                self.row = page.records[0] if page.records else None
                if (write := edit(self.row, page)) is None:
                    return None
                if tx:
                    result = yield from store.write_schedule_in_transaction(tx, write)
                else:
                    result = store.write_schedules([write])
                if isinstance(result, CapacityExceeded):
                    raise result.to_error()
                if isinstance(result, LockConflict):
                    raise TransactionError(
                        f"another transaction has taken the idempotency key of schedule "
                        f"{self._name!r}. Nothing was enqueued: retry when it has ended"
                    )
                if result.indexes:
                    return result.results

        return self._state.producer.run_in_transaction(read_and_write, self._tx)
