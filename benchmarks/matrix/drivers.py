"""One enqueue in a transaction of each driver, beside a transaction that inserts one row."""

import asyncio
import sqlite3
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing
from functools import partial
from inspect import isawaitable
from typing import Any

import aiosqlite
import asyncpg
import psycopg
import sqlalchemy
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

import sendoff
from benchmarks.workloads import Metrics
from benchmarks.workloads.checks import WrongResult

SECONDS = 0.7
CREATE = "CREATE TABLE users (name text)"
INSERT = "INSERT INTO users VALUES ('someone@example.com')"


async def _await_if_needed(result: Any) -> Any:
    return await result if isawaitable(result) else result


def _connect(driver: str, url: str) -> Any:
    path = url.removeprefix("sqlite:///")
    on_postgres = url.startswith("postgresql")
    match driver:
        case "sync":
            return psycopg.connect(url) if on_postgres else sqlite3.connect(path)
        case "async":
            return psycopg.AsyncConnection.connect(url) if on_postgres else aiosqlite.connect(path)
        case "asyncpg":
            return asyncpg.connect(url)
        case "sqlalchemy":
            return Session(
                sqlalchemy.create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
            )
    url = url.replace("postgresql:", "postgresql+asyncpg:").replace("sqlite:", "sqlite+aiosqlite:")
    return AsyncSession(create_async_engine(url))


@asynccontextmanager
async def _transaction(connection: Any) -> AsyncIterator[None]:
    if isinstance(connection, asyncpg.Connection):
        async with connection.transaction():
            yield
    else:
        yield
        await _await_if_needed(connection.commit())


async def _measure_rate(
    connection: Any, work: Callable[[], Any], seconds: float
) -> tuple[int, float]:
    count, started = 0, time.monotonic()
    while (elapsed := time.monotonic() - started) < seconds:
        async with _transaction(connection):
            await _await_if_needed(work())
        count += 1
    return count, count / elapsed


async def _measure(driver: str, url: str, scale: float) -> Metrics:
    as_sql = sqlalchemy.text if "sqlalchemy" in driver else str
    with closing(sendoff.App(url)) as app:
        task = app.task(lambda address: None, name="confirm")
        app.status()
        connection = await _await_if_needed(_connect(driver, url))
        async with _transaction(connection):
            await _await_if_needed(connection.execute(as_sql(CREATE)))
        method = "enqueue" if driver in ("sync", "sqlalchemy") else "aenqueue"
        _, row_rate = await _measure_rate(
            connection, lambda: connection.execute(as_sql(INSERT)), SECONDS * scale
        )
        count, job_rate = await _measure_rate(
            connection,
            lambda: getattr(task.using(tx=connection), method)("someone@example.com"),
            SECONDS * scale,
        )
        await _await_if_needed(connection.close())
        if isinstance(connection, AsyncSession):
            await connection.bind.dispose()
        if (stored := app.status()[0].ready) != count:
            raise WrongResult(f"{count:,} jobs were enqueued, but {stored:,} are stored")
    return {"single": job_rate, "insert": row_rate}


def measure(driver: str, url: str, scale: float) -> Metrics:
    if driver == "asyncpg" and not url.startswith("postgresql"):
        return {}
    return asyncio.run(_measure(driver, url, scale))


DRIVER_CASES = {
    "psycopg, sqlite3": partial(measure, "sync"),
    "async psycopg, aiosqlite": partial(measure, "async"),
    "asyncpg": partial(measure, "asyncpg"),
    "SQLAlchemy": partial(measure, "sqlalchemy"),
    "async SQLAlchemy": partial(measure, "async sqlalchemy"),
}
