"""The client that inspects, retries and deletes jobs with only a store's URL."""

from types import EllipsisType
from typing import TYPE_CHECKING, Unpack

from msgspec.structs import replace

from sendoff.app.cancellation import apply_in_batches
from sendoff.app.debounce import find_current_job
from sendoff.app.job_changes import JobSelection, cancel_jobs, run_jobs_now
from sendoff.app.producer import Producer
from sendoff.app.queue_client import QueueClient
from sendoff.app.schedule_client import ScheduleClient
from sendoff.app.search import SearchOptions, build_query
from sendoff.app.state import AppState
from sendoff.app.workflows import admin as workflow_admin
from sendoff.app.workflows.signals import send_signal
from sendoff.bus.status import MessageStatus, get_message_status
from sendoff.bus.system import System
from sendoff.core import validation
from sendoff.core.job import (
    JOB_STATES,
    MAX_JOB_ID,
    UNSTARTED_STATES,
    JobFilter,
    JobRecord,
    JobState,
)
from sendoff.core.message import UNROUTABLE_TASK
from sendoff.core.progress import Progress
from sendoff.core.queue import QueueStatus
from sendoff.core.search import SearchResult
from sendoff.core.workflows import MAX_STEP_COUNT, WorkflowStatus
from sendoff.errors import ConfigurationError
from sendoff.monitoring.search import search_jobs
from sendoff.runtime.extras import require_extra
from sendoff.runtime.operations import Operation, arun_operation, run_operation
from sendoff.stores.protocol import Store

if TYPE_CHECKING:
    from prometheus_client.registry import Collector

    from sendoff.core.message_trace import MessageTrace


