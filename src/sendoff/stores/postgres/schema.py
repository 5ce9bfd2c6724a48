"""Checks the PostgreSQL server, and creates and upgrades the schema."""

import logging
from functools import cache

from msgspec import json

from sendoff.errors import ConfigurationError
from sendoff.stores.postgres.connections import ConnectionSource, execute_with_retries
from sendoff.stores.schema import SchemaVersion, build_postgres_script

log = logging.getLogger("sendoff")

MIN_SERVER_VERSION = 15

# Reads the catalog as a table, since name lookups may be cached from before another's commit.
_DESCRIBE_DATABASE = b"""
SELECT json_build_array(
    current_setting('server_version_num')::integer / 10000, current_setting('server_encoding'),
    EXISTS (SELECT FROM pg_tables WHERE schemaname = 'sendoff' AND tablename = 'schema'),
    EXISTS (SELECT FROM pg_tables WHERE schemaname = 'sendoff' AND tablename = 'move_state'))"""
_GET_REFUSAL = b"SELECT refusal FROM sendoff.move_state"
_SHADOWS_OTHER_SCHEMAS = b"""
SELECT current_user = 'sendoff' AND current_schema() = 'sendoff'
    AND cardinality(current_schemas(false)) > 1"""


def read_version(connections: ConnectionSource, timeout: float) -> SchemaVersion | None:
    """Return the stored schema's version, if any. Refuses a server that Sendoff cannot use."""
    server_version, encoding, has_schema, is_fenced = json.decode(
        connections.execute(_DESCRIBE_DATABASE, None, timeout)
    )
    if server_version < MIN_SERVER_VERSION:
        raise ConfigurationError(
            f"{connections.display_name} runs PostgreSQL {server_version}, and Sendoff needs "
            f"{MIN_SERVER_VERSION} or later: upgrade the server"
        )
    if not has_schema:
        return None
    if encoding != "UTF8":
        # An error would make the stored jobs unreachable.
        _warn_about_encoding(connections.display_name, encoding)
    row = connections.execute(b"SELECT to_json(schema) FROM sendoff.schema", None, timeout)
    version = json.decode(row, type=SchemaVersion)
    if is_fenced:
        version.refusal = connections.execute(_GET_REFUSAL, None, timeout).decode()
    return version


def apply_migrations(connections: ConnectionSource, timeout: float) -> None:
    """Apply the missing migrations in one transaction. Concurrent calls run one at a time."""
    execute_with_retries(connections, build_postgres_script().encode(), None, timeout)
    if connections.execute(_SHADOWS_OTHER_SCHEMAS, None, timeout) == b"t":
        log.warning(
            "The schema sendoff comes first in the search_path of the role sendoff, so tables that "
            "the application creates in %s would be placed in it. If it creates any, first run "
            "`ALTER ROLE sendoff SET search_path = public`",
            connections.display_name,
        )


@cache
def _warn_about_encoding(store_name: str, encoding: str) -> None:
    log.warning(
        "%s is encoded as %s, so operations on non-ASCII text can fail. Drain its queues, or "
        "restore a pg_dump of it into a database created with ENCODING 'UTF8'",
        store_name,
        encoding,
    )
