"""Avoids the WAL-reset race, which can corrupt a database on older versions of SQLite.

On those versions, a checkpoint that begins while another connection resets the WAL can mark frames
as copied that are not. That takes several processes that write and checkpoint, as workers do. The
store therefore checkpoints only while it holds the write lock, and below SQLite's default
threshold, so that the application's connections rarely reach that threshold.
"""

import sqlite3
from contextlib import closing, suppress
from pathlib import Path

CHECKPOINT_THRESHOLD_BYTES = 3 * 1024 * 1024


def has_wal_reset_race(version: tuple[int, int, int]) -> bool:
    """Return whether SQLite `version` lacks the fix for the race."""
    backports = {(3, 44): 6, (3, 50): 7}
    return version < (3, 51, 3) and version[2] < backports.get(version[:2], 1000)


class Checkpointer:
    """Replaces the automatic checkpoints of `connection` with ones under the write lock."""

    def __init__(self, connection: sqlite3.Connection, path: Path) -> None:
        self._connection = connection
        self._path = path
        self._wal_path = Path(f"{path}-wal")
        self._checkpointed_size = 0
        connection.execute("PRAGMA wal_autocheckpoint = 0").close()
        # A reset truncates the WAL to this size, so a larger file needs a checkpoint.
        connection.execute(f"PRAGMA journal_size_limit = {CHECKPOINT_THRESHOLD_BYTES}").close()

    def checkpoint_if_due(self) -> None:
        """Checkpoint if the WAL exceeds the threshold. If that fails, a later call tries again."""
        with suppress(OSError, sqlite3.Error):
            size = self._wal_path.stat().st_size
            if size > CHECKPOINT_THRESHOLD_BYTES and size != self._checkpointed_size:
                self._connection.execute("BEGIN IMMEDIATE")
                try:
                    with closing(sqlite3.connect(self._path, timeout=0)) as second_connection:
                        second_connection.execute("PRAGMA synchronous = FULL")
                        second_connection.execute("PRAGMA wal_checkpoint(PASSIVE)").close()
                finally:
                    self._connection.execute("ROLLBACK")
                self._checkpointed_size = size
