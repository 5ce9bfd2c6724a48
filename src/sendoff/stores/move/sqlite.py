"""The SQLite side of a move."""

import sqlite3
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, override

from sendoff.errors import StoreError
from sendoff.stores.move.endpoint import MoveEndpoint
from sendoff.stores.move.tables import TRANSIENT_TABLES, Row, Table, list_moved_tables
from sendoff.stores.sqlite import debounce
from sendoff.stores.sqlite.connection import FileSessionProvider
from sendoff.stores.sqlite.session import DEFAULT_LOCK_POLICY, Session

_TRIGGER_PREFIX = "sendoff_fence_"


class SqliteEndpoint(MoveEndpoint):
    """The store in the file at `path`."""

    _prefix = "sendoff_"
    _session: Session

    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        self._path = path
        self._provider = FileSessionProvider(path, is_writer=True)

    @override
    def read_rows(self, table: Table, offset: int) -> Generator[Row]:
        query = (
            f"SELECT {', '.join(table.columns)} FROM {self._get_relation(table)} "
            f"ORDER BY {', '.join(table.key_columns)} LIMIT -1 OFFSET {offset}"
        )
        try:
            connection = sqlite3.connect(self._path, timeout=DEFAULT_LOCK_POLICY.timeout)
            with closing(connection):
                yield from connection.execute(query)
        except sqlite3.Error as error:
            raise StoreError(f"cannot read {self.display_name} ({error})") from error

    @override
    def read_last_ids(self) -> dict[str, int]:
        query = "SELECT name, seq FROM sqlite_sequence"
        last_ids = dict(self._run_transaction(lambda: self._execute(query), writes=False))
        return {
            table.name: last_ids.get(self._get_relation(table), 0) for table in list_moved_tables()
        }

    @override
    def close(self) -> None:
        self._provider.close()

    @override
    def _run_transaction[T](self, function: Callable[[], T], *, writes: bool) -> T:
        def call_function(session: Session) -> T:
            self._session = session
            # Besides the fence, this skips the triggers whose effects are copied or rebuilt.
            self._enable_triggers(False)
            return function()

        return (self._provider.write if writes else self._provider.read)(call_function)

    @override
    def _execute(self, sql: str, *parameters: object) -> list[Any]:
        return self._session.connection.execute(sql, parameters).fetchall()

    @override
    def _lock_tables(self) -> None:
        """Do nothing, since a write transaction locks the whole file."""

    @override
    def _has_state_table(self) -> bool:
        return bool(self._execute("SELECT 1 FROM sqlite_schema WHERE name = 'sendoff_move_state'"))

    @override
    def _create_triggers(self, refusal: str) -> None:
        [(literal,)] = self._execute("SELECT quote(?)", refusal)
        for table in self._list_data_tables():
            for operation in "INSERT", "UPDATE", "DELETE":
                self._execute(
                    f"CREATE TRIGGER {_TRIGGER_PREFIX}{operation.lower()}_{table} "
                    f"BEFORE {operation} ON sendoff_{table} "
                    f"BEGIN SELECT RAISE(ABORT, {literal}); END"
                )

    @override
    def _drop_triggers(self) -> None:
        query = "SELECT name FROM sqlite_schema WHERE type = 'trigger' AND name GLOB ?"
        for (name,) in self._execute(query, f"{_TRIGGER_PREFIX}*"):
            self._execute(f"DROP TRIGGER {name}")

    @override
    def _merge_debounced_jobs(self) -> None:
        self._enable_triggers(True)
        while debounce.has_unmerged_jobs(self._session):
            debounce.merge_jobs(self._session, time.time())

    @override
    def _delete_all_rows(self) -> None:
        for table in self._list_data_tables():
            self._execute(f"DELETE FROM sendoff_{table}")

    @override
    def _insert_rows(self, table: Table, rows: Sequence[Row]) -> None:
        self._session.connection.executemany(
            f"INSERT INTO {self._get_relation(table)} ({', '.join(table.columns)}) "
            f"VALUES ({', '.join('?' * len(table.columns))})",
            rows,
        )

    @override
    def _recount_capacity(self) -> None:
        self._execute(
            "UPDATE sendoff_queues SET depth = CASE WHEN capacity IS NOT NULL THEN ("
            "SELECT count(*) FROM sendoff_jobs "
            "WHERE queue = sendoff_queues.name AND state NOT IN ('dead', 'done')) END"
        )

    @override
    def _set_last_ids(self, last_ids: Mapping[str, int]) -> None:
        for name, last_id in last_ids.items():
            table = f"{self._prefix}{name}"
            stored = self._execute(
                "DELETE FROM sqlite_sequence WHERE name = ? RETURNING seq", table
            )
            # A table without AUTOINCREMENT ignores its row.
            if last_id := max([last_id, *(row[0] for row in stored)]):
                self._execute("INSERT INTO sqlite_sequence VALUES (?, ?)", table, last_id)

    def _list_data_tables(self) -> list[str]:
        names = {table.name for table in list_moved_tables()} | TRANSIENT_TABLES
        stored_names = {name for (name,) in self._execute("SELECT name FROM sqlite_schema")}
        return sorted(
            name for name in names - {"schema", "move_state"} if f"sendoff_{name}" in stored_names
        )

    def _enable_triggers(self, is_enabled: bool) -> None:
        self._session.connection.setconfig(sqlite3.SQLITE_DBCONFIG_ENABLE_TRIGGER, is_enabled)
