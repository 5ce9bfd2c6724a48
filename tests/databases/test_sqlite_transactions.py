"""Sendoff's statements inside the application's SQLite transactions."""

import asyncio
import sqlite3
from contextlib import closing
from importlib.resources import files

import pytest
from sqlalchemy import NullPool, create_engine, text
from sqlalchemy.ext.asyncio import create_async_engine

import sendoff
from sendoff.runtime.operations import run_operation
from sendoff.stores.sqlite import schema
from sendoff.stores.transactions import adapt_transaction
from tests.transactions.drivers import DRIVERS, get_connect_target, resolve_awaitable

pytestmark = pytest.mark.stores("sqlite")

SQLITE_DRIVERS = [name for name, driver in DRIVERS.items() if driver.store == "sqlite"]


@pytest.fixture
def connection(url):
    with closing(
        sqlite3.connect(get_connect_target(url), autocommit=True, timeout=0)
    ) as connection:
        connection.execute("CREATE TABLE users (name text)")
        yield connection


def is_locked(connection):
    try:
        connection.executescript("BEGIN IMMEDIATE; COMMIT")
    except sqlite3.OperationalError:
        return True
    return False


@pytest.mark.parametrize("driver", SQLITE_DRIVERS)
def test_enqueue_preserves_last_insert_rowid(app, url, record_call, connection, driver):
    async def enqueue_jobs():
        async with DRIVERS[driver].connect(url) as tx:
            for options in ({}, {}, {"idempotency_key": "key"}, {"order_key": "key"}):
                await tx.add_user("ada")
                await tx.enqueue(record_call, 1, **options)
                query = "UPDATE users SET name = last_insert_rowid() WHERE name = 'ada'"
                await resolve_awaitable(tx.connection.execute(tx.build_statement(query)))
            await tx.commit()

    connection.execute("INSERT INTO users (rowid, name) VALUES (500, '500')")
    asyncio.run(enqueue_jobs())
    rows = connection.execute("SELECT rowid, name FROM users").fetchall()
    assert rows == [(rowid, str(rowid)) for rowid in range(500, 505)]
    assert len(app.jobs()) == 4


def test_complete_preserves_last_insert_rowid(app, url, connection):
    @app.task(name="sign_up", keep=60)
    def sign_up() -> None:
        with closing(sqlite3.connect(get_connect_target(url))) as tx, tx:
            tx.execute("INSERT INTO users (rowid) VALUES (500)")
            sendoff.current().complete(tx=tx)
            tx.execute("UPDATE users SET name = last_insert_rowid()")

    sign_up.using(order_key="key").enqueue()
    app.drain()
    assert connection.execute("SELECT name FROM users").fetchall() == [("500",)]


@pytest.mark.parametrize("error", [sqlite3.OperationalError, KeyboardInterrupt])
def test_interrupted_creation_leaves_no_partial_schema(
    app, record_call, connection, monkeypatch, error
):
    def interrupt_statement(statement):
        if "CREATE TRIGGER" in statement:
            raise error
        return statement

    split_script = schema.split_script
    with monkeypatch.context() as patch:
        patch.setattr(
            schema, "split_script", lambda script: map(interrupt_statement, split_script(script))
        )
        with pytest.raises(error):
            record_call.using(tx=connection).enqueue(1)
    assert not connection.in_transaction
    assert not connection.execute("SELECT * FROM sqlite_schema WHERE name GLOB '*jobs*'").fetchall()
    record_call.using(tx=connection).enqueue(2)
    assert [job.payload for job in app.jobs()] == ['{"value":2}']


def test_schema_is_created_while_a_cursor_is_open(app, record_call, connection):
    connection.execute("INSERT INTO users VALUES ('ada'), ('bob'), ('cy')")
    connection.execute("BEGIN")
    for (name,) in connection.execute("SELECT name FROM users"):
        record_call.using(tx=connection).enqueue(name)
    connection.execute("COMMIT")
    assert len(app.jobs()) == 3


