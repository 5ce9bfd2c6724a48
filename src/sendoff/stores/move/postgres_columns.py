"""Converts PostgreSQL's columns to and from the row format of a move."""

from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta
from math import floor
from typing import Any

from msgspec import json

from sendoff.errors import SchemaError
from sendoff.stores.move.tables import Table

# The tables that may have several rows for a key, since transactions must not wait for each other.
GROUPED_RELATIONS = {
    "task_queues": "SELECT task, queue, sum(shed)::bigint AS shed FROM sendoff.task_queues "
    "GROUP BY task, queue",
    "attachment_gc_queue": "SELECT DISTINCT attachment_prefix FROM sendoff.attachment_gc_queue",
}

_IDEMPOTENCY_ENTRY = "FROM sendoff.idempotency_keys WHERE job = jobs.id ORDER BY key LIMIT 1"
# The expression for each column that only SQLite has.
DERIVED_COLUMNS = {
    ("jobs", "size"): "length(payload)",
    ("jobs", "idempotency_key"): f"(SELECT key {_IDEMPOTENCY_ENTRY})",
    (
        "jobs",
        "aliases",
    ): "(SELECT json_agg(entry.task)::text "
    "FROM sendoff.idempotency_keys AS entry WHERE entry.job = jobs.id AND entry.task <> jobs.task)",
    # Only the insert trigger reads it.
    ("jobs", "idempotent_until"): "NULL",
    ("queues", "settings"): "jsonb_strip_nulls("
    "to_jsonb(queues) - ARRAY['name', 'tokens', 'tokens_updated_at'])::text",
    ("queues", "declared_at"): "0",
    # The target counts it.
    ("queues", "depth"): "NULL",
    ("debounced_jobs", "has_changed"): "0",
}
# The columns that only PostgreSQL has, and whose default is right for rows in order of key.
DEFAULTED_COLUMNS = {("debounced_jobs", "ordinal")}

_EPOCH = datetime.fromtimestamp(0, UTC)
_MAX_TIMESTAMP = datetime(9999, 1, 1, tzinfo=UTC).timestamp()


def build_select_list(table: Table, types: Mapping[str, str]) -> str:
    """Return the expressions that read `table.columns`. `types` has each stored column's type."""
    return ", ".join(
        DERIVED_COLUMNS.get((table.name, column)) or _build_read_expression(column, types[column])
        for column in table.columns
    )


def check_columns(table: Table, types: Mapping[str, str], store_name: str) -> None:
    """Raise SchemaError if a column of `table` exists on one engine and has no rule here."""
    declared = {*DERIVED_COLUMNS, *DEFAULTED_COLUMNS}
    # The other columns of queues are the members of `settings`.
    stored = set(types) & set(table.columns) if table.name == "queues" else set(types)
    for column in sorted(stored ^ set(table.columns)):
        if (table.name, column) not in declared:
            raise SchemaError(
                f"sendoff.{table.name}.{column} of {store_name} is missing or is not part of this "
                "release's schema, so the table cannot be moved: restore its original columns"
            )


def get_encoder(type_name: str) -> Callable[[Any], object] | None:
    """Return the function that prepares a non-null value for COPY, or None if it needs none."""
    if type_name == "timestamptz":
        return _encode_timestamp
    return json.decode if type_name.startswith("_") else None


def _encode_timestamp(timestamp: float) -> datetime:
    # A job's uid includes its creation time, which SQLite's claim rounds in the same way.
    return _EPOCH + timedelta(microseconds=floor(min(timestamp, _MAX_TIMESTAMP) * 1e6 + 0.5))


def _build_read_expression(column: str, type_name: str) -> str:
    column = f'"{column}"'
    if type_name == "timestamptz":
        return f"date_part('epoch', {column})"
    if type_name == "bool":
        return f"{column}::integer"
    if type_name.startswith("_"):  # An array.
        return f"to_json({column})::text"
    is_native = type_name in ("int2", "int4", "int8", "float8", "text", "bytea")
    return column if is_native else f"{column}::text"
