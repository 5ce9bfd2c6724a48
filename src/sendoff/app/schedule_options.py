"""Validates the arguments that `cron` and `upsert_schedule` share."""

from datetime import timedelta, tzinfo
from typing import TYPE_CHECKING, Any

from sendoff.app.job_factory import Job, bind_factory
from sendoff.app.schedule_editor import ScheduleEditor
from sendoff.core import validation
from sendoff.core.cron import parse_recurrence, parse_stored_recurrence
from sendoff.core.job import InsertBatch
from sendoff.core.recurrence import MissedRunPolicy
from sendoff.core.schedules import OverlapPolicy, ScheduleDefinition
from sendoff.errors import ConfigurationError
from sendoff.runtime.operations import Operation

if TYPE_CHECKING:
    from sendoff.app.app import App


class ScheduleOptions:
    """The validated arguments of a schedule, which are not bound to an App yet."""

    def __init__(
        self,
        name: str | None,
        expression: str | timedelta,
        job: Job[Any],
        tz: str | tzinfo,
        missed: MissedRunPolicy,
        overlap: OverlapPolicy,
    ) -> None:
        if not isinstance(job, Job) or job._factory._tx is not None or job._factory._attachments:
            raise ConfigurationError(
                "a schedule takes a job with no tx and no attachments, "
                "created with task.job(arguments)"
            )
        self._name = None if name is None else validation.validate_name("name", name)
        self._job = job
        self._recurrence = parse_recurrence(expression, tz, missed)
        self._overlap = validation.validate_choice("overlap", overlap, ("allow", "skip"))

    def build_definition(self, app: App) -> ScheduleDefinition:
        """Return the definition whose job has the settings of `app`."""
        batch = InsertBatch(bind_factory(self._job._factory, app)._attributes, [self._job._payload])
        return ScheduleDefinition(self._recurrence, batch, self._overlap, self._name)

    def upsert(self, app: App, tx: object) -> Operation[None]:
        """Store the schedule in the store of `app`, in `tx` if it is given."""
        name, recurrence = validation.validate_name("name", self._name), self._recurrence
        try:
            parse_stored_recurrence(recurrence.expression, str(recurrence.zone), recurrence.missed)
        except ConfigurationError:
            raise ConfigurationError(
                f"tz={recurrence.zone!r} has no name by which a worker could load it: "
                'pass a name like "Europe/Berlin", or a ZoneInfo'
            ) from None
        return ScheduleEditor(app._state, name, tx).upsert(self.build_definition(app))
