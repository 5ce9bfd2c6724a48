"""A supervisor's writes to the store, in a thread so that an outage blocks nothing else."""

import logging
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic

from msgspec import Struct

from sendoff.core.claim import AckAndClaimRequest, AckBatch, Deregistration
from sendoff.core.job import JobFilter
from sendoff.core.liveness import HEARTBEATS_PER_LEASE, FailureDetector
from sendoff.errors import StoreError
from sendoff.runtime.wakeup import WakeupEvent
from sendoff.stores.protocol import Store
from sendoff.worker.heartbeat import deregister_dead_workers

log = logging.getLogger("sendoff")

# The database server releases an exited child's locks only once it notices the disconnection.
ACK_RETRY_INTERVAL = 0.1
MAX_ACK_RETRY_COUNT = 100


class ExitedChild(Struct):
    """A child whose `ack_batches` and then `deregistration` are still to be stored."""

    deregistration: Deregistration
    ack_batches: list[AckBatch]
    # Counts only while the store is reachable, so that an outage discards no outcome.
    retry_count: int = 0


class HeartbeatThread:
    """Renews the leases of `worker_ids`, and deregisters the children that have exited."""

    def __init__(self, store: Store, lease: float) -> None:
        self.store = store
        # The children whose leases to renew. A handler can starve its own process's heartbeat.
        self.worker_ids: Sequence[int] = ()
        # The jobs of unresponsive children, and those of them that must be interrupted.
        self.unresponsive_job_ids: list[int] = []
        self.cancelled_job_ids: list[int] = []
        self._failure_detector = FailureDetector(lease)
        self._interval = lease / HEARTBEATS_PER_LEASE / 2
        self._exited_children: deque[ExitedChild] = deque()
        self._wakeup = WakeupEvent()
        self._is_closing = False
        self._last_heartbeat_at = float("-inf")
        self._lease = lease
        self._thread = threading.Thread(None, self._run, "sendoff-heartbeat", daemon=True)
        self._thread.start()

    @property
    def is_store_reachable(self) -> bool:
        """Whether a heartbeat was stored within the last third of the lease."""
        return monotonic() - self._last_heartbeat_at < self._lease / 3

    def deregister_worker(
        self, deregistration: Deregistration, ack_batches: list[AckBatch]
    ) -> None:
        """Queue `ack_batches` and then `deregistration`, which is retried until it is stored."""
        self._exited_children.append(ExitedChild(deregistration, ack_batches))
        self._wakeup.set()

    def close(self, timeout: float) -> None:
        """Stop the thread, waiting up to `timeout` seconds for the queued deregistrations."""
        self._is_closing = True
        self._wakeup.set()
        self._thread.join(timeout)

    def _run(self) -> None:
        exited_children = self._exited_children
        while exited_children or not self._is_closing:
            delay = self._interval
            with suppress(StoreError):
                while exited_children and self._store_outcomes(exited_children[0]):
                    self.store.deregister_worker(exited_children[0].deregistration)
                    exited_children.popleft()
                if self._is_closing and not exited_children:
                    break
                self._send_heartbeat()
                self.cancelled_job_ids = self._filter_cancelled_ids(self.unresponsive_job_ids)
                if exited_children:
                    exited_children[0].retry_count += 1
                    delay = ACK_RETRY_INTERVAL
            self._wakeup.wait(delay)
        self.store.close()

    def _store_outcomes(self, child: ExitedChild) -> bool:
        """Send the child's `ack_batches`. Returns whether its jobs may be released."""
        if child.retry_count > MAX_ACK_RETRY_COUNT:
            log.warning("cannot store the last outcomes of an exited process: those jobs run again")
        elif child.ack_batches:
            request = AckAndClaimRequest(child.deregistration.worker_id, child.ack_batches, [])
            try:
                if self.store.ack_and_claim(request).locked_ids:
                    return False
            except StoreError:
                return False
        child.ack_batches, child.retry_count = [], 0
        return True

    def _filter_cancelled_ids(self, job_ids: list[int]) -> list[int]:
        job_filter = JobFilter(ids=job_ids, limit=len(job_ids), preview_only=True)
        jobs = self.store.list_jobs(job_filter) if job_ids else []
        return [job.id for job in jobs if job.is_cancelled]

    def _send_heartbeat(self) -> None:
        # A peer must not release an exited child's jobs before their outcomes are stored.
        exited_ids = [child.deregistration.worker_id for child in self._exited_children.copy()]
        workers = self.store.send_heartbeat([*self.worker_ids, *exited_ids])
        self._last_heartbeat_at = monotonic()
        # The children detect failures too, but each may exit before a whole lease has passed.
        deregister_dead_workers(self.store, self._failure_detector, workers)
