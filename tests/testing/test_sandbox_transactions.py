"""The default sandbox follows a transaction on the application's own database."""

import asyncio
import sqlite3

import asyncpg
import psycopg
import pytest
from sqlalchemy import create_engine, text
from sqlalchemy.orm import Session

import sendoff
from sendoff.testing import Sandbox
from tests.transactions.drivers import DRIVERS, resolve_awaitable


@pytest.fixture(params=DRIVERS)
def driver(request):
    return DRIVERS[request.param]


@pytest.fixture
def database_url(driver, tmp_path, request):
    if driver.store == "postgres":
        return request.getfixturevalue("test_database")
    return f"sqlite:///{tmp_path}/application.db"


@pytest.fixture
def sandbox_url():
    return None


@pytest.fixture
def task(shop):
    return shop.task(name="task")(lambda label: None)


def list_labels(sandbox):
    return [job.arguments["label"] for job in sandbox.enqueued()]


def test_rollback_deletes_the_job_and_commit_keeps_it(driver, database_url, sandbox, task):
    async def run_transactions():
        async with driver.connect(database_url) as tx:
            await tx.enqueue(task, "rolled back", idempotency_key="key")
            assert list_labels(sandbox) == ["rolled back"]
            await tx.rollback()
            await tx.enqueue(task, "committed")
            await tx.commit()
            await tx.enqueue(task, "rolled back too")
            await tx.rollback()
            assert list_labels(sandbox) == ["committed"]
            await tx.enqueue(task, "never committed")

    asyncio.run(run_transactions())
    assert list_labels(sandbox) == ["committed"]
    assert sandbox.run() == 1


def test_savepoint_rollback_deletes_only_its_jobs(driver, database_url, sandbox, task):
    async def run_transaction():
        async with driver.connect(database_url) as tx:

            async def execute(sql):
                await resolve_awaitable(tx.connection.execute(tx.build_statement(sql)))

            await execute("CREATE TEMP TABLE users (name text)")
            await tx.add_user("ada")
            await execute("SAVEPOINT first")
            await tx.enqueue(task, "in an earlier savepoint")
            await execute("ROLLBACK TO SAVEPOINT first")
            await tx.enqueue(task, "outer")
            await execute("SAVEPOINT second")
            await tx.enqueue(task, "inner")
            await execute("ROLLBACK TO second")
            await execute("SAVEPOINT third")
            await tx.enqueue(task, "released")
            await execute("RELEASE third")
            await tx.commit()

    asyncio.run(run_transaction())
    assert list_labels(sandbox) == ["outer", "released"]


def test_commit_is_kept_after_the_connection_returns_to_its_pool(test_database, sandbox, task):
    async def enqueue_through_pool():
        pool = asyncpg.create_pool(test_database, min_size=1)
        async with pool, pool.acquire() as connection, connection.transaction():
            await task.using(tx=connection).aenqueue("asyncpg")

    asyncio.run(enqueue_through_pool())
    with Session(create_engine("sqlite://")) as session, session.begin():
        session.execute(text("SELECT 1"))
        task.using(tx=session).enqueue("sqlalchemy")
    session.bind.dispose()
    assert list_labels(sandbox) == ["asyncpg", "sqlalchemy"]


def test_autocommit_connection_commits_at_once(test_database, sandbox, task):
    for connection in (
        sqlite3.connect(":memory:", autocommit=True),
        psycopg.connect(test_database, autocommit=True),
    ):
        task.using(tx=connection).enqueue("committed")
        connection.close()
    assert list_labels(sandbox) == ["committed"] * 2


@pytest.mark.parametrize("url", [None, "memory://"])
def test_rolled_back_complete_is_retried(shop, url):
    connection = sqlite3.connect(":memory:")

    @shop.task
    def charge_card():
        job = sendoff.current()
        job.complete(tx=connection)
        (connection.rollback if job.attempt == 1 else connection.commit)()

    with Sandbox(shop, url) as sandbox:
        charge_card.enqueue()
        assert (sandbox.advance(60), shop.jobs()) == (2, [])
    connection.close()
