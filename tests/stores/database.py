"""The application's own connections to the database that holds the store."""

import sqlite3
from contextlib import asynccontextmanager, closing, contextmanager

import aiosqlite
import psycopg


def connect(url):
    if url.startswith("sqlite"):
        return sqlite3.connect(url.removeprefix("sqlite:///"), timeout=60, check_same_thread=False)
    return psycopg.connect(url)


@contextmanager
def transaction(url):
    """Yield a connection, and commit it unless the block raises."""
    with closing(connect(url)) as connection:
        yield connection
        connection.commit()


@asynccontextmanager
async def atransaction(url):
    if url.startswith("sqlite"):
        connection = await aiosqlite.connect(url.removeprefix("sqlite:///"), timeout=60)
    else:
        connection = await psycopg.AsyncConnection.connect(url)
    try:
        yield connection
        await connection.commit()
    finally:
        await connection.close()


def execute(url, sql):
    with transaction(url) as connection:
        cursor = connection.execute(sql)
        return [row[0] for row in cursor] if cursor.description else None


def list_blocked_sessions(url):
    """Return the pids of the PostgreSQL sessions that wait for another transaction."""
    return execute(
        url,
        "SELECT pid FROM pg_stat_activity "
        "WHERE datname = current_database() AND wait_event = 'transactionid'",
    )
