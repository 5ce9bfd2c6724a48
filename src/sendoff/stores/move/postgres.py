"""The PostgreSQL side of a move. It streams rows, which the store's own connections cannot."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any, override

import psycopg
from msgspec import json
from psycopg.sql import quote

from sendoff.errors import StoreError
from sendoff.stores.move import postgres_columns
from sendoff.stores.move.endpoint import MoveEndpoint
from sendoff.stores.move.tables import Row, Table, list_moved_tables
from sendoff.stores.postgres.connections import DEFAULT_PARAMETERS
from sendoff.stores.postgres.debounce import get_merge_limits
from sendoff.stores.postgres.libpq import summarize_error
from sendoff.stores.postgres.url import parse_url
from sendoff.stores.schema import read_postgres_lock_script

_BEGIN = """
SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
SET LOCAL statement_timeout = 0; SET LOCAL idle_in_transaction_session_timeout = 0;
SET LOCAL extra_float_digits = 3; SET LOCAL jit = off"""
_BEGIN_WRITE = """
SET LOCAL synchronous_commit = on; SET LOCAL sendoff.is_moving = on;
SELECT pg_advisory_xact_lock(sendoff.get_lock_key('move', ''))"""
_CREATE_FENCE_FUNCTION = """
CREATE FUNCTION sendoff.refuse_write() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('sendoff.is_moving', true) IS DISTINCT FROM 'on' THEN
        RAISE object_not_in_prerequisite_state USING MESSAGE = TG_ARGV[0];
    END IF;
    RETURN NULL;
