"""Makes chosen workflow steps fail in a sandbox."""

from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from sendoff.app.workflows.steps import step_observer
from sendoff.core.workflows import decode_parent_link
from sendoff.worker.attempt import current_attempt
from sendoff.worker.config import WorkerConfig


class StepFailureInjector:
    """Raises errors in place of steps, and adds the errors of all steps to `errors`."""

    def __init__(self, errors: list[BaseException]) -> None:
        self._errors = errors
        # By step name: the error, and the number of attempts that are still to fail.
        self._failures: dict[str, tuple[Exception, float]] = {}

    def add_failure(self, name: str, error: Exception, attempt_count: float) -> None:
        """Make the next `attempt_count` attempts of steps called `name` raise `error`."""
        self._failures[name] = (error, attempt_count)

    def before_step(self, name: str) -> None:
        """Raise the error that is set for step `name`, if any."""
        error, attempt_count = self._failures.get(name, (None, 0))
        if error and attempt_count:
            self._failures[name] = (error, attempt_count - 1)
            raise error.with_traceback(None)

    def record_error(self, error: BaseException) -> None:
        """Add the exception of a step to `errors`."""
        self._errors.append(error)

    def add_hooks(self, config: WorkerConfig) -> WorkerConfig:
        """Return `config` with a hook that observes steps, and fails the jobs of chosen ones."""
        if not any(handler.is_workflow for handler in config.handlers.values()):
            return config
        handlers = {
            name: replace(handler, hooks=(*handler.hooks, self._observe_job))
            for name, handler in config.handlers.items()
        }
        return replace(config, handlers=handlers)

    @contextmanager
    def _observe_job(self) -> Iterator[None]:
        # Each job has a context of its own, so this needs no reset.
        step_observer.set(self)
        if parent := decode_parent_link(current_attempt.get().job.context):
            self.before_step(parent.step)
        yield
