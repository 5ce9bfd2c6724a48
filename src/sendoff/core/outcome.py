"""Decides whether a job that did not succeed is retried or dead-lettered."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from sendoff.core.claim import ClaimedJob, Outcome
from sendoff.core.failure_callbacks import FailureCallback, FailureReason
from sendoff.core.retry import Permanent, Retry, RetryIn, Snooze, WorkflowSuspended
from sendoff.core.text import format_exception, get_first_line
from sendoff.errors import JobTimeout, UndecodableArguments

CRASHES_BEFORE_ISOLATION = 2
CRASHES_BEFORE_RUNNING_ALONE = 3
MAX_CRASHES = 5
# How long a job waits for a worker that can decode its arguments, and the delay between claims.
UNDECODABLE_TIMEOUT = 3600.0
MIN_UNDECODABLE_DELAY = 1.0
MAX_UNDECODABLE_DELAY = 30.0
EXPIRED_ERROR = "Expired: the job did not start before its `expires`"


class TaskPolicy(Struct, frozen=True):
    """The task options that the worker's code sets, whatever the producer's code says."""

    retry: Retry
    timeout: float
    keep: float | None
    on_dead: Literal["hold", "continue"]
    failure_callbacks: tuple[FailureCallback, ...] = ()

    def create_timeout_error(self) -> JobTimeout:
        """Return the error of an attempt that exceeded `timeout`."""
        return JobTimeout(f"the handler exceeded its timeout of {self.timeout:g} s")


def decide_after_failure(
    job: ClaimedJob,
    policy: TaskPolicy,
    error: BaseException,
    jitter: float,
    secrets: Sequence[str] = (),
) -> Outcome:
    """Return the outcome of an attempt that raised `error`. `jitter` is random, from 0 to 1."""
    text = format_exception(error, secrets)
    if issubclass(type(error), UndecodableArguments):
        return _defer_undecodable(job, policy, text, jitter, getattr(error, "has_timeout", True))
    # A task group wraps every exception in an exception group.
    while issubclass(type(error), BaseExceptionGroup):
        if len(inner_errors := error.exceptions) != 1:  # type: ignore[attr-defined]
            break
        error = inner_errors[0]
    error_type = type(error)
    if issubclass(error_type, Snooze) and (snooze_delay := _get_requested_delay(error)) is not None:
        attempts = 0 if error_type is WorkflowSuspended else job.attempts
        return Outcome(job.id, "scheduled", attempts, snooze_delay, holds_key=True)
    attempt = job.attempts + 1
    delay = _get_requested_delay(error) if issubclass(error_type, RetryIn) else None
    is_dead = issubclass(error_type, Permanent) or attempt >= policy.retry.attempts
    if not is_dead and delay is None and policy.retry.when:
        try:
            is_dead = not policy.retry.when(error)
        except BaseException as when_error:
            summary = get_first_line(format_exception(when_error, secrets))
            text += f"\nRetried because `when` itself raised {summary}"
    if is_dead:
        reason: FailureReason = "timeout" if issubclass(error_type, JobTimeout) else "error"
        return _build_death(job.id, attempt, policy, reason, text)
    if delay is None:
        delay = policy.retry.delay(attempt, jitter)
    return Outcome(job.id, "scheduled", attempt, delay, text, holds_key=True)


def decide_before_start(
    job: ClaimedJob, policy: TaskPolicy, held_seconds: float, jitter: float
) -> Outcome | None:
    """Return the outcome of a job that has timed out, crashed too often or expired, or None.

    `held_seconds` is the time since the job was claimed.
    """
    if job.timed_out:
        return decide_after_failure(job, policy, policy.create_timeout_error(), jitter)
    if job.crashes >= MAX_CRASHES:
        text = (
            f"Crashed: the job's process died {MAX_CRASHES} times, the last "
            f"{MAX_CRASHES - CRASHES_BEFORE_RUNNING_ALONE} while it ran alone"
        )
        return _build_death(job.id, job.attempts, policy, "crash", text)
    if job.expires_in is not None and job.expires_in <= held_seconds:
        return _build_death(job.id, job.attempts, policy, "expired", EXPIRED_ERROR)
    return None


def _defer_undecodable(
    job: ClaimedJob, policy: TaskPolicy, error_text: str, jitter: float, has_timeout: bool
) -> Outcome:
    """Reschedule `job` without counting an attempt: another worker may have matching code."""
    waited_seconds = job.undecodable_for or 0
    if waited_seconds >= UNDECODABLE_TIMEOUT and has_timeout:
        error_text += f"\nNo worker could decode the arguments within {UNDECODABLE_TIMEOUT:g} s"
        return _build_death(job.id, job.attempts, policy, "undecodable", error_text)
    delay = min(max(MIN_UNDECODABLE_DELAY, waited_seconds / 2), MAX_UNDECODABLE_DELAY) * (
        1 - jitter / 2
    )
    return Outcome(
        job.id, "scheduled", job.attempts, delay, error_text, holds_key=True, is_undecodable=True
    )


def _build_death(
    job_id: int, attempts: int, policy: TaskPolicy, reason: FailureReason, error: str
) -> Outcome:
    holds_key = policy.on_dead == "hold" and reason != "expired"
    callbacks = policy.failure_callbacks or None
    return Outcome(
        job_id,
        "dead",
        attempts,
        error=error,
        holds_key=holds_key,
        reason=reason,
        callbacks=callbacks,
    )


def _get_requested_delay(error: BaseException) -> float | None:
    # A subclass that overrides __init__ may not have set `seconds`.
    seconds = getattr(error, "seconds", None)
    return seconds if isinstance(seconds, float) else None
