"""Migrating a PostgreSQL store while other transactions use it."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest

import sendoff
from sendoff.stores import schema
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("postgres")

NEXT_MIGRATION = """
ALTER TABLE sendoff.jobs ADD COLUMN extra integer;
ALTER TABLE sendoff.claims ADD COLUMN extra integer;
ALTER TABLE sendoff.queues ADD COLUMN extra integer;
UPDATE sendoff.schema SET version = version + 1;
"""
IS_MIGRATION_WAITING = """
SELECT EXISTS (SELECT FROM pg_locks WHERE mode = 'AccessExclusiveLock' AND NOT granted
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database()))"""


@pytest.fixture
def migrate(app, url, monkeypatch):
    """Upgrades the store to a future version, and returns the stored version."""
    app.status()
    read_scripts = schema._read_scripts

    def migrate():
        with monkeypatch.context() as patch:
            patch.setattr(schema, "SCHEMA_VERSION", schema.SCHEMA_VERSION + 1)
            patch.setattr(
                schema,
                "_read_scripts",
                lambda name: read_scripts(name) + [NEXT_MIGRATION] * name.endswith("migrations"),
            )
            script = schema.build_postgres_script()
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute(script)
        return app._producer.store.get_version().version

    return migrate


@pytest.mark.parametrize("tables", [("queues", "jobs"), ("jobs", "queues"), ("claims", "jobs")])
def test_migration_does_not_deadlock_in_any_lock_order(migrate, url, admin, tables):
    with ThreadPoolExecutor() as executor:
        with psycopg.connect(url, options="-c deadlock_timeout=10ms") as connection:
            connection.execute(f"SELECT FROM sendoff.{tables[0]}")
            migration = executor.submit(migrate)
            wait_until(lambda: admin.execute(IS_MIGRATION_WAITING).fetchone()[0])
            connection.execute(f"SELECT FROM sendoff.{tables[1]}")
        assert migration.result() == schema.SCHEMA_VERSION + 1


def test_migration_completes_with_a_busy_worker(migrate, app, record_call, calls, postgres):
    app.queue("default", capacity=100_000)
    deadlock_count = postgres.log().count("deadlock detected")
    job_count = 0
    with app.worker(), ThreadPoolExecutor() as executor:
        migration = executor.submit(migrate)
        while not migration.done():
            job_count += len(
                app.enqueue_many([record_call.job(0), record_call.using(order_key="key").job(0)])
            )
        assert migration.result() == schema.SCHEMA_VERSION + 1
        wait_until(lambda: len(calls) >= job_count)
    assert len(calls) == job_count
    assert postgres.log().count("deadlock detected") == deadlock_count


def test_migration_times_out_on_a_table_that_stays_in_use(app, url, migrate, monkeypatch):
    build_script = schema.build_postgres_script
    monkeypatch.setattr(
        schema,
        "build_postgres_script",
        lambda: build_script().replace("'2 min'", "'0'").replace("1500ms", "1"),
    )
    with closing(psycopg.connect(url)) as connection:
        connection.execute("SELECT FROM sendoff.queues")
        with pytest.raises(psycopg.Error, match=r"sendoff\.\w+ stayed in use"):
            migrate()
    with closing(sendoff.App(url)) as other_app:
        assert other_app._producer.store.get_version().version == schema.SCHEMA_VERSION


@pytest.mark.parametrize(
    "message", ["could not open relation with OID 1", "cache lookup failed for type 1"]
)
def test_enqueue_is_retried_after_a_dropped_object_error(app, url, record_call, message):
    record_call.enqueue(0)
    with psycopg.connect(url) as connection:
        connection.execute(f"""
            CREATE SEQUENCE insert_count;
            CREATE FUNCTION fail_first_insert() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                IF nextval('insert_count') = 1 THEN
                    RAISE internal_error USING MESSAGE = '{message}';
                END IF;
                RETURN new;
            END $$;
            CREATE TRIGGER fail_first_insert BEFORE INSERT ON sendoff.jobs
            FOR EACH ROW EXECUTE FUNCTION fail_first_insert()""")
    assert record_call.enqueue(1).admission == "accepted"
    assert len(app.jobs()) == 2
