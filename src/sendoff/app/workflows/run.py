"""The state of one run of a workflow's function, from a claim to its suspension or its end."""

from collections.abc import Callable
from functools import partial
from math import inf
from typing import TYPE_CHECKING, Any, NoReturn
from weakref import WeakKeyDictionary

from msgspec import json

from sendoff.app.workflows.committer import CheckpointCommitter, PendingWrite
from sendoff.core import validation, workflows
from sendoff.core.backoff import Backoff
from sendoff.core.retry import Permanent, Snooze, WorkflowSuspended
from sendoff.core.text import get_first_line
from sendoff.core.workflow_errors import find_step_errors
from sendoff.core.workflows import (
    ROOT_KEY,
    Checkpoint,
    StepKind,
    StepState,
    StoredStep,
    WorkflowClaim,
)
from sendoff.errors import ConfigurationError, StoreError, UndecodableCheckpoint
from sendoff.runtime.operations import BlockingCall, Operation, Sleep
from sendoff.worker.attempt import current_attempt
from sendoff.worker.context import WorkerContext, current_worker
from sendoff.worker.current import current_step

if TYPE_CHECKING:
    from sendoff.app.app import App

# A write is repeated during an outage, since abandoning it would run its step again.
WRITE_BACKOFF = Backoff(0.02, 1.0)
# Seconds before a run that could not read or write the store is replayed.
REPLAY_DELAY = 1.0
# SQLite rounds the times that it returns.
CLOCK_TOLERANCE = 1e-4

_METHOD_NAMES = {
    "step": "run_step",
    "sleep": "sleep_for or sleep_until",
    "job": "run_job",
    "jobs": "run_jobs",
}
_committers: WeakKeyDictionary[WorkerContext, CheckpointCommitter] = WeakKeyDictionary()


class Suspension(BaseException):
    """Raised when a workflow cannot continue. `key` is the step that it awaits, if any."""

    def __init__(self, key: str | None = None) -> None:
        self.key = key


