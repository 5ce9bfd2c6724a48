"""The object that a workflow's function receives as its first argument."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from datetime import datetime
from typing import Any, Literal, overload

from sendoff.app.job_factory import Job
from sendoff.app.workflows import children, steps, waits
from sendoff.app.workflows.child_results import ChildResults
from sendoff.app.workflows.runner import WorkflowRunner
from sendoff.core import validation
from sendoff.core.retry import Retry
from sendoff.core.validation import Duration
from sendoff.core.workflow_errors import ChildFailed
from sendoff.errors import ConfigurationError
from sendoff.runtime.operations import Operation


class Workflow:
    """The durable operations of a running workflow. Each is stored under its `name`.

    When the workflow resumes, its function runs again from the top, and each finished operation
    returns its stored result or raises its stored error.
    """

    __slots__ = ("_retry", "_run", "_runner")

    def __init__(self, runner: WorkflowRunner, retry: Retry | None = None) -> None:
        self._runner = runner
        self._run = runner.run
        self._retry = retry

    @property
    def id(self) -> int:
        """The id of the workflow's job, to which signals are sent."""
        return self._run.attempt.job.id

    def using(self, *, retry: Retry) -> Workflow:
        """Return this workflow, with `retry` instead of the task's policy for `run_step`."""
        if not isinstance(retry, Retry):
            raise ConfigurationError(f"retry={retry!r}: pass a policy, like sendoff.Retry(5)")
        return Workflow(self._runner, retry)

    def run_step[**P, T](
        self, name: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Call `function` and store its result. Raises StepFailed once no attempts remain."""
        call = steps.StepCall(name, function, args, kwargs, self._retry)
        result: T = self._runner.run_operation(steps.run_step(self._run, call))
        return result

    @overload
    async def arun_step[**P, T](
        self, name: str, function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    @overload
    async def arun_step[**P, T](
        self, name: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    async def arun_step(
        self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Like `run_step`. A sync `function` runs in a thread."""
        call = steps.StepCall(name, function, args, kwargs, self._retry)
        return await self._runner.await_operation(steps.run_step(self._run, call))

    def run_job[T](self, name: str, job: Job[T]) -> T:
        """Run `job` as a child, and return its result. Raises ChildFailed if it has none."""
        result: T = self._runner.run_operation(children.run_child(self._run, name, job))
        return result

    async def arun_job[T](self, name: str, job: Job[T]) -> T:
        """Like `run_job`, in an async workflow."""
        operation: Operation[T] = children.run_child(self._run, name, job)
        return await self._runner.await_operation(operation)

    @overload
    def run_jobs[T](
        self, name: str, jobs: Iterable[Job[T]], *, return_exceptions: Literal[False] = False
    ) -> Sequence[T]: ...
    @overload
    def run_jobs[T](
        self, name: str, jobs: Iterable[Job[T]], *, return_exceptions: bool
    ) -> Sequence[T | ChildFailed]: ...
    def run_jobs(
        self, name: str, jobs: Iterable[Job[Any]], *, return_exceptions: bool = False
    ) -> Any:
        """Run `jobs` as children, and return their results in order once all have ended.

        If any is dead or cancelled, this raises ChildFailed, or with `return_exceptions`, has a
        ChildFailed as that child's result.
        """
        operation = children.run_children(
            self._run, name, jobs, return_exceptions=return_exceptions
        )
        return self._runner.run_operation(operation)

    @overload
    async def arun_jobs[T](
        self, name: str, jobs: Iterable[Job[T]], *, return_exceptions: Literal[False] = False
    ) -> ChildResults[T]: ...
    @overload
    async def arun_jobs[T](
        self, name: str, jobs: Iterable[Job[T]], *, return_exceptions: bool
    ) -> ChildResults[T | ChildFailed]: ...
    async def arun_jobs(
        self, name: str, jobs: Iterable[Job[Any]], *, return_exceptions: bool = False
    ) -> Any:
        """Like `run_jobs`, in an async workflow. The results also support `async for`."""
        operation = children.run_children(
            self._run, name, jobs, return_exceptions=return_exceptions, prefetches=True
        )
        return await self._runner.await_operation(operation)

    def sleep_for(self, name: str, duration: Duration) -> None:
        """Suspend the workflow until `duration` after it first reached this step."""
        seconds = validation.validate_duration("duration", duration)
        self._runner.run_operation(waits.sleep(self._run, name, seconds=seconds))

    async def asleep_for(self, name: str, duration: Duration) -> None:
        """Like `sleep_for`, in an async workflow."""
        seconds = validation.validate_duration("duration", duration)
        await self._runner.await_operation(waits.sleep(self._run, name, seconds=seconds))

    def sleep_until(self, name: str, at: datetime) -> None:
        """Suspend the workflow until `at`, which needs a time zone."""
        end = validation.validate_datetime("at", at)
        self._runner.run_operation(waits.sleep(self._run, name, end=end))

    async def asleep_until(self, name: str, at: datetime) -> None:
        """Like `sleep_until`, in an async workflow."""
        end = validation.validate_datetime("at", at)
        await self._runner.await_operation(waits.sleep(self._run, name, end=end))

    @overload
    def wait_for_signal[T](
        self, name: str, type: type[T], *, timeout: Duration | None = None
    ) -> T: ...
    @overload
    def wait_for_signal(
        self, name: str, type: object = ..., *, timeout: Duration | None = None
    ) -> Any: ...
    def wait_for_signal(
        self, name: str, type: object = Any, *, timeout: Duration | None = None
    ) -> Any:
        """Return the next signal `name` as `type`. Raises SignalTimeout after `timeout`."""
        return self._runner.run_operation(self._wait_for_signal(name, type, timeout))

    @overload
    async def await_for_signal[T](
        self, name: str, type: type[T], *, timeout: Duration | None = None
    ) -> T: ...
    @overload
    async def await_for_signal(
        self, name: str, type: object = ..., *, timeout: Duration | None = None
    ) -> Any: ...
    async def await_for_signal(
        self, name: str, type: object = Any, *, timeout: Duration | None = None
    ) -> Any:
        """Like `wait_for_signal`, in an async workflow."""
        return await self._runner.await_operation(self._wait_for_signal(name, type, timeout))

    def add_compensation(self, name: str, job: Job[Any]) -> None:
        """Run `job` if the workflow is dead or cancelled. Compensations run last first."""
        self._runner.run_operation(children.add_compensation(self._run, name, job))

    async def aadd_compensation(self, name: str, job: Job[Any]) -> None:
        """Like `add_compensation`, in an async workflow."""
        await self._runner.await_operation(children.add_compensation(self._run, name, job))

    def _wait_for_signal(
        self, name: str, value_type: object, timeout: Duration | None
    ) -> Operation[Any]:
        seconds = None if timeout is None else validation.validate_duration("timeout", timeout)
        return waits.wait_for_signal(self._run, name, value_type, seconds)