END $$"""
_LIST_DATA_TABLES = """
SELECT format('sendoff.%I', tablename) FROM pg_tables
WHERE schemaname = 'sendoff' AND tablename NOT IN ('schema', 'move_state', 'test_clock')"""
_LIST_COLUMN_TYPES = """
SELECT attname, typname FROM pg_attribute JOIN pg_type ON pg_type.oid = atttypid
WHERE attrelid = to_regclass(?) AND attnum > 0 AND NOT attisdropped"""
_LIST_SEQUENCES = """
SELECT relname, attname, pg_get_serial_sequence(attrelid::regclass::text, attname)
FROM pg_attribute JOIN pg_class ON pg_class.oid = attrelid
WHERE relnamespace = 'sendoff'::regnamespace AND relkind = 'r' AND attidentity <> ''"""


class PostgresEndpoint(MoveEndpoint):
    """The store in the database at `url`."""

    _prefix = "sendoff."

    def __init__(self, url: str, display_name: str) -> None:
        super().__init__(display_name)
        parameters: dict[str, Any] = DEFAULT_PARAMETERS | parse_url(url)
        parameters = {"target_session_attrs": "read-write", **parameters, "client_encoding": "UTF8"}
        with self._translate_errors():
            # Without prepared statements, it also works through a transaction pooler.
            self._connection = psycopg.connect(
                **parameters, autocommit=True, prepare_threshold=None
            )
        self._column_types: dict[str, dict[str, str]] = {}

    @override
    def read_rows(self, table: Table, offset: int) -> Generator[Row]:
        with self._open_transaction(writes=False):
            select_list = postgres_columns.build_select_list(table, self._get_column_types(table))
            key = ", ".join(f'{table.name}."{column}"' for column in table.key_columns)
            query = (
                f"SELECT {select_list} FROM {self._get_relation(table)} "
                f"ORDER BY {key} OFFSET {offset}"
            )
            with closing(self._connection.cursor().stream(query.encode())) as rows:  # type: ignore[type-var]
                yield from rows

    @override
    def count_rows(self, table: Table) -> int:
        self._run_transaction(lambda: self._get_column_types(table), writes=False)
        return super().count_rows(table)

    @override
    def read_last_ids(self) -> dict[str, int]:
        with self._open_transaction(writes=False):
            return {
                table: self._execute("SELECT coalesce(pg_sequence_last_value(?), 0)", sequence)[0][
                    0
                ]
                for table, _, sequence in self._list_sequences()
            }

    @override
    def close(self) -> None:
        self._connection.close()

    @override
    def _get_relation(self, table: Table) -> str:
        if query := postgres_columns.GROUPED_RELATIONS.get(table.name):
            return f"({query}) AS {table.name}"
        return super()._get_relation(table)

    @override
    def _run_transaction[T](self, function: Callable[[], T], *, writes: bool) -> T:
        with self._open_transaction(writes=writes):
            return function()

    @override
    def _execute(self, sql: str, *parameters: object) -> list[Any]:
        query = sql.replace("?", "%s") if parameters else sql
        cursor = self._connection.execute(query.encode(), parameters or None)
        return cursor.fetchall() if cursor.description else []

    @override
    def _lock_tables(self) -> None:
        self._execute(read_postgres_lock_script())

    @override
    def _has_state_table(self) -> bool:
        query = "SELECT 1 FROM pg_tables WHERE schemaname = 'sendoff' AND tablename = 'move_state'"
        return bool(self._execute(query))

    @override
    def _create_triggers(self, refusal: str) -> None:
        # The application's role may have been granted only the tables that existed before.
        self._execute("GRANT SELECT ON sendoff.move_state TO PUBLIC")
        self._execute(_CREATE_FENCE_FUNCTION)
        for (table,) in self._execute(_LIST_DATA_TABLES):
            self._execute(
                f"CREATE TRIGGER fence BEFORE INSERT OR UPDATE OR DELETE ON {table} "
                f"EXECUTE FUNCTION sendoff.refuse_write({quote(refusal, self._connection)})"
            )

    @override
    def _drop_triggers(self) -> None:
        self._execute("DROP FUNCTION IF EXISTS sendoff.refuse_write() CASCADE")

    @override
    def _merge_debounced_jobs(self) -> None:
        query = "SELECT sendoff.dispatch_operation('merge_debounced_jobs', ?::json)"
        while self._has_rows("debounce_events"):
            self._execute(query, json.encode(get_merge_limits()).decode())

    @override
    def _delete_all_rows(self) -> None:
        self._execute(f"TRUNCATE {', '.join(name for (name,) in self._execute(_LIST_DATA_TABLES))}")

    @override
    def _insert_rows(self, table: Table, rows: Sequence[Row]) -> None:
        types = self._get_column_types(table)
        if table.name == "queues":
            for row in rows:
                self._insert_queue(dict(zip(table.columns, row, strict=True)))
            return
        columns = {
            name: _encode_column(values, types[name])
            for name, values in zip(table.columns, zip(*rows, strict=True), strict=True)
            if name in types
        }
        column_list = ", ".join(f'"{name}"' for name in columns)
        statement = f"COPY sendoff.{table.name} ({column_list}) FROM STDIN"
        with self._connection.cursor().copy(statement.encode()) as copy:
            for row in zip(*columns.values(), strict=True):
                copy.write_row(row)

    @override
    def _recount_capacity(self) -> None:
        self._execute(
            "SELECT sendoff.reset_permits(name, capacity) FROM sendoff.queues "
            "WHERE capacity IS NOT NULL"
        )

    @override
    def _set_last_ids(self, last_ids: Mapping[str, int]) -> None:
        for table, column, sequence in self._list_sequences():
            self._execute(
                "SELECT setval(?, last_id) FROM ("
                f'SELECT greatest(max("{column}"), ?, pg_sequence_last_value(?)) '
                f"FROM sendoff.{table}) AS bound (last_id) WHERE last_id > 0",
                sequence,
                last_ids.get(table, 0),
                sequence,
            )

    def _insert_queue(self, row: dict[str, Any]) -> None:
        request = json.decode(row["settings"]) | {"name": row["name"]}
        self._execute("SELECT sendoff.upsert_queue(?::json)", json.encode(request).decode())
        self._execute(
            "UPDATE sendoff.queues SET tokens = ?, tokens_updated_at = to_timestamp(?) "
            "WHERE name = ?",
            row["tokens"],
            row["tokens_updated_at"],
            row["name"],
        )

    def _list_sequences(self) -> list[Any]:
        """Return the table, the column and the sequence of each identity column that is moved."""
        names = {table.name for table in list_moved_tables()}
        return [row for row in self._execute(_LIST_SEQUENCES) if row[0] in names]

    def _get_column_types(self, table: Table) -> dict[str, str]:
        if table.name not in self._column_types:
            types = dict(self._execute(_LIST_COLUMN_TYPES, f"sendoff.{table.name}"))
            postgres_columns.check_columns(table, types, self.display_name)
            self._column_types[table.name] = types
        return self._column_types[table.name]

    @contextmanager
    def _open_transaction(self, *, writes: bool) -> Iterator[None]:
        with self._translate_errors(), self._connection.transaction():
            self._execute(f"{_BEGIN};{_BEGIN_WRITE}" if writes else _BEGIN)
            yield

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            raise StoreError(f"cannot use {self.display_name} ({summarize_error(error)})") from None


def _encode_column(values: Sequence[Any], type_name: str) -> Sequence[object]:
    if encode := postgres_columns.get_encoder(type_name):
        return [None if value is None else encode(value) for value in values]
    return values
