"""Reads, creates and upgrades the schema, on the store's connection or on an application's."""

from msgspec import json

from sendoff.runtime.operations import Operation, Sleep
from sendoff.stores.schema import SchemaVersion, build_sqlite_script
from sendoff.stores.sqlite.session import Session
from sendoff.stores.sqlite.sql import SQL, split_script
from sendoff.stores.transactions import Query, TransactionAdapter

POLL_INTERVAL = 0.005

# The same table as in the migrations. While it has no row, the store does not exist.
CREATE_VERSION_TABLE = (
    "CREATE TABLE IF NOT EXISTS sendoff_schema "
    "(version INTEGER PRIMARY KEY, oldest_code INTEGER NOT NULL)"
)

# Coroutines that share a connection would see each other's incomplete schema.
_busy_connection_ids: set[int] = set()


def read_version(adapter: TransactionAdapter) -> Operation[SchemaVersion | None]:
    """Return the stored schema's version, or None if there is no schema."""
    if not (table_count := (yield Query(adapter, SQL["count_version_tables"], {}))):
        return None
    row = yield Query(adapter, SQL["get_version"], {})
    version = json.decode(row, type=SchemaVersion) if row else None
    if version and table_count > 1:
        version.refusal = yield Query(adapter, SQL["get_refusal"], {})
    return version


def apply_migrations(
    adapter: TransactionAdapter, *, upgrade_existing: bool = True
) -> Operation[SchemaVersion | None]:
    """Apply the missing migrations in the open transaction, and return the previous version."""
    version = yield from read_version(adapter)
    if version is None or upgrade_existing:
        for statement in split_script(build_sqlite_script(version.version if version else 0)):
            yield Query(adapter, statement, {})
    return version


def create_if_missing(adapter: TransactionAdapter) -> Operation[SchemaVersion | None]:
    """Return the stored schema's version. If there is none, create the schema and return None."""
    while id(adapter.connection) in _busy_connection_ids:
        yield Sleep(POLL_INTERVAL)
    _busy_connection_ids.add(id(adapter.connection))
    try:
        yield from _lock_database(adapter)
        return (yield from read_version(adapter)) or (yield from migrate(adapter))
    finally:
        _busy_connection_ids.discard(id(adapter.connection))


def migrate(
    adapter: TransactionAdapter, *, upgrade_existing: bool = False
) -> Operation[SchemaVersion | None]:
    """Run `apply_migrations` atomically on a connection that may be async or in autocommit mode."""
    yield from _lock_database(adapter)
    # Outside a transaction, a savepoint begins one and its release commits it.
    yield Query(adapter, "SAVEPOINT sendoff_migration", {})
    try:
        yield Query(adapter, SQL["acquire_write_lock"], {})
        version = yield from apply_migrations(adapter, upgrade_existing=upgrade_existing)
    except GeneratorExit:
        raise
    except BaseException:
        try:
            yield Query(adapter, "ROLLBACK TO sendoff_migration", {})
            yield Query(adapter, "RELEASE sendoff_migration", {})
        except Exception:
            pass  # An error such as a full disk has rolled back the whole transaction already.
        raise
    yield Query(adapter, "RELEASE sendoff_migration", {})
    return version


def delete_all_rows(session: Session) -> None:
    """Empty every table except the schema version."""
    for table in json.decode(session.execute("list_data_tables")):
        session.connection.execute(f'DELETE FROM "{table}"')


def _lock_database(adapter: TransactionAdapter) -> Operation[None]:
    """Take the write lock before any read, since a transaction that has read cannot wait for it."""
    try:
        yield Query(adapter, SQL["acquire_write_lock"], {})
    except Exception as error:
        if "no such table" not in str(error):
            raise
        yield Query(adapter, CREATE_VERSION_TABLE, {})
