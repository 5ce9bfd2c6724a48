"""`run_step`: calls a function inline, and stores its result or its failure."""

import logging
import random
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from functools import partial
from inspect import isawaitable, iscoroutine
from time import monotonic
from typing import Any, NamedTuple, Protocol, override

from msgspec.structs import replace

from sendoff.app.workflows.run import WorkflowRun
from sendoff.app.workflows.value_codecs import get_result_codec
from sendoff.core.callables import is_async_callable
from sendoff.core.encoding import RoundTripMismatch
from sendoff.core.outcome import decide_after_failure
from sendoff.core.retry import Permanent, Retry
from sendoff.core.text import get_first_line
from sendoff.core.value_codec import ValueCodec, explain_error
from sendoff.core.workflow_errors import StepFailed
from sendoff.core.workflows import StoredStep
from sendoff.errors import ClaimLost, Error
from sendoff.monitoring.tracing import get_active_tracer, trace_step
from sendoff.runtime.operations import Operation, arun_operation, run_operation
from sendoff.worker.current import CurrentJob, current_step

log = logging.getLogger("sendoff")


class StepObserver(Protocol):
    """Lets a test sandbox fail steps, and record their errors."""

    def before_step(self, name: str) -> None:
        """Precede the step's function. An exception is treated as that function's."""

    def record_error(self, error: BaseException) -> None:
        """Observe an exception that a step has raised."""


step_observer: ContextVar[StepObserver] = ContextVar("sendoff.step_observer")


class StepCall(NamedTuple):
    """The arguments of `run_step`, and the workflow's retry policy if it is not the task's."""

    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    retry: Retry | None


class StepAttempt:
    """One call of a workflow step's function. It is `current_step` during that call."""

    __slots__ = ("attempt", "call", "codec", "completed_result", "name", "step", "workflow_run")

    def __init__(
        self, run: WorkflowRun, step: StoredStep, call: StepCall, codec: ValueCodec
    ) -> None:
        self.workflow_run = run
        self.attempt = run.attempt
        self.name = step.key
        self.step = step
        self.call = call
        self.codec = codec
        # The result that complete(tx=...) has written.
        self.completed_result: str | None = None

    def create_current_job(self) -> CurrentJob:
        """Return the value of `sendoff.current()` inside the step."""
        return CurrentStep(self)

    def run(self) -> Any:
        call, token = self.call, current_step.set(self)
        try:
            with self._enter_observers():
                result = call.function(*call.args, **call.kwargs)
        finally:
            current_step.reset(token)
        if iscoroutine(result):
            result.close()
            raise Permanent(
                f'the function of step "{self.name}" is async: declare the workflow with '
                "`async def`, and await arun_step"
            )
        return result

    async def arun(self) -> Any:
        call, token = self.call, current_step.set(self)
        try:
            with self._enter_observers():
                function = partial(call.function, *call.args, **call.kwargs)
                if is_async_callable(call.function):
                    result = function()
                else:
                    result = await self.workflow_run.app._state.create_step(function).arun()
                return await result if isawaitable(result) else result
        finally:
            current_step.reset(token)

    def encode_result(self, result: object) -> str:
        """Return `result` as JSON. Raises Permanent, since a retry would repeat the effects."""
        try:
            text = self.codec.encode(result, self.attempt.handler.codec.payload_limit)
        except Exception as error:
            reason = explain_error(error)
            if isinstance(error, RoundTripMismatch):
                # The value is not quoted, since it may contain a secret.
                reason = self._explain_mismatch(type(result).__name__)
            raise Permanent(f'the result of step "{self.name}" {reason}') from None
        self.workflow_run.add_result_bytes(text)
        return text

    def _explain_mismatch(self, type_name: str) -> str:
        if self.codec.adapter.annotation is Any:
            return (
                f"has the type {type_name}, and is not plain JSON: instead of a lambda or a "
                "function with no return annotation, pass a function that annotates its return type"
            )
        return (
            f"has the type {type_name}, and would change when it is decoded: return exactly the "
            "annotated type, without NaN or infinity"
        )

    def _enter_observers(self) -> AbstractContextManager[object]:
        if observer := step_observer.get(None):
            observer.before_step(self.name)
        tracer = get_active_tracer()
        return trace_step(tracer, self.name, self.step.attempts + 1) if tracer else _NO_SPAN


_NO_SPAN = nullcontext()


