"""Prints a workflow's steps, for `sendoff jobs ID`."""

from msgspec.structs import asdict

from sendoff.cli.job_output import MAX_PREVIEW_LENGTH, format_timestamp, parse_json
from sendoff.cli.output import Preview, print_table
from sendoff.core.text import escape_control_characters, get_first_line, truncate_text
from sendoff.core.workflows import StepRecord, WorkflowStatus
from sendoff.monitoring.formatting import format_precise_duration
from sendoff.monitoring.workflows import describe_wait

_STEP_LISTS = ("steps", "awaited_steps", "compensations")


def build_workflow_object(status: WorkflowStatus) -> dict[str, object]:
    """Return `status` as `--json` prints it."""
    fields = asdict(status)
    signals = [
        asdict(signal)
        | {"value": parse_json(signal.value), "sent_at": format_timestamp(signal.sent_at)}
        for signal in status.signals
    ]
    steps = {name: [*map(_build_step_object, fields[name])] for name in _STEP_LISTS}
    return fields | steps | {"signals": signals}


def print_workflow(status: WorkflowStatus, now: float) -> None:
    """Print a table of the steps, what the workflow waits for, and its unconsumed signals."""
    if status.steps:
        print()
        columns = ("step", "kind", "state", "attempts", "duration", "result or error")
        print_table(columns, (_build_step_row(step, now) for step in status.steps))
    lines = [f"It waits for {describe_wait(step, now)}." for step in status.awaited_steps]
    if status.step_count > len(status.steps):
        lines.insert(0, f"It has {status.step_count:,} steps: raise --limit to list more.")
    for signal in status.signals:
        outcome = f"was rejected: {signal.error}" if signal.error else "is not consumed yet"
        lines.append(f'Signal "{signal.name}" {outcome}.')
    for line in lines:
        print(escape_control_characters(line))


def _build_step_object(step: StepRecord) -> dict[str, object]:
    fields = asdict(step)
    times = {name: format_timestamp(fields[name]) for name in fields if name.endswith("_at")}
    return fields | times | {"result": parse_json(step.result)}


def _build_step_row(step: StepRecord, now: float) -> tuple[object, ...]:
    detail = get_first_line(step.error) if step.error else step.result or ""
    if step.kind == "jobs":
        detail = f"{step.ended_count:,} of {step.child_count:,} ended, {step.failed_count:,} failed"
    has_started = step.state not in ("registered", "due")
    duration = format_precise_duration((step.finished_at or now) - step.started_at)
    return (
        step.name,
        step.kind,
        step.state,
        step.attempts or "",
        duration if has_started else "",
        Preview(truncate_text(detail, MAX_PREVIEW_LENGTH)),
    )
