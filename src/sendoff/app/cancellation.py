"""Cancels jobs, including those that a worker has prefetched or, on request, is running."""

import logging
import secrets
from collections.abc import Callable, Sequence
from time import monotonic, sleep

from msgspec.structs import replace

from sendoff.core.backoff import Backoff
from sendoff.core.job import UNSTARTED_STATES, JobFilter, JobState
from sendoff.core.liveness import LEASE_DURATION
from sendoff.core.validation import RESERVED_PREFIX
from sendoff.stores.protocol import Store
from sendoff.worker.attempt import current_attempt

log = logging.getLogger("sendoff")

# A worker that is unresponsive for this long has stopped starting jobs.
RESPONSE_TIMEOUT = LEASE_DURATION / 2
RESPONSE_BACKOFF = Backoff(0.005, 0.05)


def apply_in_batches(action: Callable[[JobFilter], list[int]], job_filter: JobFilter) -> int:
    """Apply `action` in short commits, which do not block workers. Returns the job count."""
    job_count = 0
    while True:
        job_ids = action(job_filter)
        job_count += len(job_ids)
        if not job_ids or job_filter.id:
            return job_count
        job_filter = replace(job_filter, after=max(job_ids))


class Cancellation:
    """The state of one `cancel` call: its id, and whether it has sent requests to workers."""

    def __init__(self, store: Store, *, interrupt: bool = False) -> None:
        self._store = store
        self._interrupts = interrupt
        self._request_id = secrets.randbits(53)
        self._has_requests = False

    def cancel_jobs(self, job_filters: Sequence[JobFilter]) -> int:
        """Cancel the jobs that match `job_filters`. Returns the number deleted or interrupted."""
        job_count = 0
        try:
            for job_filter in job_filters:
                job_count += self._cancel_matching_jobs(job_filter)
            job_count += self._wait_for_responses()
        finally:
            if self._has_requests:
                job_count += self._store.close_cancellation(self._request_id)
        return job_count

    def _cancel_matching_jobs(self, job_filter: JobFilter) -> int:
        if not job_filter.id:
            # Prefetched jobs are about to start, and deleting a large backlog takes seconds.
            self._request_cancellation(job_filter, ("running",))
        job_count = apply_in_batches(self._store.delete_jobs, job_filter)
        if not (job_filter.id and job_count):
            # A job that a worker claimed or released meanwhile can be in any of these states.
            self._request_cancellation(job_filter, (*UNSTARTED_STATES, "running"))
        return job_count

    def _request_cancellation(self, job_filter: JobFilter, states: tuple[JobState, ...]) -> None:
        if self._store.is_in_caller_transaction and not self._interrupts:
            # Workers could not see the request before that transaction commits.
            return
        # A handler interrupts its own job only if it names that job.
        attempt = None if self._interrupts and job_filter.id else current_attempt.get(None)
        own_job_ids = {member.job.id for member in attempt.all_attempts} if attempt else set()
        job_filter = replace(job_filter, states=states, preview_only=True)
        while jobs := self._store.list_jobs(job_filter):
            # Workers claim no job of a reserved queue.
            if job_ids := [
                job.id
                for job in jobs
                if not job.queue.startswith(RESERVED_PREFIX) and job.id not in own_job_ids
            ]:
                self._has_requests = True
                self._store.request_cancellation(self._request_id, job_ids, self._interrupts)
                self._store.notify_listeners()
                for listener in self._store.cancellation_listeners[:]:
                    listener()
            if len(jobs) < job_filter.limit:
                return
            job_filter = replace(job_filter, after=jobs[-1].id)

    def _wait_for_responses(self) -> int:
        """Wait for the workers. Returns the number of released jobs that this call deleted."""
        job_count, delay, deadline = 0, 0.0, monotonic() + RESPONSE_TIMEOUT
        while not self._store.is_in_caller_transaction and (
            job_ids := self._list_unanswered_jobs()
        ):
            job_filter = JobFilter(ids=job_ids, states=UNSTARTED_STATES, limit=len(job_ids))
            job_count += len(self._store.delete_jobs(job_filter))
            if monotonic() > deadline:
                log.warning(
                    "The worker of %d claimed jobs did not respond within %g s. %s",
                    len(job_ids),
                    RESPONSE_TIMEOUT,
                    "They are cancelled when it responds or loses its lease"
                    if self._interrupts
                    else "They are not cancelled: cancel them again after they are released",
                )
                break
            sleep(delay := RESPONSE_BACKOFF.get_next_delay(delay))
        return job_count

    def _list_unanswered_jobs(self) -> list[int]:
        requests = self._store.list_cancellation_requests() if self._has_requests else []
        return [request.job_id for request in requests if request.request_id == self._request_id]
