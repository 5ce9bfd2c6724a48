"""The methods that list, pause, resume, delete and run stored schedules."""

from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, cast

from sendoff.app.schedule_editor import ScheduleEditor
from sendoff.app.state import AppState
from sendoff.core import validation
from sendoff.core.job import MAX_JOB_ID
from sendoff.core.schedules import ScheduleStatus
from sendoff.runtime.operations import Operation, arun_operation, run_operation
from sendoff.stores.schedules import ListedSchedules

if TYPE_CHECKING:
    from sendoff.app.client import Client
    from sendoff.app.handle import Handle


class ScheduleClient:
    """A base class of `Client`. Each method acts on the schedules of the App named `app`.

    `app` defaults to this App's name, and is "" for an App that has none.
    """

    _state: AppState

    def list_schedules(
        self, text: str = "", *, after: str = "", limit: int | None = None
    ) -> list[ScheduleStatus]:
        """Return this App's schedules whose name or task contains `text`, in order of name.

        It returns all of them, or the first `limit` whose names follow `after`.
        """
        if limit is not None:
            validation.validate_int("limit", limit, 1, MAX_JOB_ID)
        app = self._state.system.name
        text = "" if text == "" else validation.validate_key("text", text)
        after = "" if after == "" else validation.validate_key("after", after)
        query = ListedSchedules(app, text, (app, after))
        return list(islice(self._state.get_checked_store().iterate_schedules(query), limit))

    async def alist_schedules(
        self, text: str = "", *, after: str = "", limit: int | None = None
    ) -> list[ScheduleStatus]:
        """Like `list_schedules`, without blocking the event loop."""
        call = partial(self.list_schedules, text, after=after, limit=limit)
        return await self._state.acall_blocking(call)

    def delete_schedule(self, name: str, *, tx: object = None, app: str | None = None) -> bool:
        """Delete a schedule, but not the jobs that it has enqueued. Returns whether it existed."""
        return run_operation(ScheduleEditor(self._state, name, tx, app).delete())

    async def adelete_schedule(
        self, name: str, *, tx: object = None, app: str | None = None
    ) -> bool:
        """Like `delete_schedule`, without blocking the event loop."""
        return await arun_operation(ScheduleEditor(self._state, name, tx, app).delete())

    def pause_schedule(self, name: str, *, tx: object = None, app: str | None = None) -> None:
        """Stop a schedule from enqueueing jobs until it is resumed."""
        run_operation(ScheduleEditor(self._state, name, tx, app).set_paused(True))

    async def apause_schedule(
        self, name: str, *, tx: object = None, app: str | None = None
    ) -> None:
        """Like `pause_schedule`, without blocking the event loop."""
        await arun_operation(ScheduleEditor(self._state, name, tx, app).set_paused(True))

    def resume_schedule(self, name: str, *, tx: object = None, app: str | None = None) -> None:
        """Continue a paused schedule from its next due time."""
        run_operation(ScheduleEditor(self._state, name, tx, app).set_paused(False))

    async def aresume_schedule(
        self, name: str, *, tx: object = None, app: str | None = None
    ) -> None:
        """Like `resume_schedule`, without blocking the event loop."""
        await arun_operation(ScheduleEditor(self._state, name, tx, app).set_paused(False))

    def run_schedule(self, name: str, *, tx: object = None, app: str | None = None) -> Handle[Any]:
        """Enqueue a schedule's job now, in addition to its due times, even if it is paused.

        With overlap="skip", it returns a "duplicate" handle of a previous job that has not ended.
        """
        return run_operation(_run_schedule(self, ScheduleEditor(self._state, name, tx, app)))

    async def arun_schedule(
        self, name: str, *, tx: object = None, app: str | None = None
    ) -> Handle[Any]:
        """Like `run_schedule`, without blocking the event loop."""
        return await arun_operation(_run_schedule(self, ScheduleEditor(self._state, name, tx, app)))


def _run_schedule(owner: ScheduleClient, editor: ScheduleEditor) -> Operation[Handle[Any]]:
    from sendoff.app.handle import Handle  # That module imports Client, which derives from this.

    result, client = (yield from editor.run()), cast("Client", owner)
    assert editor.row
    definition = client._state.registry.find_definition(editor.row.task)
    if not result.ids:
        return Handle(None, "shed", client, definition)
    return Handle(
        result.ids[0], "duplicate" if result.duplicate else "accepted", client, definition
    )
