"""Responds to requests to cancel the jobs that this worker holds."""

from collections import deque
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from time import monotonic

from sendoff.core.cancellation import CancellationRequest, CancellationResponse
from sendoff.worker.ack_buffer import AckBuffer
from sendoff.worker.attempt import Attempt
from sendoff.worker.context import WorkerContext

# Requests are read at most this often after notifications, and at least this often without.
MIN_POLL_INTERVAL = 0.1
MAX_POLL_INTERVAL = 0.5


class CancellationResponder:
    """Polls for requests in the dispatcher's thread, so every claimed job is in an executor."""

    def __init__(self, context: WorkerContext, ack_buffer: AckBuffer) -> None:
        self._context = context
        self._store = context.store
        self._worker_id = context.worker_id
        self._ack_buffer = ack_buffer
        self._polled_at = self._idle_at = 0.0
        self._is_notified = False

    def notify(self) -> None:
        """Record that the store has changed. Thread-safe."""
        if self._ack_buffer.claims:
            self._is_notified = True

    def is_due(self, now: float) -> bool:
        """Return whether `list_requests` should run at the monotonic time `now`."""
        if not self._ack_buffer.claims:
            self._idle_at, self._is_notified = now, False
            return False
        if self._is_notified:
            return now >= self._polled_at + MIN_POLL_INTERVAL
        return now >= max(self._polled_at, self._idle_at) + MAX_POLL_INTERVAL

    def list_requests(self) -> list[CancellationRequest]:
        """Return the open requests for this worker's jobs."""
        self._polled_at, self._is_notified = monotonic(), False
        return self._store.list_cancellation_requests(self._worker_id)

    def process_requests(self, requests: Sequence[CancellationRequest]) -> None:
        """Release the prefetched jobs that have a request, interrupt handlers, and respond."""
        job_ids = {request.job_id for request in requests}
        interrupted_ids = {request.job_id for request in requests if request.interrupts}
        for executor in self._context.executors:
            _release_buffered(executor.buffer, job_ids)
            # The jobs of a failed batch have started once.
            _release_buffered(executor.unbatched, interrupted_ids)
            executor.start_buffered_jobs()
            running = [attempt for slot in executor.slots if (attempt := slot.attempt)]
            if interrupt_attempts(running, interrupted_ids):
                executor.async_runner.cancel_interrupted_jobs()
        response = build_response(self._worker_id, requests, self._ack_buffer)
        if response.accepted or response.declined or response.interrupted:
            self._store.respond_to_cancellation(response)


def interrupt_attempts(running: Iterable[Attempt], job_ids: Collection[int]) -> bool:
    """Interrupt the `running` attempts that include any of `job_ids`. Returns whether one does."""
    is_found = False
    for attempt in running:
        for member in attempt.all_attempts:
            if member.job.id in job_ids:
                is_found = True
                attempt.interrupted_at = attempt.interrupted_at or monotonic()
                # Read after that write, since `complete` reads and writes in the opposite order.
                if not attempt.is_completed:
                    member.claim.interrupted_ids += (member.job.id,)
    return is_found


def build_response(
    worker_id: int, requests: Sequence[CancellationRequest], ack_buffer: AckBuffer
) -> CancellationResponse:
    """Return the response to `requests`, given the jobs that were released or interrupted.

    An interruption is never declined: it stays open in case its job is retried or released.
    """
    claims = ack_buffer.claims.values()
    released_ids = {job_id for claim in claims for job_id in claim.released_ids}
    interrupted_ids = {job_id for claim in claims for job_id in claim.interrupted_ids}
    response = CancellationResponse(worker_id, [], [], [])
    for request in requests:
        if request.job_id in released_ids:
            # Of several requests for one job, only the first may count it.
            released_ids.remove(request.job_id)
            response.accepted.append(request)
        elif not request.interrupts:
            response.declined.append(request)
        elif request.job_id in interrupted_ids:
            response.interrupted.append(request)
    return response


def _release_buffered(buffer: deque[Attempt], job_ids: Collection[int]) -> None:
    attempts: list[Attempt] = []
    # Handler threads pop from the front concurrently, which rules out iterating over the buffer.
    with suppress(IndexError):
        while True:
            attempts.append(buffer.pop())
    buffer.extend([attempt for attempt in reversed(attempts) if attempt.job.id not in job_ids])
    for attempt in attempts:
        if attempt.job.id in job_ids:
            # This is a no-op in the store if the response deletes the job first.
            attempt.release_job()
