"""A schedule's changes commit or roll back with the caller's transaction."""

import asyncio

import psycopg
import pytest

from sendoff.testing import Sandbox
from tests.transactions.drivers import DRIVERS, resolve_awaitable

DRIVER_NAMES = {
    "sqlite": ("sqlite3", "aiosqlite", "sqlalchemy-session-pysqlite"),
    "postgres": ("psycopg", "asyncpg", "sqlalchemy-session-asyncpg"),
}


async def check_commit_and_rollback(app, task, driver, url):
    async with driver.connect(url) as tx:

        async def call(method, *arguments):
            method = getattr(app, f"{'a' if tx.is_async else ''}{method}_schedule")
            return await resolve_awaitable(method(*arguments, tx=tx.connection))

        app.upsert_schedule("old", "@daily", task.job("old"))
        for end_transaction, expected, job_count in [
            (tx.rollback, [("old", False)], 0),
            (tx.commit, [("50% :new", True)], 1),
        ]:
            await call("upsert", "50% :new", "@hourly", task.job("it's \0 é"))
            await call("pause", "50% :new")
            await call("run", "50% :new")
            assert await call("delete", "old")
            await end_transaction()
            statuses = await app.alist_schedules()
            assert [(status.name, status.paused) for status in statuses] == expected
            assert len(app.jobs()) == job_count
    await app.adrain()


@pytest.mark.stores("sqlite", "postgres")
@pytest.mark.parametrize("index", range(3))
def test_changes_commit_and_roll_back(app, store, url, welcome, calls, index):
    asyncio.run(check_commit_and_rollback(app, welcome, DRIVERS[DRIVER_NAMES[store][index]], url))
    assert calls == ["it's \0 é"]


@pytest.mark.stores("sqlite")
def test_sandbox_undoes_rolled_back_changes(app, url, welcome, calls):
    with Sandbox(app):
        asyncio.run(check_commit_and_rollback(app, welcome, DRIVERS["sqlite3"], url))
    assert calls == ["it's \0 é"]


@pytest.mark.stores("postgres")
def test_worker_skips_schedules_that_a_transaction_has_locked(app, url, welcome, clock, calls):
    app.cron("@hourly", welcome.job("declared"), name="declared")
    for name in "locked", "unlocked":
        app.upsert_schedule(name, "@hourly", welcome.job(name))
    app.drain()
    clock.advance(3600)
    with psycopg.connect(url) as connection:
        for name in "declared", "locked":
            app.pause_schedule(name, tx=connection)
        app.drain()
        assert calls == ["unlocked"]
        connection.rollback()
    app.drain()
    assert sorted(calls) == ["declared", "locked", "unlocked"]
