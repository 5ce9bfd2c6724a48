"""Ends a child whose stuck attempt blocks the store, and with it the worker's own shutdown."""

import logging
from concurrent.futures import wait
from pathlib import Path
from time import monotonic

from sendoff.stores.sqlite.self_deadlock import SelfDeadlockDetector, SelfDeadlockError
from sendoff.worker.watchdog import CHECK_INTERVAL
from sendoff.worker.worker import Worker

log = logging.getLogger("sendoff")

# How long the dispatcher has to store outcomes once only stuck attempts remain.
ACK_TIMEOUT = 1.5
# Longer than the heartbeat interval, so an idle database that is not locked has a commit within it.
WRITE_LOCK_TIMEOUT = 10.0


def wait_until_stopped(worker: Worker, sqlite_path: Path | None) -> bool:
    """Return True once `worker` has stopped, or False if the process must exit without that.

    It makes no store call, because any of them may wait for a lock that a stuck attempt holds.
    """
    detector = None
    last_unblocked_at = monotonic()
    while not wait([worker.stopped], CHECK_INTERVAL).done:
        now = monotonic()
        if not worker.is_waiting_only_for_store:
            last_unblocked_at = now
        elif now - last_unblocked_at > ACK_TIMEOUT:
            log.warning(
                "the store has not answered for %g s, possibly because a stuck attempt holds a "
                "lock: this process exits, and the supervisor stores its outcomes",
                ACK_TIMEOUT,
            )
            return False
        if not sqlite_path or not worker.has_stuck_attempts:
            detector = None
            continue
        detector = detector or SelfDeadlockDetector(sqlite_path)
        try:
            detector.check_progress(now, WRITE_LOCK_TIMEOUT)
        except SelfDeadlockError:
            log.warning(
                "this process has a stuck attempt and has kept %s locked for %g s: it exits, and "
                "its other running jobs run again, which does not count as an attempt",
                sqlite_path,
                WRITE_LOCK_TIMEOUT,
            )
            return False
    return True
