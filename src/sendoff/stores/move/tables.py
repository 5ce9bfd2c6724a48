"""The tables that a move copies. Rows use the columns and encodings of SQLite's schema."""

import sqlite3
from contextlib import closing
from functools import cache
from typing import Any, NamedTuple

from sendoff.stores.schema import build_sqlite_script

type Row = tuple[Any, ...]

# A move copies every table except these.
TRANSIENT_TABLES = frozenset(
    {
        # They describe the database, not its contents.
        "schema",
        "move_state",
        "last_rowid",
        "test_clock",
        # They are empty or obsolete once no worker is registered.
        "workers",
        "claims",
        "leases",
        "key_leases",
        "cancellation_requests",
        # The source consumes these before it is frozen.
        "debounce_events",
        # The target derives these from its jobs.
        "pending_keys",
        "pending_group_keys",
        "capacity_permits",
    }
)


class Table(NamedTuple):
    """A table's name without its prefix, its columns, and those of its primary key."""

    name: str
    columns: tuple[str, ...]
    key_columns: tuple[str, ...]


@cache
def list_moved_tables() -> list[Table]:
    """Return the tables of the current schema that are not transient."""
    # The source's own catalog could include tables of the application that have the same prefix.
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.executescript(build_sqlite_script(after=0))
        names = connection.execute(
            "SELECT substr(name, length('sendoff_') + 1) FROM sqlite_schema "
            "WHERE type = 'table' AND name GLOB 'sendoff_*' ORDER BY name"
        ).fetchall()
        return [
            _describe_table(connection, name) for (name,) in names if name not in TRANSIENT_TABLES
        ]


def _describe_table(connection: sqlite3.Connection, name: str) -> Table:
    # table_info omits generated columns. `pk` is a column's position in the key, or 0.
    query = "SELECT pk, name FROM pragma_table_info(?)"
    columns = connection.execute(query, [f"sendoff_{name}"]).fetchall()
    key_columns = tuple(column for position, column in sorted(columns) if position)
    return Table(name, tuple(column for _, column in columns), key_columns)