class CurrentStep(CurrentJob):
    """The running job as a step sees it: `attempt`, `uid` and `complete` are the step's own."""

    def __init__(self, step_attempt: StepAttempt) -> None:
        super().__init__(step_attempt.attempt)
        self._step_attempt = step_attempt
        self.attempt = step_attempt.step.attempts + 1

    @property
    @override
    def uid(self) -> str:
        from uuid import UUID, uuid5  # Imported here to keep `import sendoff` fast.

        # A restart repeats effects that were compensated, so they must not count as duplicates.
        name = f"{self._step_attempt.workflow_run.restart_count}:{self._step_attempt.name}"
        return str(uuid5(UUID(super().uid), name))

    @property
    @override
    def is_last_attempt(self) -> bool:
        retry = self._step_attempt.call.retry or self._step_attempt.attempt.handler.policy.retry
        return self.attempt >= retry.attempts

    @override
    def complete(self, *, tx: object, result: object = None) -> None:
        run_operation(self._complete_step(tx, result))

    @override
    async def acomplete(self, *, tx: object, result: object = None) -> None:
        await arun_operation(self._complete_step(tx, result))

    def _complete_step(self, tx: object, result: object) -> Operation[None]:
        step_attempt, run = self._step_attempt, self._step_attempt.workflow_run
        if run.attempt.has_timed_out or run.attempt.interrupted_at:
            raise run.attempt.create_stop_error()
        transaction = run.context.store.adapt_transaction(tx)
        text = step_attempt.encode_result(result)
        step = replace(step_attempt.step, attempts=self.attempt, result=text, error=None)
        checkpoint = run.build_checkpoint(step, "done")
        if not (yield from run.store.write_checkpoint_in_transaction(transaction, checkpoint)):
            raise ClaimLost(
                f'step "{step.key}" of job {self.id} is finished already, or is claimed by '
                "another worker: let this error roll the transaction back"
            )
        step_attempt.completed_result = text


def run_step(run: WorkflowRun, call: StepCall) -> Operation[Any]:
    """Return the stored result of the step, after calling its function if there is none."""
    step = run.get_step(run.reserve_name(call.name), "step")
    codec = _get_codec(run, step, call.function)
    if step.state in ("new", "pending"):
        # A workflow that awaited only this retry has resumed for it, perhaps by `run_now`.
        if step.wake_at and not run.is_due(step) and run.previously_awaited != [step.key]:
            run.suspend(step)
        run.check_can_start_work()
        yield from _run_attempt(run, StepAttempt(run, step, call, codec))
    if step.state == "pending":
        run.suspend(step)
    if step.state == "failed":
        summary = get_first_line(step.error or "")
        error = StepFailed(
            f'step "{step.key}" failed in attempt {step.attempts}: {summary}',
            step.key,
            step.error or "",
        )
        error.add_note(step.error or "")
        raise error
    return run.decode_result(step.key, step.result, codec.decode)


def _get_codec(run: WorkflowRun, step: StoredStep, function: Callable[..., Any]) -> ValueCodec:
    if not callable(function):
        raise Permanent(
            f'step "{step.key}" was given a {type(function).__name__}: pass a function and then '
            "its arguments, or use run_job for a job"
        )
    try:
        return get_result_codec(function)
    except (NameError, TypeError, RecursionError) as error:
        if step.state == "done":
            run.stop_undecodable(step.key, error)
        raise Permanent(
            f'the result of step "{step.key}" is decoded by its annotation, which cannot be used '
            f"({error}): annotate a type that JSON can be decoded into"
        ) from None


def _run_attempt(run: WorkflowRun, step_attempt: StepAttempt) -> Operation[None]:
    """Call the step's function, and store the outcome."""
    step, started_at = step_attempt.step, monotonic()
    try:
        result = yield step_attempt
        if step_attempt.completed_result is None:
            step.result = step_attempt.encode_result(result)
        elif not (yield from _read_completion(run, step_attempt)):
            raise Error("the step returned, but the transaction of complete(tx=...) did not commit")
    except Exception as error:
        if step_attempt.completed_result is None or not (
            yield from _read_completion(run, step_attempt)
        ):
            yield from _store_failure(run, step_attempt, error, monotonic() - started_at)
        return
    if step.state != "done":
        step.attempts, step.error = step.attempts + 1, None
        yield from run.store_step(step, "done", elapsed=monotonic() - started_at)


def _read_completion(run: WorkflowRun, step_attempt: StepAttempt) -> Operation[bool]:
    """Return whether the transaction of complete(tx=...) has committed, and if so, apply it."""
    step = step_attempt.step
    if (yield from run.call_store(run.store.is_step_done, run.attempt.job.id, step.key)):
        step.state, step.result = "done", step_attempt.completed_result
    step_attempt.completed_result = None
    return step.state == "done"


def _store_failure(
    run: WorkflowRun, step_attempt: StepAttempt, error: Exception, elapsed: float
) -> Operation[None]:
    attempt, step = run.attempt, step_attempt.step
    if attempt.interrupted_at or attempt.has_timed_out:
        run.stop(attempt.create_stop_error())
    policy = attempt.handler.policy
    outcome = decide_after_failure(
        replace(attempt.job, attempts=step.attempts),
        replace(policy, retry=step_attempt.call.retry or policy.retry),
        error,
        random.random(),
        attempt.list_secrets(),
    )
    step.attempts, step.error = outcome.attempts, outcome.error or step.error
    is_final = outcome.state == "dead"
    if outcome.error:
        if observer := step_observer.get(None):
            observer.record_error(error)
        log.warning(
            'step "%s" of job %d (%s) failed attempt %d, and %s: %s',
            step.key,
            attempt.job.id,
            attempt.job.task,
            step.attempts,
            "is not retried" if is_final else f"runs again in {outcome.delay:.1f} s",
            get_first_line(outcome.error),
        )
    yield from run.store_step(
        step,
        "failed" if is_final else "pending",
        elapsed=elapsed,
        wake_in=None if is_final else outcome.delay,
    )
