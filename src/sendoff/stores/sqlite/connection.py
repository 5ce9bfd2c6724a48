"""The store's own connections to a SQLite file: opening, waiting for the write lock, and forks."""

import atexit
import os
import random
import sqlite3
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import override
from weakref import WeakSet

from sendoff.errors import StoreError
from sendoff.runtime.forks import ProcessLocal
from sendoff.stores.sqlite.checkpoints import Checkpointer, has_wal_reset_race
from sendoff.stores.sqlite.file_identity import OpenFiles, require_file
from sendoff.stores.sqlite.self_deadlock import SelfDeadlockDetector
from sendoff.stores.sqlite.session import DEFAULT_LOCK_POLICY, LockPolicy, Session, SessionProvider

MIN_SQLITE_VERSION = (3, 38)
SELF_DEADLOCK_TIMEOUT = 5.0
WAL_SIZE_LIMIT = 16 * 1024 * 1024

_REMEDIES = {
    sqlite3.SQLITE_CANTOPEN: ": check that its directory exists and is writable",
    sqlite3.SQLITE_NOTADB: ": check the path in the URL",
    sqlite3.SQLITE_FULL: ": free some disk space",
}


class FileSessionProvider(SessionProvider):
    """One connection to a file, which opens on first use and serves one thread at a time.

    If the file at `path` is replaced, it opens the new one and first passes it to `on_replaced`.
    """

    def __init__(
        self, path: Path, *, is_writer: bool, on_replaced: Callable[[Session], None] | None = None
    ) -> None:
        self._on_replaced = on_replaced
        self._files: OpenFiles | None = None
        self._process_id = os.getpid()
        self._path = path
        self._is_writer = is_writer
        self._lock = threading.Lock()
        self._session: Session | None = None
        self._checkpointer: Checkpointer | None = None
        _providers.add(self)

    @override
    def run[T](
        self, function: Callable[[Session], T], policy: LockPolicy = DEFAULT_LOCK_POLICY
    ) -> T:
        """Retry `function` while the file is locked. SQLite's busy handler sleeps too long."""
        started_at = deadlock_detector = None
        while True:
            try:
                with self._lock:
                    if self._session and self._files and not self._files.are_current():
                        self._files.check_replacement()
                        self._close_session()
                    result = function(self._session or self._open_session())
                    if self._checkpointer:
                        self._checkpointer.checkpoint_if_due()
                    return result
            except sqlite3.Error as error:
                code = getattr(error, "sqlite_errorcode", 0) & 0xFF
                if code not in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL):
                    message = f"cannot use {self._path} ({error}){_REMEDIES.get(code, '')}"
                    raise StoreError(message) from error
            started_at = started_at or time.monotonic()
            elapsed = time.monotonic() - started_at
            if elapsed > SELF_DEADLOCK_TIMEOUT / 10:
                deadlock_detector = deadlock_detector or SelfDeadlockDetector(self._path)
                deadlock_detector.check_progress(elapsed, SELF_DEADLOCK_TIMEOUT)
            if elapsed > policy.timeout:
                raise StoreError(
                    f"another connection has kept {self._path} locked for {policy.timeout:g} s: "
                    "keep write transactions short"
                )
            time.sleep(random.random() * max(policy.retry_interval, elapsed / 100))

    @override
    def close(self) -> None:
        with self._lock:
            self._close_session()

    def _close_session(self) -> None:
        if self._session and self._files:
            if self._process_id != os.getpid() or not self._files.are_current():
                # The checkpoint would write to, and then delete, files that it has no lock on.
                self._session.connection.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE)
            self._session.connection.close()
        self._session = None

    def _open_session(self) -> Session:
        if sqlite3.sqlite_version_info < MIN_SQLITE_VERSION:
            raise StoreError(
                f"this Python has SQLite {sqlite3.sqlite_version}: Sendoff needs 3.38 or later"
            )
        if self._path in _close_inherited_once():
            raise StoreError(
                f"this process was forked, without Python's at-fork hooks, while another thread "
                f"was using {self._path}, so it cannot lock the file: start threads and workers "
                "after the fork, or run uWSGI with --lazy-apps"
            )
        is_replaced = self._files and self._files.database_id != require_file(str(self._path))
        connection = sqlite3.connect(
            self._path, timeout=0, autocommit=True, check_same_thread=False
        )
        try:
            if self._is_writer:
                connection.execute("PRAGMA journal_mode = WAL").close()
            connection.execute("PRAGMA synchronous = FULL")
            connection.execute(f"PRAGMA journal_size_limit = {WAL_SIZE_LIMIT}")
            connection.execute("PRAGMA temp_store = MEMORY")
            if self._is_writer and has_wal_reset_race(sqlite3.sqlite_version_info):
                self._checkpointer = Checkpointer(connection, self._path)
            # The first read opens the write-ahead log.
            connection.execute("PRAGMA schema_version").close()
            [[journal_mode]] = connection.execute("PRAGMA journal_mode")
            files = OpenFiles(self._path, has_wal=journal_mode == "wal")
            session = Session(connection)
            if is_replaced and self._on_replaced:
                self._on_replaced(session)
        except BaseException:
            connection.close()
            raise
        self._files, self._session = files, session
        return session


# A child would inherit SQLite's record of the parent's file locks, but not the locks, and could
# lose writes. So connections are closed before a fork, or else before the child opens its own.
_providers: WeakSet[FileSessionProvider] = WeakSet()
_locked_for_fork: list[FileSessionProvider] = []
_fork_lock = ProcessLocal[threading.Lock]()
_unusable_paths = ProcessLocal[dict[Path, FileSessionProvider]]()


def _close_inherited_once() -> dict[Path, FileSessionProvider]:
    return _unusable_paths.get(_close_inherited)


def _close_inherited() -> dict[Path, FileSessionProvider]:
    """Close the connections of a parent process. Returns the providers that were busy, by path."""
    busy_providers = {}
    for provider in list(_providers):
        if provider._process_id == os.getpid():
            continue
        if provider._lock.locked():
            # Closing it would roll back the parent's transaction in the shared WAL index.
            busy_providers[provider._path] = provider
            _providers.discard(provider)
        else:
            provider._close_session()
            provider._process_id = os.getpid()
    return busy_providers


def _lock_before_fork() -> None:
    _close_inherited_once()
    _fork_lock.get(threading.Lock).acquire()
    for provider in list(_providers):
        provider._lock.acquire()
        _locked_for_fork.append(provider)
        provider._close_session()


def _unlock_providers() -> None:
    while _locked_for_fork:
        provider = _locked_for_fork.pop()
        provider._process_id = os.getpid()
        provider._lock.release()


def _unlock_in_parent() -> None:
    _unlock_providers()
    _fork_lock.get(threading.Lock).release()


os.register_at_fork(
    before=_lock_before_fork, after_in_parent=_unlock_in_parent, after_in_child=_unlock_providers
)
atexit.register(_close_inherited_once)
