"""The handle that an enqueue returns, which gets a job's result or cancels the job."""

from functools import partial
from math import inf
from threading import current_thread, main_thread
from time import monotonic
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from sendoff.app.client import Client
from sendoff.app.debounce import find_current_job
from sendoff.app.definition import TaskDefinition
from sendoff.core import celery_hints, validation
from sendoff.core.backoff import Backoff
from sendoff.core.job import Admission, JobFilter, JobRecord, RecordState
from sendoff.core.progress import Progress
from sendoff.core.text import get_first_line
from sendoff.core.validation import Duration
from sendoff.errors import JobFailed, NoResult, ResultDeadlock, ResultTimeout
from sendoff.monitoring.search import find_ended_replacement_id, find_history_record
from sendoff.runtime.operations import Operation, Sleep, arun_operation, run_operation
from sendoff.worker.attempt import current_attempt

RESULT_BACKOFF = Backoff(0.002, 0.25)


class Handle[Result](Struct, frozen=True):
    """A reference to an enqueued job or a published message.

    `id` is the existing job's id for a duplicate, and None for a job that was shed.
    """

    id: int | None
    admission: Admission
    _client: Client
    # None for a message.
    _definition: TaskDefinition | None

    # A type checker would otherwise accept every attribute.
    if not TYPE_CHECKING:
        __getattr__ = celery_hints.create_getattr(celery_hints.HANDLE_ATTRIBUTES)

    def __repr__(self) -> str:
        if self._definition is None:
            return f"<{self.admission} message {self.id}>"
        return f"<{self.admission} job {self.id} of {self._definition.name}>"

    def result(self, timeout: Duration | None = None) -> Result:
        """Wait up to `timeout` for the handler's return value. The task must set `keep`."""
        is_test_code = self._client._state.is_sandboxed and not current_attempt.get(None)
        if timeout is None and is_test_code and current_thread() is main_thread():
            timeout = 0  # Waiting would block the thread that calls `sandbox.run`.
        return run_operation(self._wait_for_result(timeout))

    async def aresult(self, timeout: Duration | None = None) -> Result:
        """Like `result`, without blocking the event loop."""
        return await arun_operation(self._wait_for_result(timeout))

    def cancel(self, *, interrupt: bool = False, tx: object = None) -> bool:
        """Delete the job if it has not started, or with `interrupt`, stop it if it is running.

        Returns whether the job was deleted or is being stopped.
        """
        return self.id is not None and bool(
            self._client.cancel(self.id, interrupt=interrupt, tx=tx)
        )

    async def acancel(self, *, interrupt: bool = False, tx: object = None) -> bool:
        """Like `cancel`, without blocking the event loop."""
        return self.id is not None and bool(
            await self._client.acancel(self.id, interrupt=interrupt, tx=tx)
        )

    def run_now(self, *, tx: object = None) -> bool:
        """Make the job due if it is delayed or waits for a retry. Returns whether it was."""
        return self.id is not None and bool(self._client.run_now(self.id, tx=tx))

    async def arun_now(self, *, tx: object = None) -> bool:
        """Like `run_now`, without blocking the event loop."""
        return self.id is not None and bool(await self._client.arun_now(self.id, tx=tx))

    def get_progress(self) -> Progress | None:
        """Return the last progress that the handler reported, or None if none is stored."""
        return None if self.id is None else self._client.get_progress(self.id)

    async def aget_progress(self) -> Progress | None:
        """Like `get_progress`, without blocking the event loop."""
        return await self._client._state.acall_blocking(self.get_progress)

    def get_state(self) -> RecordState | None:
        """Return the job's state, or None if neither the stored jobs nor the history have it."""
        if self.id is None:
            return None
        store = self._client._get_store()
        job = find_current_job(
            store, self.id, lambda job_id: store.list_jobs(JobFilter(job_id, preview_only=True))
        ) or find_history_record(store, self.id)
        if not job and (replacement_id := find_ended_replacement_id(store, self.id)):
            job = find_history_record(store, replacement_id)
        return job.state if job else None

    async def aget_state(self) -> RecordState | None:
        """Like `get_state`, without blocking the event loop."""
        return await self._client._state.acall_blocking(self.get_state)

    def _wait_for_result(self, timeout: Duration | None) -> Operation[Result]:
        from sendoff.app.waits import create_handler_wait

        definition, state = self._definition, self._client._state
        if definition is None:
            raise NoResult("a message has no result: make a subscriber publish a reply")
        if definition.policy.keep is None:
            raise NoResult(f"{definition.name} stores no results: give the task keep=, in seconds")
        if self.id is None:
            raise NoResult("the job was shed, since its queue was full")
        seconds = inf if timeout is None else validation.validate_duration("timeout", timeout)
        started_at, delay = monotonic(), 0.0
        handler_wait = create_handler_wait(state.store, awaited_job_id=self.id)

        def list_jobs(job_id: int) -> list[JobRecord]:
            return [job for job in self._client.jobs(job_id) if definition.resolve_task(job.task)]

        read_job = partial(find_current_job, state.store, self.id, list_jobs)
        while True:
            job = yield state.create_step(read_job)
            if job is None:
                raise NoResult(
                    f"job {self.id} of {definition.name} is not stored: it was cancelled or "
                    "purged, its `keep` has passed, or its transaction has not committed"
                )
            if job.state in ("done", "dead"):
                return _decode_result(job, definition)  # type: ignore[no-any-return]
            if (elapsed := monotonic() - started_at) >= seconds:
                remedy = (
                    "a sandbox has no worker, so call sandbox.run() or sandbox.advance() first"
                    if state.is_sandboxed
                    else "increase `timeout`, or check that a worker serves its queue"
                )
                raise ResultTimeout(
                    f"job {self.id} is still {job.state} after {seconds:g} s: {remedy}"
                )
            if handler_wait and (cause := (yield from handler_wait.find_deadlock(job.queue))):
                message = (
                    f"deadlock: this handler waits for the result of job {self.id} "
                    f"({definition.name}), but {cause}. Enqueue that job in a separate queue, "
                    "or let it enqueue the next step instead of waiting for its result"
                )
                handler_wait.record_deadlock(message)
                raise ResultDeadlock(message)
            delay = RESULT_BACKOFF.get_next_delay(delay)
            yield Sleep(min(delay, seconds - elapsed))


def _decode_result(job: JobRecord, definition: TaskDefinition) -> Any:
    if job.result is None:
        raise JobFailed(f"job {job.id} is dead: {get_first_line(job.failures[-1].error)}")
    return (definition.resolve_task(job.task) or definition).codec.decode_result(job.result)
