"""The PostgreSQL store. Its logic is in the PL/pgSQL files of functions/."""

from typing import override

from sendoff.stores.postgres import schema
from sendoff.stores.postgres.admin import PostgresAdmin
from sendoff.stores.postgres.base import ADMIN_TIMEOUT, DEFAULT_TIMEOUT
from sendoff.stores.postgres.claim import PostgresConsumer
from sendoff.stores.postgres.connections import ConnectionSource
from sendoff.stores.postgres.debounce import PostgresDebounce
from sendoff.stores.postgres.enqueue import PostgresProducer
from sendoff.stores.postgres.history import PostgresHistoryStore
from sendoff.stores.postgres.lifecycle import PostgresLifecycle
from sendoff.stores.postgres.messages import PostgresMessageStore
from sendoff.stores.postgres.partitions import PostgresPartitionStore
from sendoff.stores.postgres.schedules import PostgresScheduleStore
from sendoff.stores.postgres.workflows import PostgresWorkflowStore
from sendoff.stores.schema import SchemaVersion

# A store that was moved here keeps the id that it had, which need not be a UUID.
_GET_STORE_ID = """
SELECT coalesce(
    (SELECT value FROM sendoff.metadata WHERE section = 'store' AND key = 'identity'),
    (SELECT identity::text FROM sendoff.schema))"""
_DELETE_ALL_ROWS = b"""
DO $$ DECLARE table_name text; BEGIN
    FOR table_name IN SELECT tablename FROM pg_tables
        WHERE schemaname = 'sendoff' AND tablename NOT IN ('schema', 'test_clock')
    LOOP
        EXECUTE format('DELETE FROM sendoff.%I', table_name);
    END LOOP;
END $$"""
# The row expires, so that the database returns to real time if the test's process is killed. The
# table is never dropped, which would wait for any transaction that the test has left open.
_USE_TEST_CLOCK = b"""
CREATE TABLE IF NOT EXISTS sendoff.test_clock (frozen_at timestamptz, expires_at timestamptz);
CREATE OR REPLACE FUNCTION sendoff.now() RETURNS timestamptz LANGUAGE sql AS $$
    SELECT coalesce(min(frozen_at), clock_timestamp()) FROM sendoff.test_clock
    WHERE expires_at > clock_timestamp() $$"""
_SET_TEST_CLOCK = b"""
WITH deleted AS (DELETE FROM sendoff.test_clock)
INSERT INTO sendoff.test_clock VALUES (to_timestamp($1), clock_timestamp() + interval '10 min')"""
_USE_REAL_CLOCK = b"""
CREATE OR REPLACE FUNCTION sendoff.now() RETURNS timestamptz LANGUAGE sql
AS $$ SELECT clock_timestamp() $$"""


class PostgresStore(
    PostgresProducer,
    PostgresConsumer,
    PostgresMessageStore,
    PostgresDebounce,
    PostgresAdmin,
    PostgresLifecycle,
    PostgresPartitionStore,
    PostgresScheduleStore,
    PostgresHistoryStore,
):
    """Combines the role classes, and implements `SchemaManager` and `StoreClock`."""

    _is_clock_frozen = False

    def __init__(self, connections: ConnectionSource) -> None:
        super().__init__(connections)
        self.workflows = PostgresWorkflowStore(self._call_function, self._call_in_transaction)

    @override
    def get_version(self) -> SchemaVersion | None:
        return schema.read_version(self.connections, DEFAULT_TIMEOUT)

    @override
    def apply_migrations(self) -> None:
        schema.apply_migrations(self.connections, ADMIN_TIMEOUT)

    @override
    def get_store_id(self) -> str:
        self.check_schema()
        return self._select_value(_GET_STORE_ID)

    @override
    def get_instance_id(self) -> str:
        return self._select_value("SELECT sendoff.get_instance_id()")

    @override
    def get_time(self) -> float:
        return float(self._call_function("get_time"))

    @override
    def delete_all_rows(self) -> None:
        self.connections.execute(_DELETE_ALL_ROWS, None, DEFAULT_TIMEOUT)

    @override
    def set_clock(self, now: float | None) -> None:
        if now is None:
            self.connections.execute(_USE_REAL_CLOCK, None, DEFAULT_TIMEOUT)
        else:
            if not self._is_clock_frozen:
                self.connections.execute(_USE_TEST_CLOCK, None, DEFAULT_TIMEOUT)
            self.connections.execute(_SET_TEST_CLOCK, [repr(now).encode()], DEFAULT_TIMEOUT)
        self._is_clock_frozen = now is not None
