"""SQLite has one write lock, which the application's transaction shares with the store."""

import asyncio
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import aiosqlite
import pytest

import sendoff
from sendoff.stores.sqlite import connection as sqlite_connection
from tests.support.waiting import wait_until
from tests.transactions.drivers import get_connect_target

pytestmark = pytest.mark.stores("sqlite")


@pytest.fixture
def connect(url):
    connections = []

    def connect(path=None, **options):
        connections.append(
            sqlite3.connect(
                path or get_connect_target(url), timeout=30, check_same_thread=False, **options
            )
        )
        return connections[-1]

    yield connect
    for connection in connections:
        connection.close()


@pytest.mark.parametrize("is_first_use", [False, True], ids=["app in use", "app unused"])
@pytest.mark.parametrize("autocommit", [sqlite3.LEGACY_TRANSACTION_CONTROL, False])
def test_first_statement_waits_for_another_writer(
    app, url, welcome, connect, autocommit, is_first_use
):
    with closing(sendoff.App(url)) as creator:
        creator.status()
    if not is_first_use:
        welcome.enqueue("earlier")
    writer, tx = connect(autocommit=True), connect(autocommit=autocommit)
    writer.execute("BEGIN IMMEDIATE")
    writer.execute("CREATE TABLE orders (id)")
    # A waiting connection cannot be observed, so the writer holds the lock for a fixed time.
    commit_timer = threading.Timer(0.1, writer.execute, ["COMMIT"])
    commit_timer.start()
    try:
        with tx:
            handle = welcome.using(tx=tx).enqueue("waited")
    finally:
        commit_timer.join()
    assert app.jobs(handle.id)


def test_producers_and_a_worker_share_the_lock_without_error(app, welcome, calls, connect, users):
    def sign_up(thread_index):
        connection = connect(autocommit=False)
        for user in map(str, range(thread_index, 120, 4)):
            with connection:
                welcome.using(tx=connection).enqueue(user)
                connection.execute("INSERT INTO users VALUES (?)", [user])

    with app.worker(), ThreadPoolExecutor() as pool:
        list(pool.map(sign_up, range(4)))
        wait_until(lambda: len(calls) == 120)
    assert sorted(calls) == users()


def test_enqueue_without_tx_inside_a_transaction_reports_the_self_deadlock(
    app, welcome, connect, users, monkeypatch
):
    monkeypatch.setattr(sqlite_connection, "SELF_DEADLOCK_TIMEOUT", 0.05)
    app.status()
    with connect() as connection:
        connection.execute("INSERT INTO users VALUES ('ada')")
        with pytest.raises(sendoff.TransactionError, match=r"using\(tx=connection\)"):
            welcome.enqueue("ada")
    assert (users(), app.jobs()) == (["ada"], [])


def test_first_enqueue_during_an_open_read_reports_the_wal_switch(
    app, welcome, connect, users, monkeypatch
):
    monkeypatch.setattr(sqlite_connection, "SELF_DEADLOCK_TIMEOUT", 0.05)
    connection = connect(autocommit=True)
    connection.execute("INSERT INTO users VALUES ('ada'), ('bob')")
    cursor = connection.execute("SELECT name FROM users")
    with pytest.raises(sendoff.Error, match=r"WAL.*finish reading"):
        welcome.enqueue("too early")
    assert len([welcome.enqueue(name) for (name,) in cursor.fetchall()]) == len(app.jobs()) == 2


def test_full_queue_raises_immediately_inside_a_transaction(app, welcome, connect):
    app.queue("default", capacity=1, overflow="block")
    welcome.enqueue("filler")
    with connect() as connection, pytest.raises(sendoff.QueueFull):
        welcome.using(tx=connection, block_for=3600).enqueue("would wait for itself")


@pytest.mark.parametrize("is_first_use", [False, True], ids=["app in use", "app unused"])
def test_rolling_back_to_a_savepoint_drops_only_the_later_jobs(
    app, welcome, calls, connect, is_first_use
):
    if not is_first_use:
        app.status()
    with connect(autocommit=False) as connection:
        for user, end_statement in [("a", "ROLLBACK TO"), ("b", "RELEASE"), ("c", "ROLLBACK TO")]:
            connection.execute("SAVEPOINT step")
            welcome.using(tx=connection).enqueue(user)
            connection.execute(f"{end_statement} step")
    app.drain()
    assert calls == ["b"]


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("row_factory", sqlite3.Row),
        ("row_factory", lambda cursor, row: {"row": row}),
        ("text_factory", bytes),
    ],
)
def test_row_and_text_factories_are_preserved(app, welcome, calls, connect, setting, value):
    with connect(detect_types=sqlite3.PARSE_DECLTYPES | sqlite3.PARSE_COLNAMES) as connection:
        setattr(connection, setting, value)
        welcome.using(tx=connection).enqueue("é")
    app.drain()
    assert (calls, getattr(connection, setting)) == (["é"], value)


def test_same_file_under_another_name_is_the_same_database(app, url, welcome, connect, tmp_path):
    app.status()
    (tmp_path / "link.db").symlink_to(get_connect_target(url))
    with connect(tmp_path / "link.db") as connection:
        handle = welcome.using(tx=connection).enqueue("ada")
    assert app.jobs(handle.id)
    with pytest.raises(sendoff.TransactionError, match="in-memory"):
        welcome.using(tx=connect(":memory:")).enqueue("lost")


@pytest.mark.parametrize("is_first_use", [False, True], ids=["app in use", "app unused"])
def test_coroutines_that_share_a_connection_each_get_their_own_job(app, url, welcome, is_first_use):
    async def enqueue_jobs():
        async with aiosqlite.connect(get_connect_target(url)) as connection:
            task = welcome.using(tx=connection, delay=60)
            handles = await asyncio.gather(*map(task.aenqueue, "abcdef"))
            await connection.commit()
        return handles

    if not is_first_use:
        app.status()
    payloads = [app.jobs(handle.id)[0].payload for handle in asyncio.run(enqueue_jobs())]
    assert payloads == [f'{{"user":"{user}"}}' for user in "abcdef"]
