import sqlite3
from contextlib import closing

import psycopg
import pytest

from tests.transactions.drivers import get_connect_target


@pytest.fixture(scope="package")
def reused_database(postgres):
    url = postgres.create_database()
    yield url
    postgres.drop_database(url)


@pytest.fixture(scope="package")
def other_database(postgres):
    url = postgres.create_database()
    yield url
    postgres.drop_database(url)


@pytest.fixture
def postgres_url(reused_database):
    """Empties a shared database, which is much faster than creating one."""
    with psycopg.connect(reused_database) as connection:
        connection.execute("DROP SCHEMA IF EXISTS sendoff CASCADE; DROP TABLE IF EXISTS users")
    return reused_database


@pytest.fixture
def calls():
    return []


@pytest.fixture
def welcome(app, calls):
    @app.task(name="welcome")
    def welcome(user: str):
        calls.append(user)

    return welcome


@pytest.fixture
def users(url):
    """Creates the application's table, and returns a function that lists its committed names."""

    def execute(statement):
        connect = sqlite3.connect if url.startswith("sqlite") else psycopg.connect
        with closing(connect(get_connect_target(url), autocommit=True)) as connection:
            cursor = connection.execute(statement)
            return cursor.description and [name for (name,) in cursor]

    execute("CREATE TABLE users (name text)")
    return lambda: execute("SELECT name FROM users ORDER BY name")
