"""Copies a live SQLite store to a file, and creates a store from such a file."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from sendoff.errors import ConfigurationError, StoreError

_ADVANCE_JOB_IDS = """
BEGIN;
INSERT INTO sqlite_sequence SELECT 'sendoff_jobs', 0
WHERE NOT EXISTS (SELECT 1 FROM sqlite_sequence WHERE name = 'sendoff_jobs');
UPDATE sqlite_sequence SET seq = seq + {:d} WHERE name = 'sendoff_jobs';
COMMIT"""


def dump_store(target: str, dump_path: Path) -> None:
    """Write one snapshot of the database file `target` to the new file `dump_path`."""
    with _connect(Path(target), "rw") as connection:
        connection.execute("VACUUM INTO ?", [str(dump_path)])


def restore_store(target: str, dump_path: Path, skipped_id_count: int) -> None:
    """Create the database file `target`, whose next job id is `skipped_id_count` higher."""
    for path in (Path(target), Path(f"{target}-wal")):
        if path.exists():
            raise ConfigurationError(f"{path} exists: move it away, or pass another --url")
    temporary_path = Path(f"{target}.restoring")
    temporary_path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path.unlink(missing_ok=True)
    with _connect(dump_path, "ro") as connection:
        connection.execute("VACUUM INTO ?", [str(temporary_path)])
    with _connect(temporary_path, "rw") as connection:
        connection.executescript(_ADVANCE_JOB_IDS.format(skipped_id_count))
        connection.execute("PRAGMA journal_mode = WAL")
    temporary_path.rename(target)


@contextmanager
def _connect(path: Path, mode: str) -> Iterator[sqlite3.Connection]:
    uri = f"{path.absolute().as_uri()}?mode={mode}"
    try:
        with closing(sqlite3.connect(uri, uri=True, autocommit=True)) as connection:
            yield connection
    except sqlite3.Error as error:
        raise StoreError(f"cannot copy {path}: {error}") from None