@pytest.mark.parametrize("legacy_alter_table", ["ON", "OFF"])
def test_upgrade_ignores_invalid_views_and_never_reuses_ids(
    record_call, connection, legacy_alter_table
):
    connection.executescript(
        files("sendoff.stores.sqlite").joinpath("migrations/0001_initial.sql").read_text()
    )
    connection.execute("INSERT INTO sqlite_sequence VALUES ('sendoff_jobs', 41)")
    connection.execute("CREATE VIEW invalid_view AS SELECT * FROM missing_table")
    connection.execute(f"PRAGMA legacy_alter_table = {legacy_alter_table}")
    run_operation(schema.migrate(adapt_transaction(connection), upgrade_existing=True))
    assert record_call.enqueue(1).id == 42


def test_coroutines_that_share_a_connection_create_the_schema_once(app, url, record_call):
    async def enqueue_jobs():
        async with DRIVERS["aiosqlite"].connect(url) as tx:
            await asyncio.gather(*(tx.enqueue(record_call, index) for index in range(5)))
            await tx.commit()

    asyncio.run(enqueue_jobs())
    assert len(app.jobs()) == 5


@pytest.mark.parametrize("connect_args", [{}, {"autocommit": False}])
def test_configured_engine_locks_before_its_first_read(
    app, url, record_call, connection, connect_args
):
    app.status()
    engine = create_engine(url, poolclass=NullPool, connect_args=connect_args)
    assert sendoff.configure_sqlite(sendoff.configure_sqlite(engine)) is engine
    with engine.connect() as tx:
        for end_transaction in (tx.rollback, tx.commit):
            tx.execute(text("SELECT * FROM users"))
            assert is_locked(connection)
            record_call.using(tx=tx).enqueue(1)
            end_transaction()
            assert not is_locked(connection)
    assert len(app.jobs()) == 1


def test_configured_async_engine_locks_except_in_autocommit_mode(url, connection):
    async def read_users(**options):
        engine = create_async_engine(url.replace("://", "+aiosqlite://"), **options)
        async with sendoff.configure_sqlite(engine).begin() as tx:
            await tx.execute(text("SELECT * FROM users"))
            was_locked = is_locked(connection)
        await engine.dispose()
        return was_locked

    assert asyncio.run(read_users())
    assert not asyncio.run(read_users(isolation_level="AUTOCOMMIT"))


@pytest.mark.parametrize("driver", ["sqlite3", "sqlite3-pep249", "aiosqlite"])
def test_configured_connection_writes_after_a_read_and_a_commit(
    app, url, record_call, connection, driver
):
    async def sign_up():
        async with DRIVERS[driver].connect(url) as tx:
            sendoff.configure_sqlite(tx.connection)
            cursor = await resolve_awaitable(tx.connection.execute("SELECT * FROM users"))
            await resolve_awaitable(cursor.fetchall())
            record_call.enqueue("concurrent")
            await tx.add_user("ada")
            await tx.enqueue(record_call, "rolled back")
            with pytest.raises(sendoff.ConfigurationError, match="open transaction"):
                sendoff.configure_sqlite(tx.connection)
            await tx.rollback()

    app.status()
    asyncio.run(sign_up())
    assert [job.payload for job in app.jobs()] == ['{"value":"concurrent"}']


def test_configure_sqlite_refuses_other_objects(url):
    with pytest.raises(sendoff.ConfigurationError, match=r"got a builtins\.str"):
        sendoff.configure_sqlite(url)


def test_connection_with_deferred_transactions_gets_one_warning(url, record_call, caplog):
    with closing(sqlite3.connect(get_connect_target(url), autocommit=False)) as tx:
        record_call.using(tx=tx).enqueue(1)
        record_call.using(tx=tx).enqueue(2)
    assert caplog.text.count("sendoff.configure_sqlite") == 1
