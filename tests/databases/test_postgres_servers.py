"""Server versions, encodings, settings, poolers and replication."""

import asyncio
import threading
from contextlib import closing

import psycopg
import pytest

import sendoff
from harness import PgBouncer, Postgres
from sendoff.core.backoff import Backoff
from sendoff.stores.postgres import connections, schema
from sendoff.stores.schema import build_postgres_script
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("postgres")


@pytest.fixture
def create_database(postgres, admin):
    urls = []

    def create_database(encoding):
        name = f"{admin.info.dbname}_{len(urls)}"
        admin.execute(f"CREATE DATABASE {name} TEMPLATE template0 ENCODING '{encoding}'")
        urls.append(postgres.url(name))
        return urls[-1]

    yield create_database
    for url in urls:
        postgres.drop_database(url)


def test_old_server_is_refused(app, monkeypatch):
    monkeypatch.setattr(schema, "MIN_SERVER_VERSION", 99)
    with pytest.raises(sendoff.ConfigurationError, match=r"PostgreSQL \d+, .* needs 99 or later"):
        app.status()


@pytest.mark.parametrize("encoding", ["SQL_ASCII", "LATIN1"])
def test_store_is_not_created_in_another_encoding(store, create_database, encoding):
    with pytest.raises(sendoff.ConfigurationError, match=f"{encoding}.*ENCODING 'UTF8'"):
        sendoff.App(create_database(encoding)).status()


def test_existing_sql_ascii_store_can_be_drained(store, create_database, caplog):
    url, calls = create_database("SQL_ASCII"), []
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(build_postgres_script().replace("<> 'UTF8'", "<> 'SQL_ASCII'"))
    with closing(sendoff.App(url)) as app:
        app.task(lambda value: calls.append(value), name="record").enqueue("é")
        app.drain()
    assert calls == ["é"]
    assert caplog.text.count("is encoded as SQL_ASCII") == 1


def test_enqueue_commits_in_two_phases_and_own_connections_still_notify(store):
    with (
        Postgres({"max_prepared_transactions": 2, "fsync": "off"}) as server,
        closing(sendoff.App(server.url())) as app,
        closing(psycopg.connect(server.url())) as connection,
    ):
        task = app.task(lambda: None, name="task")
        connection.tpc_begin("order")
        task.using(tx=connection).enqueue()
        task.using(tx=connection, order_key="key").enqueue()
        connection.tpc_prepare()
        connection.tpc_commit()
        assert len(app.jobs()) == 2
        connection.autocommit = True
        connection.execute("LISTEN sendoff")
        task.enqueue()
        assert list(connection.notifies(timeout=30, stop_after=1))


def test_listen_is_used_through_a_pooler_in_session_mode(postgres, url, record_call):
    with (
        PgBouncer(postgres, "session") as pooler,
        closing(sendoff.App(pooler.get_pooled_url(url))) as app,
    ):
        app.status()
        store, notifications, stopped = app._producer.store, [], threading.Event()
        assert not store.get_health().pooled
        thread = threading.Thread(
            target=store.listen_for_jobs, args=[lambda: notifications.append(1), stopped]
        )
        thread.start()
        try:
            wait_until(lambda: notifications)
            assert store.is_listening
            notifications.clear()
            record_call.enqueue(1)
            wait_until(lambda: notifications, timeout=8)  # Less than HEALTH_CHECK_INTERVAL.
        finally:
            stopped.set()
            thread.join()


@pytest.mark.parametrize("trigger", ["enqueue", "aenqueue", "first use", "maintenance"])
def test_sequence_that_is_behind_its_table_is_advanced(
    app, url, record_call, admin, trigger, caplog
):
    last_id = max(record_call.using(delay=3600).enqueue(index).id for index in range(3))
    record_call.using(queue="other").enqueue(0)
    admin.execute("ALTER SEQUENCE sendoff.jobs_id_seq RESTART")
    if trigger == "enqueue":
        record_call.enqueue(0)
    elif trigger == "aenqueue":
        asyncio.run(record_call.using(queue="other").aenqueue(0))
    elif trigger == "first use":
        with closing(sendoff.App(url)) as other_app:
            other_app.status()
    else:
        app._producer.store.run_maintenance(full_scan=True)
    assert record_call.using(tx=admin).enqueue(0).id > last_id
    assert caplog.text.count("was behind its table") == 1


def test_wait_for_a_free_connection_is_bounded(app, record_call, admin, monkeypatch):
    record_call.enqueue(0)
    threads = [threading.Thread(target=app.jobs) for _ in range(connections.MAX_CONNECTIONS)]
    count_waiters = "SELECT count(*) FROM pg_locks WHERE relation = %s::regclass AND NOT granted"
    with admin.transaction():
        admin.execute("LOCK TABLE sendoff.jobs")
        for thread in threads:
            thread.start()
        wait_until(lambda: admin.execute(count_waiters, ["sendoff.jobs"]).fetchone() == (8,))
        monkeypatch.setattr(connections, "POOL_TIMEOUT", 0.05)
        with pytest.raises(sendoff.StoreError, match=r"all 8 connections .* was not sent"):
            record_call.enqueue(1)
    for thread in threads:
        thread.join()
    assert len(app.jobs()) == 1


def test_conflicts_are_retried_a_bounded_number_of_times(app, admin, monkeypatch):
    monkeypatch.setattr(connections, "CONFLICT_BACKOFF", Backoff(0, 0))
    app.status()
    admin.execute("""
        CREATE SEQUENCE attempts;
        CREATE FUNCTION conflict() RETURNS trigger LANGUAGE plpgsql
        AS $$ BEGIN PERFORM nextval('attempts'); RAISE deadlock_detected; END $$;
        CREATE TRIGGER conflict BEFORE INSERT ON sendoff.queues EXECUTE FUNCTION conflict()""")
    with pytest.raises(sendoff.StoreError, match="rolled the statement back 10 times"):
        app.pause("default")
    assert admin.execute("SELECT last_value FROM attempts").fetchone() == (10,)
