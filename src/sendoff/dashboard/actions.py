"""The actions that change the store. Each is a POST with query parameters and a redirect."""

import logging
from collections.abc import Callable
from functools import partial
from urllib.parse import parse_qsl

from sendoff.app.client import Client, get_state
from sendoff.core.text import escape_control_characters
from sendoff.dashboard import dead_letter_pages, schedules_page, workflow_page
from sendoff.dashboard.notices import build_notice_query
from sendoff.dashboard.pages import PAGES
from sendoff.dashboard.query import Query, get_queue, parse_job_id
from sendoff.dashboard.rendering import build_link
from sendoff.monitoring.snapshot import StoreSnapshot

log = logging.getLogger("sendoff")


def perform_action(app: Client, action: str, query: Query, form: Query) -> str:
    """Apply and log `action`, and return the URL to redirect to. The `form` is not logged."""
    page, _, query_string = query.pop("back", "").removeprefix("./").partition("?")
    notice = ACTIONS[action](app, form | query)
    log.info("Dashboard: %s (%s)", escape_control_characters(notice), build_link(action, **query))
    notice_query = build_notice_query(get_state(app).store, notice)
    return build_link(page if page in PAGES else "", **dict(parse_qsl(query_string)) | notice_query)


def _change_job(change: Callable[[int], int], notice: str, query: Query) -> str:
    """Call `change` with the job's id. `notice` has a placeholder for the id."""
    if change(job_id := parse_job_id(query)):
        return notice.format(job_id)
    return f"Nothing was changed: job {job_id} changed state after the page was loaded."


def _retry_jobs(app: Client, query: Query) -> str:
    if "id" in query:
        return _change_job(app.retry, "Retried job {}.", query)
    return dead_letter_pages.change_dead_jobs(app, query, purge=False)


def _purge_jobs(app: Client, query: Query) -> str:
    if "id" in query:
        return _change_job(app.purge, "Purged job {}.", query)
    return dead_letter_pages.change_dead_jobs(app, query, purge=True)


def _cancel_job(app: Client, query: Query) -> str:
    return _change_job(app.cancel, "Cancelled job {}.", query)


def _stop_job(app: Client, query: Query) -> str:
    return _change_job(partial(app.cancel, interrupt=True), "Stopping job {}.", query)


def _restart_workflow(app: Client, query: Query) -> str:
    return _change_job(partial(app.retry, restart=True), "Restarted workflow {}.", query)


def _run_job_now(app: Client, query: Query) -> str:
    return _change_job(app.run_now, "Job {} is due now.", query)


def _get_queue_name(app: Client, query: Query) -> str:
    snapshot = StoreSnapshot(get_state(app).get_checked_store())
    return get_queue(snapshot, query.get("queue", "")).name


def _pause_queue(app: Client, query: Query) -> str:
    app.pause(queue := _get_queue_name(app, query))
    return f'Paused queue "{queue}". Its running jobs finish.'


def _resume_queue(app: Client, query: Query) -> str:
    app.resume(queue := _get_queue_name(app, query))
    return f'Resumed queue "{queue}".'


def _configure_partition(app: Client, query: Query, *, paused: bool) -> str:
    queue, key = _get_queue_name(app, query), query.get("partition", "")
    app.configure_partition(queue, key, paused=paused)
    partition = f'partition "{key}" of queue "{queue}"'
    return f"Paused {partition}. Its running jobs finish." if paused else f"Resumed {partition}."


# The function for each action's URL path. It returns a notice that names what it changed.
ACTIONS: dict[str, Callable[[Client, Query], str]] = {
    "retry": _retry_jobs,
    "purge": _purge_jobs,
    "cancel": _cancel_job,
    "stop": _stop_job,
    "run-now": _run_job_now,
    "signal": workflow_page.send_signal,
    "restart": _restart_workflow,
    "pause": _pause_queue,
    "resume": _resume_queue,
    "pause-schedule": schedules_page.pause_schedule,
    "resume-schedule": schedules_page.resume_schedule,
    "run-schedule": schedules_page.run_schedule,
    "delete-schedule": schedules_page.delete_schedule,
    "pause-partition": partial(_configure_partition, paused=True),
    "resume-partition": partial(_configure_partition, paused=False),
}
