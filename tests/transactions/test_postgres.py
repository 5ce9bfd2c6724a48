"""Enqueueing in the application's PostgreSQL transaction: settings, locks and isolation."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from psycopg.rows import dict_row
from sqlalchemy import NullPool, create_engine
from sqlalchemy.orm import Session, scoped_session, sessionmaker

import sendoff
from tests.support.waiting import wait_until
from tests.transactions.drivers import DRIVERS

pytestmark = pytest.mark.stores("postgres")


@pytest.fixture
def engine(url):
    return create_engine(url.replace("://", "+psycopg://"), poolclass=NullPool)


def test_open_transaction_blocks_no_other_job_and_its_job_runs_later(app, url, welcome, calls):
    with app.worker():
        with psycopg.connect(url) as connection:
            welcome.using(tx=connection).enqueue("slow")
            app.enqueue_many([welcome.job("quick")] * 200)
            wait_until(lambda: calls == ["quick"] * 200)
        wait_until(lambda: calls[200:] == ["slow"])


def test_key_lock_timeout_leaves_the_transaction_usable(app, url, welcome, users):
    keyed_task = welcome.using(idempotency_key="key", block_for=0)
    with psycopg.connect(url) as holder, psycopg.connect(url) as waiter:
        keyed_task.using(tx=holder).enqueue("first")
        waiter.execute("SET deadlock_timeout = '20ms'; INSERT INTO users VALUES ('ada')")
        with pytest.raises(sendoff.TransactionError, match="idempotency key"):
            keyed_task.using(tx=waiter).enqueue("second")
    assert (users(), len(app.jobs())) == (["ada"], 1)


def test_deadlock_over_keys_aborts_neither_transaction(app, url, welcome, users):
    def enqueue_and_commit(connection, key):
        with connection:
            try:
                welcome.using(tx=connection, idempotency_key=key).enqueue(key)
            except sendoff.TransactionError:
                key += " refused"
            connection.execute("INSERT INTO users VALUES (%s)", [key])

    connections = [psycopg.connect(url, options="-c deadlock_timeout=100") for _ in "ab"]
    for connection, key in zip(connections, "ab", strict=True):
        welcome.using(tx=connection, idempotency_key=key).enqueue(key)
    with ThreadPoolExecutor() as pool:
        list(pool.map(enqueue_and_commit, connections, "ba"))
    assert users() in (["a refused", "b"], ["a", "b refused"], ["a refused", "b refused"])
    assert len(app.jobs()) == 2


@pytest.mark.parametrize("driver", ["psycopg-async", "asyncpg", "sqlalchemy-session-asyncpg"])
def test_cancelled_aenqueue_leaves_the_transaction_usable(app, url, welcome, users, driver):
    async def sign_up():
        async with DRIVERS[driver].connect(url) as tx:
            await tx.enqueue(welcome, "first")
            # The holder's key keeps the statement on the server until it has been cancelled.
            enqueue_task = asyncio.create_task(tx.enqueue(keyed_task, "cancelled"))
            await asyncio.to_thread(wait_until, lambda: holder.execute(select_waiters).fetchone())
            enqueue_task.cancel()
            await asyncio.to_thread(holder.rollback)
            with pytest.raises(asyncio.CancelledError):
                await enqueue_task
            await tx.add_user("ada")
            await tx.commit()

    keyed_task = welcome.using(idempotency_key="key")
    select_waiters = "SELECT 1 FROM pg_locks WHERE NOT granted"
    with psycopg.connect(url) as holder:
        keyed_task.using(tx=holder).enqueue("holds the key")
        asyncio.run(sign_up())
    assert (users(), app.jobs()[0].payload) == (["ada"], '{"user":"first"}')


def test_serialization_failure_propagates(app, url, welcome):
    keyed_task = welcome.using(idempotency_key="key")
    app.status()
    with psycopg.connect(url) as connection:
        connection.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        keyed_task.enqueue("committed after the snapshot")
        with pytest.raises(psycopg.errors.SerializationFailure):
            keyed_task.using(tx=connection).enqueue("second")


def test_enqueue_leaves_session_settings_unchanged(app, url, welcome):
    app.queue("default", capacity=10)
    with psycopg.connect(url) as connection:
        connection.execute("SET LOCAL lock_timeout = '7s'")
        initial_settings = set(connection.execute("SHOW ALL"))
        welcome.using(tx=connection, idempotency_key="key").enqueue("first")
        welcome.using(tx=connection).enqueue("second")
        assert set(connection.execute("SHOW ALL")) >= initial_settings


@pytest.mark.parametrize(
    "options",
    [
        {"row_factory": dict_row, "cursor_factory": psycopg.RawCursor},
        {"options": "-c search_path= -c timezone=Asia/Kathmandu -c datestyle=German"},
        {"options": "-c extra_float_digits=0"},
        {"options": "-c default_transaction_isolation=serializable"},
        {"autocommit": True},
    ],
    ids=["factories", "locale", "float digits", "serializable", "autocommit"],
)
def test_enqueue_works_with_any_connection_settings(app, url, welcome, calls, options):
    with psycopg.connect(url, **options) as connection:
        welcome.using(tx=connection, expires=3600).enqueue("é")
        welcome.using(tx=connection).enqueue("é")
    app.drain()
    assert calls == ["é", "é"]


def test_rolling_back_a_nested_transaction_drops_only_its_jobs(app, engine, welcome, calls):
    with Session(engine) as session, session.begin():
        welcome.using(tx=session).enqueue("outer")
        with session.begin_nested() as nested:
            welcome.using(tx=session).enqueue("inner")
            nested.rollback()
    app.drain()
    assert calls == ["outer"]


def test_scoped_session_resolves_to_the_current_session(app, engine, welcome, calls):
    session = scoped_session(sessionmaker(engine))
    for user, end_transaction in [("gone", session.rollback), ("kept", session.commit)]:
        welcome.using(tx=session).enqueue(user)
        end_transaction()
        session.remove()
    app.drain()
    assert calls == ["kept"]


def test_unsupported_tx_is_rejected_with_its_type_name(app, url, engine, welcome):
    with psycopg.connect(url) as connection:
        for tx in (engine, connection.cursor(), url, False):
            with pytest.raises(sendoff.TransactionError, match=type(tx).__name__):
                welcome.using(tx=tx).enqueue("lost")
    assert app.jobs() == []


def test_session_with_no_single_engine_is_refused_with_a_remedy(welcome):
    with pytest.raises(sendoff.TransactionError, match=r"session\.connection"):
        welcome.using(tx=Session()).enqueue("lost")


def test_enqueue_many_takes_one_transaction(app, url, welcome):
    with psycopg.connect(url) as first, psycopg.connect(url) as second:
        job = welcome.using(tx=first).job("ada")
        for jobs, tx in [([job, welcome.job("bob")], None), ([job], second)]:
            with pytest.raises(sendoff.InvalidJob, match="different transactions"):
                app.enqueue_many(jobs, tx=tx)
        assert len(app.enqueue_many([job, job])) == 2
        first.rollback()
    assert app.jobs() == []
