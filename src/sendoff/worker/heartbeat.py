"""Renews this worker's lease, and releases the jobs of workers whose leases have expired."""

import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Collection

from sendoff.core.claim import Deregistration, WorkerRecord
from sendoff.core.liveness import HEARTBEATS_PER_LEASE, FailureDetector
from sendoff.core.text import escape_control_characters
from sendoff.errors import StoreError
from sendoff.stores.roles import WorkerRegistry

log = logging.getLogger("sendoff")


def create_worker_id() -> int:
    """Return a random id that a JSON number represents exactly."""
    return secrets.randbits(53)


def deregister_dead_workers(
    registry: WorkerRegistry, failure_detector: FailureDetector, peers: list[WorkerRecord]
) -> None:
    """Deregister the `peers` whose leases have expired, which releases their jobs."""
    for peer in failure_detector.find_dead_workers(peers, time.monotonic()):
        if registry.deregister_worker(
            Deregistration(peer.id, crashed=True, heartbeat_count=peer.heartbeat_count)
        ):
            log.warning(
                "worker %s stopped sending heartbeats, so its jobs run again",
                escape_control_characters(peer.name),
            )


class WorkerLease:
    """A worker's registration, which expires `duration` seconds after its last heartbeat.

    `on_change` is called when the lease is lost, or becomes valid again.
    """

    def __init__(
        self,
        registry: WorkerRegistry,
        worker_id: int,
        duration: float,
        on_change: Callable[[], None],
    ) -> None:
        # No peer can declare this worker dead before this time, so until then it may start jobs.
        self.valid_until = 0.0
        self.is_lost = False
        self._registry = registry
        self._worker_id = worker_id
        self._duration = duration
        self._on_change = on_change
        self._failure_detector = FailureDetector(duration)
        self._peers: list[WorkerRecord] = []
        self._initial_heartbeat_counts: dict[int, int] = {}
        self._lock = threading.Lock()

    @property
    def has_peers(self) -> bool:
        """Whether other workers were registered at the last heartbeat."""
        return bool(self._peers)

    def acquire(self) -> None:
        """Register the worker, and send its first heartbeat."""
        name = escape_control_characters(f"{socket.gethostname()}:{os.getpid()}")
        with self._lock:
            self._registry.register_worker(self._worker_id, name)
            self.is_lost = False
        self._send_heartbeat()

    def send_heartbeats(self, stopped: threading.Event) -> None:
        """Send a heartbeat periodically, until `stopped` is set."""
        delay = interval = self._duration / HEARTBEATS_PER_LEASE
        while not stopped.wait(delay):
            try:
                self._send_heartbeat()
                delay = interval
            except StoreError:  # The dispatcher logs outages.
                delay = interval / 5

    def has_unverified_peer(self, queues: Collection[str]) -> bool:
        """Return whether a peer that is not yet known to be alive holds jobs of `queues`."""
        return any(
            peer.heartbeat_count == self._initial_heartbeat_counts[peer.id]
            and not set(peer.queues).isdisjoint(queues)
            for peer in self._peers
        )

    def _send_heartbeat(self) -> None:
        with self._lock:
            if self.is_lost:
                return
            sent_at = time.monotonic()
            workers = self._registry.send_heartbeat([self._worker_id])
            peers = [worker for worker in workers if worker.id != self._worker_id]
            self.is_lost = len(peers) == len(workers)
            was_invalid = self.valid_until < time.monotonic()
            self.valid_until = 0 if self.is_lost else sent_at + self._duration / 2
            deregister_dead_workers(self._registry, self._failure_detector, peers)
            heartbeat_counts = {peer.id: peer.heartbeat_count for peer in peers}
            self._initial_heartbeat_counts = heartbeat_counts | self._initial_heartbeat_counts
            self._peers = peers
        if self.is_lost or was_invalid:
            self._on_change()
