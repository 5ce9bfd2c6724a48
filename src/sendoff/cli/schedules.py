"""`sendoff schedules`: lists, pauses, resumes, deletes and runs stored schedules."""

from datetime import UTC, datetime
from itertools import islice
from typing import Annotated

import cyclopts
from cyclopts import Parameter

from sendoff.app.client import Client, get_state
from sendoff.cli.connection import open_client, open_existing_store
from sendoff.cli.options import AsJson, Integer, Url
from sendoff.cli.output import Preview, print_json, print_note, print_table
from sendoff.core import validation
from sendoff.core.job import MAX_JOB_ID
from sendoff.core.schedules import ScheduleStatus
from sendoff.errors import ConfigurationError
from sendoff.stores.schedules import ListedSchedules

DEFAULT_TABLE_LIMIT = 100

schedules = cyclopts.App(name="schedules", help="List, pause, resume, delete or run schedules.")

ScheduleName = Annotated[str, Parameter(help="The schedule's name.")]
AppName = Annotated[
    str | None, Parameter(help='Only the schedules of the App with this name, or "" for none.')
]


@schedules.default
@schedules.command(name="list")
def list_schedules(
    *,
    search: str = "",
    limit: Integer | None = None,
    app_name: AppName = None,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """List schedules by App and name. This is the default.

    Parameters
    ----------
    search
        Only those whose name or task contains this text.
    limit
        How many to list. By default 100, or all of them with --json.
    """
    if limit is None:
        limit = MAX_JOB_ID - 1 if as_json else DEFAULT_TABLE_LIMIT
    validation.validate_int("--limit", limit, 1, MAX_JOB_ID - 1)
    query = _build_query(app_name, search and validation.validate_key("--search", search))
    statuses = list(islice(open_existing_store(url).iterate_schedules(query), limit + 1))
    if as_json:
        print_json(statuses[:limit])
    elif statuses:
        _print_schedules(statuses[:limit])
    else:
        print("No schedule matches." if search or app_name else "There are no schedules.")
    if len(statuses) > limit:
        print_note(f"only the first {limit:,} are listed: raise --limit, or pass --search")


@schedules.command(name="pause")
def pause_schedule(
    name: ScheduleName, /, *, app_name: AppName = None, url: Url = None, as_json: AsJson = False
) -> None:
    """Stop a schedule from enqueueing jobs."""
    client, status = _find_schedule(url, name, app_name)
    client.pause_schedule(name, app=status.app or "")
    _print_result(status, as_json, f"Paused schedule {name!r}.", paused=True)


@schedules.command(name="resume")
def resume_schedule(
    name: ScheduleName, /, *, app_name: AppName = None, url: Url = None, as_json: AsJson = False
) -> None:
    """Continue a paused schedule from its next due time."""
    client, status = _find_schedule(url, name, app_name)
    client.resume_schedule(name, app=status.app or "")
    _print_result(status, as_json, f"Resumed schedule {name!r}.", paused=False)


@schedules.command(name="delete")
def delete_schedule(
    name: ScheduleName, /, *, app_name: AppName = None, url: Url = None, as_json: AsJson = False
) -> None:
    """Delete a schedule. The jobs that it has enqueued remain."""
    client, status = _find_schedule(url, name, app_name)
    client.delete_schedule(name, app=status.app or "")
    _print_result(status, as_json, f"Deleted schedule {name!r}.", deleted=True)
    if status.declared:
        print_note("a worker whose code declares it stores it again when it starts")


@schedules.command(name="run")
def run_schedule(
    name: ScheduleName, /, *, app_name: AppName = None, url: Url = None, as_json: AsJson = False
) -> None:
    """Enqueue a schedule's job now, in addition to its due times."""
    client, status = _find_schedule(url, name, app_name)
    handle = client.run_schedule(name, app=status.app or "")
    message = {
        "accepted": f"Enqueued job {handle.id} of schedule {name!r}.",
        "duplicate": f"Nothing was enqueued: schedule {name!r} already has job {handle.id}.",
        "shed": f"The job of schedule {name!r} was shed, since queue {status.queue!r} is full.",
    }[handle.admission]
    _print_result(status, as_json, message, id=handle.id, admission=handle.admission)


def _build_query(app_name: str | None, text: str) -> ListedSchedules:
    app = app_name and validation.validate_name("--app-name", app_name)
    return ListedSchedules(app, text, (app or "", ""))


def _find_schedule(
    url: str | None, name: str, app_name: str | None
) -> tuple[Client, ScheduleStatus]:
    """Return a client, and the only schedule called `name` among those that `app_name` selects."""
    client, query = open_client(url), _build_query(app_name, validation.validate_key("name", name))
    candidates = get_state(client).store.iterate_schedules(query)
    matches = [status for status in candidates if status.name == name]
    if not matches:
        raise ConfigurationError(f"there is no schedule {name!r}: see `sendoff schedules`")
    if len(matches) > 1:
        app_names = ", ".join(repr(status.app or "") for status in matches)
        raise ConfigurationError(
            f"several Apps have a schedule {name!r}: pass --app-name with one of {app_names}"
        )
    return client, matches[0]


def _print_result(status: ScheduleStatus, as_json: bool, message: str, **fields: object) -> None:
    if as_json:
        print_json({"name": status.name, "app": status.app, **fields})
    else:
        print(message)


def _print_schedules(statuses: list[ScheduleStatus]) -> None:
    headings = ["app", "name", "task", "expression", "zone", "last run", "next run"]
    rows = [
        [
            status.app or "-",
            status.name,
            Preview(status.task),
            status.expression,
            status.tz,
            _format_time(status.last_run_at),
            "paused" if status.paused else _format_time(status.next_run_at),
        ]
        for status in statuses
    ]
    start = 0 if any(status.app for status in statuses) else 1
    print_table(headings[start:], [row[start:] for row in rows])


def _format_time(timestamp: float | None) -> str:
    return "-" if timestamp is None else f"{datetime.fromtimestamp(timestamp, UTC):%F %TZ}"
