"""The page of schedules, and the actions that pause, resume, run and delete one."""

from sendoff.app.client import Client
from sendoff.core import validation
from sendoff.dashboard.query import PAGE_SIZE, Context, Query, parse_optional
from sendoff.dashboard.totals import JobTotals


def build_schedules_context(totals: JobTotals, query: Query) -> Context:
    """List one page of the schedules whose name or task contains the parameter `text`."""
    text, after_app, after_name = (
        parse_optional(query, name, validation.validate_key) or ""
        for name in ("text", "after_app", "after")
    )
    after = (after_app, after_name) if after_name else None
    schedules = totals.snapshot.list_schedules(text, after, PAGE_SIZE + 1)
    return {"schedules": schedules[:PAGE_SIZE], "has_more": len(schedules) > PAGE_SIZE}


def pause_schedule(app: Client, query: Query) -> str:
    """Pause the schedule that `query` names, and return the notice."""
    app.pause_schedule(name := query.get("name", ""), app=query.get("app", ""))
    return f'Paused schedule "{name}".'


def resume_schedule(app: Client, query: Query) -> str:
    """Resume the schedule that `query` names, and return the notice."""
    app.resume_schedule(name := query.get("name", ""), app=query.get("app", ""))
    return f'Resumed schedule "{name}".'


def run_schedule(app: Client, query: Query) -> str:
    """Enqueue the job of the schedule that `query` names, and return the notice."""
    handle = app.run_schedule(name := query.get("name", ""), app=query.get("app", ""))
    return {
        "accepted": f'Enqueued job {handle.id} for schedule "{name}".',
        "duplicate": f'Nothing was enqueued: schedule "{name}" already has job {handle.id}.',
        "shed": f'Nothing was enqueued: the queue of schedule "{name}" is full.',
    }[handle.admission]


def delete_schedule(app: Client, query: Query) -> str:
    """Delete the schedule that `query` names, and return the notice."""
    if app.delete_schedule(name := query.get("name", ""), app=query.get("app", "")):
        return f'Deleted schedule "{name}".'
    return "Nothing was changed: the schedule was deleted after the page was loaded."
