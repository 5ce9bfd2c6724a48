"""The part of a job's page that draws a workflow, and the actions that signal and restart one."""

from typing import NamedTuple

from msgspec import DecodeError, Raw, json

from sendoff.app.client import Client
from sendoff.core.workflows import StepRecord, WorkflowStatus
from sendoff.dashboard.query import Query, parse_job_id
from sendoff.errors import ConfigurationError
from sendoff.monitoring.snapshot import StoreSnapshot
from sendoff.monitoring.workflows import describe_wait, mask_status

STEPS_PAGE_SIZE = 100
# The characters read of each result. Fewer are displayed, since a secret that is cut is not masked.
MAX_VALUE_LENGTH = 4000
# In percent of the timeline, so that a short step is visible beside a long wait.
MIN_BAR_WIDTH = 1.0


class StepBar(NamedTuple):
    """A step on the timeline. `start` and `width` are in percent, and `accent` is a CSS class."""

    step: StepRecord
    start: float
    width: float
    duration: float
    accent: str


class WorkflowView(NamedTuple):
    """One page of a workflow's steps, with their sensitive values masked."""

    status: WorkflowStatus
    bars: list[StepBar]
    waits: list[str]
    awaited_signal: str
    start_time: float
    end_time: float
    next_cursor: int | None


def build_workflow_view(snapshot: StoreSnapshot, job_id: int, after: int) -> WorkflowView | None:
    """Return the steps of job `job_id` that follow position `after`, or None if it is gone."""
    job = snapshot.get_job(job_id)
    status = snapshot.store.workflows.read_status(
        job_id, after=after, limit=STEPS_PAGE_SIZE + 1, result_length=MAX_VALUE_LENGTH
    )
    if not (job and status):
        return None
    status = mask_status(snapshot.store, job, status)
    page = status.steps[:STEPS_PAGE_SIZE]
    steps = [step for step in page if step.kind != "compensation"]
    # A step that is still pending ends with its workflow.
    now = job.due_at if job.state in ("dead", "done") else snapshot.now
    start_time = min((step.started_at for step in steps), default=now)
    end_time = max((step.finished_at or now for step in steps), default=now)
    return WorkflowView(
        status,
        [_build_bar(step, start_time, end_time, now) for step in steps],
        [describe_wait(step, snapshot.now) for step in status.awaited_steps],
        next((step.name for step in status.awaited_steps if step.kind == "signal"), ""),
        start_time,
        end_time,
        page[-1].position if len(status.steps) > STEPS_PAGE_SIZE else None,
    )


def send_signal(app: Client, query: Query) -> str:
    """Send the signal `name` with the JSON text `value`, and return the notice."""
    job_id, name = parse_job_id(query), query.get("name", "")
    try:
        value = json.decode(query.get("value", "").strip() or "null", type=Raw)
    except DecodeError, RecursionError:
        # The value is not quoted, since it may be a secret.
        raise ConfigurationError(
            "the signal was not sent, because its value is not JSON: pass a value such as true, "
            '"text" or {"approved": true}'
        ) from None
    app.send_signal(job_id, name, value)
    return f'Sent signal "{name}" to workflow {job_id}.'


def _build_bar(step: StepRecord, start_time: float, end_time: float, now: float) -> StepBar:
    duration = max((step.finished_at or now) - step.started_at, 0)
    scale = 100 / max(end_time - start_time, 1e-6)
    width = min(max(duration * scale, MIN_BAR_WIDTH), 100)
    start = min((step.started_at - start_time) * scale, 100 - width)
    if step.state in ("done", "failed"):
        accent: str = step.state
    else:
        accent = "waiting" if step.kind in ("sleep", "signal") or step.error else "running"
    return StepBar(step, round(start, 2), round(width, 2), duration, accent)
