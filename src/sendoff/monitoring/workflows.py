"""Describes what a workflow waits for, and masks its steps, for the CLI and the dashboard."""

from shlex import quote

from msgspec.structs import replace

from sendoff.core.job import JobRecord
from sendoff.core.text import MASK, get_first_line, mask_secrets
from sendoff.core.validation import MAX_DURATION
from sendoff.core.workflows import StepRecord, WorkflowStatus
from sendoff.monitoring.formatting import format_count, format_duration
from sendoff.monitoring.masking import read_policies
from sendoff.stores.protocol import Store

MAX_DESCRIBED_WAIT_COUNT = 3


def is_waiting_indefinitely(job: JobRecord, now: float) -> bool:
    """Return whether `job` is a suspended workflow with no deadline, so `due_at` means nothing."""
    return bool(job.workflow_state) and job.due_at - now > MAX_DURATION / 2


def describe_wait(step: StepRecord, now: float) -> str:
    """Return what the pending `step` waits for, as the object of "waits for"."""
    remaining = step.wake_at and format_duration(step.wake_at - now)
    match step.kind:
        case "signal":
            deadline = f"for another {remaining}" if remaining else "with no timeout"
            return f'signal "{step.name}", {deadline}'
        case "sleep":
            return f'the end of sleep "{step.name}", in {remaining}'
        case "step":
            cause = f" after {get_first_line(step.error)}" if step.error else ""
            return f'attempt {step.attempts + 1} of step "{step.name}", due in {remaining}{cause}'
        case "jobs":
            pending_count = step.child_count - step.ended_count
            failures = f" ({step.failed_count:,} failed)" if step.failed_count else ""
            total = format_count(step.child_count, "child job")
            return f'{pending_count:,} of {total} of step "{step.name}"{failures}'
    return f'job {step.job_id} of step "{step.name}"'


def describe_suspension(store: Store, job: JobRecord, now: float) -> str | None:
    """Return the predicate of a sentence about a suspended workflow, or None for another job."""
    status = job.workflow_state and store.workflows.read_status(
        job.id, limit=MAX_DESCRIBED_WAIT_COUNT, result_length=0
    )
    if not status or not status.awaited_steps:
        return None
    status = mask_status(store, job, status)
    waits = ", and for ".join(describe_wait(step, now) for step in status.awaited_steps)
    first = status.awaited_steps[0]
    remedy = "wait"
    if first.kind == "signal":
        remedy = f"send it with `sendoff signal {job.id} {quote(first.name)} JSON`"
        if errors := [item.error for item in status.signals if item.name == first.name]:
            waits += f", and has rejected one ({errors[0]})" if errors[0] else ""
    elif first.kind == "job":
        remedy = f"see `sendoff why {first.job_id}`"
    elif first.kind == "jobs" and first.failed_count:
        remedy = "wait, or if a dead child holds the others' order key, retry or purge that child"
    elif first.kind == "step":
        remedy = f"fix the cause, and wait or run `sendoff run-now {job.id}`"
    return (
        f"is a suspended workflow that waits for {waits}: {remedy}, "
        f"or cancel it with `sendoff cancel {job.id}`"
    )


def mask_status(store: Store, job: JobRecord, status: WorkflowStatus) -> WorkflowStatus:
    """Return a copy of the `status` of the unmasked `job`, with no sensitive value."""
    masker = read_policies(store).get_policy(job.task, job.app).masker
    secrets = masker.list_secrets(job.payload, job.headers, job.context)

    def mask_step(step: StepRecord) -> StepRecord:
        result = step.result and masker.mask_result(step.result, secrets)
        if result and masker.is_sensitive(step.name):
            result = f'"{MASK}"'
        return replace(step, result=result, error=step.error and mask_secrets(step.error, secrets))

    return replace(
        status,
        steps=[*map(mask_step, status.steps)],
        awaited_steps=[*map(mask_step, status.awaited_steps)],
        compensations=[*map(mask_step, status.compensations)],
        signals=[
            replace(signal, value=masker.mask_result(signal.value, secrets))
            for signal in status.signals
        ],
    )