class WorkflowRun:
    """The stored steps of the current attempt's workflow, and the writes that add to them."""

    def __init__(self, app: App) -> None:
        self.app = app
        self.attempt = attempt = current_attempt.get()
        self.context = context = current_worker.get()
        self.store = context.store.workflows
        # An inline worker's store can be on the App's own connection, which belongs to one thread.
        is_app_store = context.store is app._state.store
        self._create_step = app._state.create_step if is_app_store else BlockingCall
        self.steps: dict[str, StoredStep] = {}
        self.sequence_key: str | None = None
        self.restart_count = 0
        # The store's time at the last write.
        self.now = 0.0
        # The deadline of each step at which the function waits, and the keys of the previous run.
        self.awaited: dict[str, float] = {}
        self.previously_awaited: list[str] = []
        # Once set, the workflow's methods do nothing, even in a `finally` block.
        self.is_closed = False
        self.stop_error: BaseException | None = None
        # The number of waits for each signal name, and the ids of the signals that they took.
        self.signal_counts: dict[str, int] = {}
        self.taken_signal_ids: set[int] = set()
        self._claim = (attempt.job.id, context.worker_id, attempt.claim.claim_token)
        self._committer = _committers.get(context) or _committers.setdefault(
            context, CheckpointCommitter(self.store)
        )
        self._used_names: set[str] = set()
        self._last_position = self._result_bytes = 0
        self._has_crashes = attempt.job.crashes > 0

    def load_steps(self) -> Operation[None]:
        """Mark the workflow as started, and read its steps."""
        write = yield from self._commit(WorkflowClaim(*self._claim))
        assert write.snapshot
        self.sequence_key = write.snapshot.sequence_key
        if steps := write.snapshot.steps:
            self.steps = {step.key: step for step in steps}
            if root := self.steps.pop(ROOT_KEY, None):
                self.restart_count = root.attempts
                self.previously_awaited = json.decode(root.result or "[]")
            self._last_position = max(step.position for step in steps)
            self._result_bytes = sum(len(step.result or "") for step in steps)

    def check_is_open(self) -> None:
        """Raise unless the workflow's own code may call a method now."""
        if self.is_closed or self.stop_error:
            raise Suspension
        if (step := current_step.get(None)) and step.attempt is self.attempt:
            raise Permanent(
                f'step "{step.name}" calls a method of its workflow, which a replay would skip: '
                "call it from the workflow's function instead"
            )

    def reserve_name(self, name: str) -> str:
        """Return `name` if it is valid, and this run has not used it."""
        self.check_is_open()
        name = validate_step_name(name)
        if name in self._used_names:
            raise Permanent(
                f'the step name "{name}" is used twice in one run of {self.attempt.job.task}: '
                f'give each step its own name, such as f"{name}:{{index}}" in a loop'
            )
        self._used_names.add(name)
        return name

    def get_step(self, key: str, kind: StepKind) -> StoredStep:
        """Return the stored step, or else one in the state "new"."""
        if step := self.steps.get(key):
            if step.kind != kind:
                cause = f"it was stored by {_METHOD_NAMES[step.kind]}, not {_METHOD_NAMES[kind]}"
                self.stop_undecodable(key, cause)
            return step
        if len(self.steps) >= workflows.MAX_STEP_COUNT:
            raise Permanent(
                f"{self.attempt.job.task} exceeds the limit of {workflows.MAX_STEP_COUNT:,} steps: "
                "use run_jobs for many items, or continue in a new workflow"
            )
        self._last_position += 1
        self.steps[key] = step = StoredStep(key, kind, "new", self._last_position)
        return step

    def check_can_start_work(self) -> None:
        """Stop between two steps if the job is cancelled or timed out, or the worker stops."""
        attempt = self.attempt
        if attempt.interrupted_at or attempt.has_timed_out:
            self.stop(attempt.create_stop_error())
        if attempt.cancelled_by or self.context.is_stopping:
            self.stop(Snooze(0))

    def add_result_bytes(self, result: str) -> None:
        """Count `result` towards the limit on what each replay reads."""
        if self._result_bytes + len(result) > workflows.MAX_TOTAL_RESULT_BYTES:
            raise Permanent(
                f"the step results of {self.attempt.job.task} exceed the limit of "
                f"{workflows.MAX_TOTAL_RESULT_BYTES:,} bytes in total: return ids instead of data"
            )
        self._result_bytes += len(result)

    def build_checkpoint(self, step: StoredStep, state: StepState) -> Checkpoint:
        """Return the checkpoint that gives `step` its current fields and `state`."""
        checkpoint = Checkpoint(
            *self._claim,
            step.key,
            step.kind,
            state,
            step.position,
            step.attempts,
            step.result,
            step.error,
            step_id=step.step_id,
        )
        if self._has_crashes and step.kind != "root":
            checkpoint.resets_crashes, self._has_crashes = True, False
        return checkpoint

    def store_step(
        self,
        step: StoredStep,
        state: StepState,
        *,
        elapsed: float | None = None,
        wake_in: float | None = None,
        signal_id: int | None = None,
    ) -> Operation[None]:
        """Commit `step` with `state`. The keyword arguments are those of `Checkpoint`."""
        checkpoint = self.build_checkpoint(step, state)
        checkpoint.elapsed, checkpoint.wake_in, checkpoint.signal_id = elapsed, wake_in, signal_id
        yield from self._commit(checkpoint)
        step.state, step.wake_at = state, None if wake_in is None else self.now + wake_in

    def call_store[**P, T](
        self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs
    ) -> Operation[T]:
        """Call a method of the store. If it is unavailable, stop, so that the run is replayed."""
        try:
            result: T = yield self._create_step(partial(function, *args, **kwargs))
        except StoreError:
            self.stop(Snooze(REPLAY_DELAY))
        return result

    def is_due(self, step: StoredStep) -> bool:
        """Return whether the `wake_at` of `step` has passed."""
        return step.wake_at is not None and step.wake_at <= self.now + CLOCK_TOLERANCE

    def suspend(self, step: StoredStep) -> NoReturn:
        """Wait for `step`, at the latest until its `wake_at`."""
        self.awaited[step.key] = step.wake_at or inf
        raise Suspension(step.key)

    def stop(self, error: BaseException) -> NoReturn:
        """End the attempt with `error`, which the workflow's code cannot catch."""
        self.stop_error = self.stop_error or error
        raise Suspension from None

    def decode_result(self, name: str, text: str | None, decode: Callable[[str], Any]) -> Any:
        """Return the value of the stored result `text` of step `name`, or end the attempt."""
        text = text or "null"
        self.attempt.track_secrets(name, text)
        try:
            return decode(text)
        except Exception as error:
            self.stop_undecodable(name, error)

    def stop_undecodable(self, name: str, cause: object) -> NoReturn:
        """End the attempt because this code cannot use the stored result of step `name`."""
        message = (
            f'the stored result of step "{name}" of {self.attempt.job.task} does not match this '
            f"code: {get_first_line(str(cause))}. The result is kept: deploy code that accepts "
            "it, or rename the step to run it again"
        )
        has_compensations = any(step.kind == "compensation" for step in self.steps.values())
        self.stop(UndecodableCheckpoint(message, has_timeout=not has_compensations))

    def finish(self, result: Any, error: BaseException | None) -> Operation[Any]:
        """Return the function's `result`, or raise the exception that decides the job's outcome."""
        is_suspended, self.is_closed = self.is_closed or isinstance(error, Suspension), True
        root = StoredStep(ROOT_KEY, "root", "pending", 0, self.restart_count)
        try:
            if self.stop_error:
                raise self.stop_error
            if is_suspended:
                root.result = json.encode([*self.awaited]).decode()
                yield from self.store_step(root, "pending")
                delay = min(self.awaited.values(), default=0) - self.now
                raise WorkflowSuspended(min(delay, validation.MAX_DURATION))
            if error is None:
                return result
            if step_errors := find_step_errors(error):
                root.error = json.encode([cause.step_key for cause in step_errors]).decode()
                yield from self.store_step(root, "pending")
            raise step_errors[0] if step_errors and isinstance(error, ExceptionGroup) else error
        except Suspension:
            assert self.stop_error
            raise self.stop_error from None
        finally:
            # The worker's garbage collector may be off, and the traceback refers to this frame.
            self.stop_error = error = None

    def _commit(self, request: Checkpoint | WorkflowClaim) -> Operation[PendingWrite]:
        delay = 0.0
        while True:
            write = PendingWrite(self._committer, request, self.attempt)
            try:
                yield write if self._create_step is BlockingCall else self._create_step(write.run)
                break
            except StoreError:
                self.check_can_start_work()
            yield Sleep(delay := WRITE_BACKOFF.get_next_delay(delay))
        if write.now is None:
            # The claim is lost, or an earlier try has committed. A replay reads what is stored.
            self.stop(Snooze(0))
        self.now = write.now
        return write


def validate_step_name(name: object) -> str:
    """Return `name`, or raise Permanent, since another attempt would pass the same value."""
    try:
        return validation.validate_name("name", name)
    except ConfigurationError as error:
        raise Permanent(f"invalid step or signal {error}") from None
