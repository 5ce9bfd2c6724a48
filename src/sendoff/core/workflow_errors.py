"""The exceptions that a workflow's methods raise. Each is stored, and raised again by a replay."""

from msgspec import Struct

from sendoff.core.retry import Permanent
from sendoff.core.text import get_first_line

MAX_LISTED_FAILURE_COUNT = 1000


class StepError(Permanent):
    """The base of the failures of the step `name`. If uncaught, the workflow is dead at once."""

    def __init__(self, message: str, name: str = "", key: str = "") -> None:
        super().__init__(message)
        self.name = name
        # Identifies the step that a re-run of the dead workflow resets.
        self.step_key = key or name


class StepFailed(StepError):
    """Raised when a step has no attempts left. `error` is the text of its last exception."""

    def __init__(self, message: str, name: str = "", error: str = "") -> None:
        super().__init__(message, name)
        self.error = error


class SignalTimeout(StepError, TimeoutError):
    """Raised when no signal `name` was sent within the `timeout` of `wait_for_signal`."""


class ChildFailure(Struct, frozen=True):
    """A child that is dead or cancelled. `index` is its position among the step's jobs."""

    index: int
    id: int
    task: str
    error: str


class ChildFailed(StepError):
    """Raised when `failed_count` children are dead or cancelled. `failures` has the first 1,000."""

    def __init__(
        self,
        message: str,
        name: str = "",
        failures: list[ChildFailure] | None = None,
        failed_count: int = 0,
    ) -> None:
        super().__init__(message, name)
        self.failures = failures or []
        self.failed_count = failed_count


def create_child_error(name: str, failures: list[ChildFailure], failed_count: int) -> ChildFailed:
    """Return the error of step `name`, whose message describes the first three `failures`."""
    descriptions = [
        f"job {failure.id} ({failure.task}): {get_first_line(failure.error)}"
        for failure in failures[:3]
    ]
    if failed_count > len(descriptions):
        descriptions.append(f"and {failed_count - len(descriptions):,} more")
    subject = "a child" if failed_count == 1 else f"{failed_count:,} children"
    message = f'{subject} of step "{name}" failed: {"; ".join(descriptions)}'
    return ChildFailed(message, name, failures, failed_count)


def find_step_errors(error: BaseException) -> list[StepError]:
    """Return the step errors among `error`, its causes and the members of its groups."""
    step_errors, pending, seen_ids = [], [error], set()
    while pending:
        if id(current := pending.pop()) in seen_ids:
            continue
        seen_ids.add(id(current))
        if isinstance(current, StepError):
            # An error that the workflow was handling when this one occurred has chosen a branch.
            step_errors.append(current)
            continue
        if isinstance(current, BaseExceptionGroup):
            pending += reversed(current.exceptions)
        pending += filter(None, [current.__cause__ or current.__context__])
    return step_errors
