"""One async interface for every supported type of `tx`, each used as its driver documents."""

import sqlite3
from collections.abc import Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from inspect import isawaitable
from typing import Any, NamedTuple

import aiosqlite
import asyncpg
import psycopg
from sqlalchemy import create_engine, text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session


async def resolve_awaitable(value):
    return await value if isawaitable(value) else value


class Transaction:
    """A transaction that begins implicitly, and again after each commit or rollback."""

    def __init__(self, connection, is_async, build_statement=str):
        self.connection = connection
        self.is_async = is_async
        self.build_statement = build_statement

    async def enqueue(self, task, *arguments, **options):
        task = task.using(tx=self.connection, **options)
        return await task.aenqueue(*arguments) if self.is_async else task.enqueue(*arguments)

    async def enqueue_many(self, app, jobs):
        enqueue_many = app.aenqueue_many if self.is_async else app.enqueue_many
        return await resolve_awaitable(enqueue_many(jobs, tx=self.connection))

    async def add_user(self, name):
        await resolve_awaitable(
            self.connection.execute(self.build_statement(f"INSERT INTO users VALUES ('{name}')"))
        )

    async def commit(self):
        await resolve_awaitable(self.connection.commit())

    async def rollback(self):
        await resolve_awaitable(self.connection.rollback())


class AsyncpgTransaction(Transaction):
    async def commit(self):
        await self.connection.execute("COMMIT; BEGIN")

    async def rollback(self):
        await self.connection.execute("ROLLBACK; BEGIN")


class Driver(NamedTuple):
    store: str
    open: Callable[..., Any]

    @asynccontextmanager
    async def connect(self, url):
        async with AsyncExitStack() as stack:
            yield await self.open(
                url, lambda close: stack.push_async_callback(_call_and_await, close)
            )


async def _call_and_await(function):
    await resolve_awaitable(function())


def get_connect_target(url):
    return url.removeprefix("sqlite:///")


async def _open_dbapi(connect, is_async, url, add_cleanup):
    connection = await resolve_awaitable(connect(get_connect_target(url)))
    add_cleanup(connection.close)
    return Transaction(connection, is_async)


async def _open_asyncpg(is_pooled, url, add_cleanup):
    if is_pooled:
        pool = await asyncpg.create_pool(url, min_size=1)
        add_cleanup(pool.terminate)
        connection = await pool.acquire()
    else:
        connection = await asyncpg.connect(url)
        add_cleanup(connection.close)
    await connection.execute("BEGIN")
    return AsyncpgTransaction(connection, True)


async def _open_sqlalchemy(driver, is_async, tx_type, url, add_cleanup):
    engine_factory, session = (
        (create_async_engine, AsyncSession) if is_async else (create_engine, Session)
    )
    engine = engine_factory(url.replace("://", f"+{driver}://"))
    add_cleanup(engine.dispose)
    connection = (
        session(engine) if tx_type == "session" else await resolve_awaitable(engine.connect())
    )
    add_cleanup(connection.close)
    return Transaction(connection, is_async, text)


DRIVERS = {
    "sqlite3": Driver("sqlite", partial(_open_dbapi, sqlite3.connect, False)),
    "sqlite3-pep249": Driver(
        "sqlite", partial(_open_dbapi, partial(sqlite3.connect, autocommit=False), False)
    ),
    "aiosqlite": Driver("sqlite", partial(_open_dbapi, aiosqlite.connect, True)),
    "psycopg": Driver("postgres", partial(_open_dbapi, psycopg.connect, False)),
    "psycopg-async": Driver(
        "postgres", partial(_open_dbapi, psycopg.AsyncConnection.connect, True)
    ),
    "asyncpg": Driver("postgres", partial(_open_asyncpg, False)),
    "asyncpg-pool": Driver("postgres", partial(_open_asyncpg, True)),
} | {
    f"sqlalchemy-{tx_type}-{driver}": Driver(
        store, partial(_open_sqlalchemy, driver, is_async, tx_type)
    )
    for store, driver, is_async in [
        ("sqlite", "pysqlite", False),
        ("sqlite", "aiosqlite", True),
        ("postgres", "psycopg", False),
        ("postgres", "psycopg_async", True),
        ("postgres", "asyncpg", True),
    ]
    for tx_type in ("session", "connection")
}
