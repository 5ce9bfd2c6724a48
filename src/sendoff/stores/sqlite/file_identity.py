"""Detects a database file that was deleted or replaced under an open connection.

SQLite would keep writing to the unlinked file, where no other process can read the jobs.
"""

import os
import time
from pathlib import Path

from sendoff.errors import SchemaError

type FileId = tuple[int, int]

# Two changes within this many nanoseconds can leave a directory with the same mtime.
TIMESTAMP_RESOLUTION = 50_000_000
# The same, on a file system that stores whole seconds.
COARSE_TIMESTAMP_RESOLUTION = 2_000_000_000


def get_file_id(path: str) -> FileId | None:
    """Return the device and inode numbers of `path`, or None if there is no such file."""
    try:
        status = os.stat(path)  # noqa: PTH116 - pathlib is slower
    except OSError:
        return None
    return status.st_dev, status.st_ino


class OpenFiles:
    """The database file and the write-ahead log that one connection has opened."""

    def __init__(self, path: Path, *, has_wal: bool) -> None:
        self._path, self._wal_path = str(path), f"{path}-wal"
        self.database_id = get_file_id(self._path)
        self._wal_id = get_file_id(self._wal_path) if has_wal else None
        self._directory = str(path.parent)
        # The directory's inode number and mtime when the files were last found to be current.
        self._verified_version: tuple[int, int] | None = None

    def are_current(self) -> bool:
        """Return whether the paths still lead to the opened files.

        Deleting or replacing a file changes its directory's mtime, so most calls check only that.
        On Linux, a stat of the log itself would make the next commit write a new timestamp.
        """
        try:
            status = os.stat(self._directory)  # noqa: PTH116 - pathlib is slower
        except OSError:
            return False
        version = status.st_ino, status.st_mtime_ns
        if version == self._verified_version:
            return True
        age = time.time_ns() - status.st_mtime_ns
        if get_file_id(self._path) != self.database_id:
            return False
        if self._wal_id and get_file_id(self._wal_path) != self._wal_id:
            return False
        is_coarse = status.st_mtime_ns % 1_000_000_000 == 0
        if age > (COARSE_TIMESTAMP_RESOLUTION if is_coarse else TIMESTAMP_RESOLUTION):
            self._verified_version = version
        return True

    def check_replacement(self) -> None:
        """Raise SchemaError unless the files that are now at the paths can be opened safely."""
        database_id = require_file(self._path)
        if database_id == self.database_id:
            # A new connection to the same inode would share this process's stale WAL index.
            raise SchemaError(
                f"{self._wal_path} was deleted or replaced while this process had it open, so "
                "nothing was stored: restart the process"
            )
        if self._wal_id and get_file_id(self._wal_path) == self._wal_id:
            raise SchemaError(
                f"{self._path} was replaced, but {self._wal_path} belongs to the previous file "
                "and would corrupt it, so nothing was stored: stop every process that uses the "
                "database, and delete its -wal and -shm files"
            )


def require_file(path: str) -> FileId:
    """Return the id of a database file that this process has used before."""
    # Creating a new file could race with a restore, which would then delete its jobs.
    if (file_id := get_file_id(path)) is None:
        raise SchemaError(
            f"the store at {path} has been removed, so nothing was stored: "
            "restore the file, or create a new store with `sendoff migrate`"
        )
    return file_id