class Client(QueueClient, ScheduleClient):
    """Inspects and administers the store at `url`, without the application's code."""

    def __init__(self, url: str | None, system: System | None = None) -> None:
        self._state = AppState(url, system or System(None, None, None))

    def status(self) -> list[QueueStatus]:
        """Return each queue's job counts and settings."""
        return self._get_store().list_queue_statuses()

    def messages(self) -> MessageStatus:
        """Return the counts of published and received messages, and the state of the bus."""
        store = self._get_store()
        return get_message_status(store, store.get_stats())

    def collector(self) -> Collector:
        """Return a collector of the store's metrics, to register with prometheus_client."""
        require_extra("collector()", "metrics")
        from sendoff.monitoring.prometheus import StoreCollector

        return StoreCollector(self._get_store)

    def replay(self) -> int:
        """Route the unroutable messages again. Returns their number."""
        # This covers every App's messages: the new subscriber is rarely in the publishing App.
        return apply_in_batches(
            self._get_store().retry_jobs, JobFilter(task=UNROUTABLE_TASK, states=("dead",))
        )

    def jobs(
        self,
        id: int | None = None,
        *,
        state: JobState | None = None,
        queue: str | None = None,
        task: str | None = None,
        partition_key: str | None = None,
        after: int = 0,
        limit: int = 100,
    ) -> list[JobRecord]:
        """Return up to `limit` matching jobs with ids above `after`, oldest first."""
        states = (
            JOB_STATES
            if state is None
            else (validation.validate_choice("state", state, JOB_STATES),)
        )
        job_filter = replace(
            self._build_filter(
                ... if id is None else id,
                ... if queue is None else queue,
                ... if task is None else task,
                states,
            ),
            partition_key=None
            if partition_key is None
            else validation.validate_key("partition_key", partition_key),
            after=validation.validate_int("after", after, 0, MAX_JOB_ID),
            limit=validation.validate_int("limit", limit, 1, MAX_JOB_ID),
        )
        return self._get_store().list_jobs(job_filter)

    def search_jobs(
        self, text: str | None = None, **options: Unpack[SearchOptions]
    ) -> SearchResult:
        """Return the matching stored jobs and history records, newest first and masked.

        `text` matches an id, or a part of the arguments, keys, headers or errors, in any case.
        """
        store = self._get_store()
        return search_jobs(
            store, build_query(text, options, self._state.system.name or None, store)
        )

    async def asearch_jobs(
        self, text: str | None = None, **options: Unpack[SearchOptions]
    ) -> SearchResult:
        """Like `search_jobs`, without blocking the event loop."""
        return await self._state.acall_blocking(lambda: self.search_jobs(text, **options))

    def trace_message(self, id_or_key: str, *, ask_hub: bool = False) -> MessageTrace:
        """Return where each message with this id, order key or subject is in this store.

        With `ask_hub`, also return what the App's hub has of those that the App has published.
        """
        from sendoff.app.hub_trace import add_hub_entries
        from sendoff.monitoring.message_trace import trace_message

        system = self._state.system
        trace = trace_message([self._get_store()], id_or_key, app=system.name or None)
        return add_hub_entries(trace, system, id_or_key) if ask_hub else trace

    async def atrace_message(self, id_or_key: str, *, ask_hub: bool = False) -> MessageTrace:
        """Like `trace_message`, without blocking the event loop."""
        return await self._state.acall_blocking(
            lambda: self.trace_message(id_or_key, ask_hub=ask_hub)
        )

    def retry(
        self,
        id: int | EllipsisType = ...,
        *,
        queue: str | EllipsisType = ...,
        task: str | EllipsisType = ...,
        all: bool = False,
        restart: bool = False,
    ) -> int:
        """Re-run the matching dead jobs with their attempts reset. Returns their number.

        Nothing is deleted, so a call with no filter means the same as `all=True`. A workflow
        resumes at its failed step, or with `restart`, discards its steps. One that was compensated
        needs `restart`: it is otherwise skipped, or with `id`, raises RetryRefused.
        """
        job_filter = self._limit_to_own_tasks(self._build_filter(id, queue, task, ("dead",)))
        return workflow_admin.retry_jobs(self._get_store(), job_filter, restart=restart)

    def purge(
        self,
        id: int | EllipsisType = ...,
        *,
        queue: str | EllipsisType = ...,
        task: str | EllipsisType = ...,
        all: bool = False,
    ) -> int:
        """Delete the matching dead jobs, which frees their keys. Returns their number."""
        job_filters = self._build_deletion_filters(
            self._build_filter(id, queue, task, ("dead",)), all
        )
        return sum(
            apply_in_batches(self._get_store().delete_jobs, job_filter)
            for job_filter in job_filters
        )

    def cancel(
        self,
        id: int | EllipsisType = ...,
        *,
        interrupt: bool = False,
        tx: object = None,
        **filters: Unpack[JobSelection],
    ) -> int:
        """Delete the matching unstarted jobs, including prefetched ones. Returns their number.

        With `interrupt`, running jobs are also stopped and counted.
        """
        return run_operation(self._cancel_jobs(id, filters, tx, interrupt))

    async def acancel(
        self,
        id: int | EllipsisType = ...,
        *,
        interrupt: bool = False,
        tx: object = None,
        **filters: Unpack[JobSelection],
    ) -> int:
        """Like `cancel`, without blocking the event loop."""
        return await arun_operation(self._cancel_jobs(id, filters, tx, interrupt))

    def run_now(
        self, id: int | EllipsisType = ..., *, tx: object = None, **filters: Unpack[JobSelection]
    ) -> int:
        """Make the matching delayed or retrying jobs due. Returns their number."""
        return run_operation(self._run_jobs_now(id, filters, tx))

    async def arun_now(
        self, id: int | EllipsisType = ..., *, tx: object = None, **filters: Unpack[JobSelection]
    ) -> int:
        """Like `run_now`, without blocking the event loop."""
        return await arun_operation(self._run_jobs_now(id, filters, tx))

    def get_progress(self, id: int) -> Progress | None:
        """Return the last progress that job `id` reported, or None if none is stored."""
        job_id = validation.validate_int("id", id, 1, MAX_JOB_ID)
        job = find_current_job(self._get_store(), job_id, self.jobs)
        return workflow_admin.get_progress(self._get_store(), job) if job else None

    async def aget_progress(self, id: int) -> Progress | None:
        """Like `get_progress`, without blocking the event loop."""
        return await self._state.acall_blocking(lambda: self.get_progress(id))

    def get_workflow(self, id: int, *, after: int = 0, limit: int = 1000) -> WorkflowStatus | None:
        """Return `limit` steps of workflow `id` from position `after`, and what it waits for.

        Returns None if the job is not stored.
        """
        return self._get_store().workflows.read_status(
            validation.validate_int("id", id, 1, MAX_JOB_ID),
            after=validation.validate_int("after", after, 0, MAX_STEP_COUNT),
            limit=validation.validate_int("limit", limit, 1, MAX_STEP_COUNT),
            result_length=self._state.payload_limit,
        )

    async def aget_workflow(
        self, id: int, *, after: int = 0, limit: int = 1000
    ) -> WorkflowStatus | None:
        """Like `get_workflow`, without blocking the event loop."""
        return await self._state.acall_blocking(
            lambda: self.get_workflow(id, after=after, limit=limit)
        )

    def send_signal(self, id: int, name: str, value: object = None, *, tx: object = None) -> None:
        """Store a signal for workflow `id`. Raises WorkflowNotFound if that has finished."""
        run_operation(send_signal(self._state, id, name, value, tx))

    async def asend_signal(
        self, id: int, name: str, value: object = None, *, tx: object = None
    ) -> None:
        """Like `send_signal`, without blocking the event loop."""
        await arun_operation(send_signal(self._state, id, name, value, tx))

    def close(self) -> None:
        """Close idle connections. Using the app again opens new ones."""
        self._producer.close()

    def _cancel_jobs(
        self, id: int | EllipsisType, filters: JobSelection, tx: object, interrupt: bool
    ) -> Operation[int]:
        job_filters = yield from self._select_jobs(id, filters, UNSTARTED_STATES)
        return (yield from cancel_jobs(self._state, job_filters, tx, interrupt=bool(interrupt)))

    def _run_jobs_now(
        self, id: int | EllipsisType, filters: JobSelection, tx: object
    ) -> Operation[int]:
        job_filters = yield from self._select_jobs(id, filters, ("scheduled",))
        return (yield from run_jobs_now(self._state, job_filters, tx))

    def _select_jobs(
        self, id: int | EllipsisType, filters: JobSelection, states: tuple[JobState, ...]
    ) -> Operation[list[JobFilter]]:
        validation.validate_option_names(filters, JobSelection.__optional_keys__)
        job_filter = self._build_filter(
            id, filters.get("queue", ...), filters.get("task", ...), states
        )
        if (key := filters.get("partition_key", ...)) is not ...:
            job_filter = replace(
                job_filter, partition_key=validation.validate_key("partition_key", key)
            )
        job_filters: list[JobFilter] = yield self._state.create_step(
            lambda: self._build_deletion_filters(job_filter, filters.get("all", False))
        )
        return job_filters

    def _build_filter(
        self,
        id: int | EllipsisType,
        queue: str | EllipsisType,
        task: str | EllipsisType,
        states: tuple[JobState, ...],
    ) -> JobFilter:
        # None is refused: a shed job's id or an unset variable must never select every job.
        return JobFilter(
            None if id is ... else validation.validate_int("id", id, 1, MAX_JOB_ID),
            None if queue is ... else validation.validate_name("queue", queue),
            None if task is ... else validation.validate_name("task", task),
            states,
            app=self._state.system.name or None,
        )

    def _limit_to_own_tasks(self, job_filter: JobFilter) -> JobFilter:
        """Return `job_filter` without the jobs that have no App and may be another App's."""
        return job_filter

    def _build_deletion_filters(self, job_filter: JobFilter, select_all: bool) -> list[JobFilter]:
        """Return `job_filter` if it has a condition, or else one filter for each job queue.

        The reserved queues hold messages in transit, which only an explicit filter may delete.
        """
        job_filter = self._limit_to_own_tasks(job_filter)
        if job_filter.id or job_filter.queue or job_filter.task or job_filter.partition_key:
            return [job_filter]
        if select_all is not True:
            raise ConfigurationError(
                "no jobs are selected: pass id, queue or task, or all=True to select every job"
            )
        queues = sorted({count.queue for count in self._get_store().get_stats().counts})
        return [
            replace(job_filter, queue=queue)
            for queue in queues
            if not queue.startswith(validation.RESERVED_PREFIX)
        ]

    def _get_store(self) -> Store:
        return self._state.get_checked_store()

    @property
    def _producer(self) -> Producer:
        return self._state.producer


def get_state(client: Client) -> AppState:
    """Return the internal interface of an App or a Client, for Sendoff's other packages."""
    return client._state


def set_state(client: Client, state: AppState) -> None:
    """Install `state`. A subclass of App calls this instead of `App.__init__`."""
    client._state = state
