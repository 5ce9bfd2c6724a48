"""Decides when another worker is dead.

No two clocks are compared. A worker adds up the time for which the store accepted its own
heartbeats while a peer's heartbeat count did not change. An outage or a held write lock suspends
that sum without resetting it, so it neither implicates a live peer nor hides a dead one.
"""

from sendoff.core.claim import WorkerRecord

LEASE_DURATION = 10.0
HEARTBEATS_PER_LEASE = 10
# In heartbeat intervals. After a longer gap, the store may have blocked every worker's heartbeat.
MAX_UNDELAYED_GAP = 1.5
# In heartbeat intervals. A delayed heartbeat proves only that the store was briefly writable.
DELAYED_HEARTBEAT_CREDIT = 0.5


class FailureDetector:
    """Detects the peers whose heartbeat count has not changed for `lease` seconds."""

    def __init__(self, lease: float) -> None:
        self._lease = lease
        self._last_heartbeat_at = float("-inf")
        self._silent_seconds: dict[tuple[int, int], float] = {}

    def find_dead_workers(self, peers: list[WorkerRecord], now: float) -> list[WorkerRecord]:
        """Return the `peers` whose lease has expired. Call it after each stored heartbeat."""
        interval, gap = self._lease / HEARTBEATS_PER_LEASE, now - self._last_heartbeat_at
        credit = gap if gap <= MAX_UNDELAYED_GAP * interval else DELAYED_HEARTBEAT_CREDIT * interval
        self._last_heartbeat_at = now
        previous = self._silent_seconds
        keys = [(peer.id, peer.heartbeat_count) for peer in peers]
        self._silent_seconds = {
            key: previous[key] + credit if key in previous else 0 for key in keys
        }
        return [
            peer
            for peer in peers
            if self._silent_seconds[peer.id, peer.heartbeat_count] >= self._lease
        ]
