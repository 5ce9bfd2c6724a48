"""Detects that SQLite's write lock is held by a stalled transaction of this same process.

SQLite does not report the lock's holder, but its shared-memory file reveals it. The file's header
changes with each commit, and `lockf` reports a lock only if another process holds it.
"""

import os
import threading
from pathlib import Path

from sendoff.errors import StoreError, TransactionError

HEADER_BYTES = 48
WRITE_LOCK_OFFSET = 120

# Never closed, since closing a file releases all of the process's locks on it, including SQLite's.
_descriptors: dict[tuple[int, int], int] = {}
_lock = threading.Lock()


class SelfDeadlockError(TransactionError, StoreError):
    """Raised when a write would wait for a lock that its own process holds.

    It is a usage error for a producer, and a transient store error for a worker's threads.
    """


class SelfDeadlockDetector:
    """Watches the database at `path` during one wait for its write lock."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._header: bytes | None = None
        self._last_progress_at = 0.0

    def check_progress(self, now: float, timeout: float) -> None:
        """Raise if for `timeout` seconds nothing committed and no other process held the lock."""
        header, is_locked_by_other_process = _read_lock_state(Path(f"{self._path}-shm"))
        if is_locked_by_other_process or header != self._header:
            self._header, self._last_progress_at = header, now
        if now - self._last_progress_at <= timeout:
            return
        if not header:
            raise SelfDeadlockError(
                f"{self._path} must be switched to WAL mode once, but another connection is using "
                "it: finish reading and commit, or enqueue with using(tx=connection), or run "
                "`sendoff migrate` beforehand"
            )
        raise SelfDeadlockError(
            f"a transaction of this process has kept {self._path} locked for {timeout:g} s: "
            "inside it, enqueue with using(tx=connection), or commit first"
        )


def _read_lock_state(shm_path: Path) -> tuple[bytes, bool]:
    """Return the WAL index header, and whether another process holds the write lock."""
    with _lock:
        try:
            status = shm_path.stat()
            if (file_id := (status.st_dev, status.st_ino)) not in _descriptors:
                _descriptors[file_id] = os.open(shm_path, os.O_RDWR)
        except OSError:
            return b"", False
        descriptor = _descriptors[file_id]
        header = os.pread(descriptor, HEADER_BYTES, 0)
        os.lseek(descriptor, WRITE_LOCK_OFFSET, os.SEEK_SET)
        try:
            os.lockf(descriptor, os.F_TEST, 1)
        except OSError:
            return header, True
        return header, False
