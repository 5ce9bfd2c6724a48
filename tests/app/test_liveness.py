"""Crash detection while the application keeps taking SQLite's write lock."""

from itertools import accumulate

import pytest

from sendoff.core.claim import WorkerRecord
from sendoff.core.liveness import LEASE_DURATION, FailureDetector


def find_detection_time(intervals, get_heartbeat_count):
    """Store one heartbeat after each interval. Returns when the peer is declared dead."""
    detector = FailureDetector(LEASE_DURATION)
    for index, now in enumerate(accumulate(intervals)):
        if detector.find_dead_workers(
            [WorkerRecord(1, "peer", get_heartbeat_count(index), [])], now
        ):
            return now
    return None


@pytest.mark.parametrize(
    ("intervals", "max_seconds"),
    [([1], 11), ([1, 1, 1, 1, 5], 27), ([1, 4], 40), ([4], 84)],
    ids=["no_lock", "long_gaps", "short_gaps", "instant_gaps"],
)
def test_dead_peer_is_detected_between_locks(intervals, max_seconds):
    assert LEASE_DURATION <= find_detection_time(intervals * 50, lambda index: 0) <= max_seconds


@pytest.mark.parametrize("interval", [2, 2.9, 5, 3600])
def test_live_peer_that_often_loses_the_lock_is_not_declared_dead(interval):
    assert find_detection_time([interval] * 200, lambda index: index // 15) is None
