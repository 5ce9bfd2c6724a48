import json
import sqlite3
import time
from contextlib import closing
from datetime import UTC, datetime

import psycopg
import pytest

import sendoff
from harness import PgBouncer
from harness.ports import LOOPBACK, find_free_port
from sendoff.bus.health import HealthReporter
from sendoff.monitoring import doctor
from sendoff.monitoring.checks import database
from tests.monitoring.helpers import list_checks, running_worker, take_snapshot, wait_for_finding
from tests.stores.manual_worker import ManualWorker
from tests.support.waiting import wait_until

on_durable_stores = pytest.mark.stores("sqlite", "postgres")
on_sqlite = pytest.mark.stores("sqlite")


def test_idle_system_is_healthy_with_a_worker_or_without(app, record_call):
    assert list_checks(app) == []
    record_call.using(delay=3600).enqueue(1)
    assert list_checks(app) == []
    with running_worker(app):
        assert list_checks(app) == []


@on_durable_stores
def test_busy_system_stays_healthy(app, store, record_call):
    if publishes_events := store == "postgres":
        orders = app.exchange("orders")
        orders.subscribe("#", name="bill", queue="bills")(lambda body: None)

    def generate_load_until_estimated():
        # A producer that waits for the worker cannot overload it, however slow the machine.
        if sum(queue.ready + queue.waiting for queue in app.status()) < 10:
            app.enqueue_many(
                record_call.using(order_key=key).job(1) for key in [None, "a", "b"] * 3
            )
            if publishes_events:
                orders.publish("paid", 1)
        diagnosis = doctor.diagnose(take_snapshot(app))
        assert diagnosis.findings == []
        return diagnosis.capacity

    with running_worker(app):
        wait_until(generate_load_until_estimated)


def test_dead_job_is_a_warning_until_it_is_purged(app, failing_task):
    failing_task.enqueue(3)
    app.drain()
    assert list_checks(app) == ["dead-letters"]
    finding = wait_for_finding(app, "dead-letters")
    assert (finding.severity, finding.evidence) == (
        "warning",
        'Queue "default" has 1 dead job. See job 1: ValueError: no such order 3',
    )
    app.purge(queue="default")
    assert list_checks(app) == []


def test_held_key_is_critical_and_comes_first(app, failing_task, record_call):
    failing_task.enqueue(1)
    failing_task.using(order_key="doc:7").enqueue(2)
    record_call.using(order_key="doc:7").enqueue(1)
    app.drain()
    with running_worker(app):
        assert list_checks(app) == ["held-keys", "dead-letters"]
        assert wait_for_finding(app, "held-keys").evidence == (
            'Dead jobs hold key "doc:7" in queue "default", with 1 job waiting behind keys. '
            "See job 2: ValueError: no such order 2"
        )


def test_due_jobs_need_a_worker_unless_their_queue_is_paused(app, record_call):
    record_call.enqueue(1)
    assert list_checks(app) == ["unserved-queue"]
    app.pause("default")
    assert list_checks(app) == ["paused-queue"]


@on_durable_stores
def test_new_queue_or_task_is_reported_only_after_the_discovery_timeout(
    app, other_app, clock, record_call
):
    clock.set(datetime.now(UTC))  # Otherwise the worker's transactions appear years old.
    new_task = other_app.task(lambda: None, name="newer")
    other_app._producer.store.clock = lambda: clock.now.timestamp()
    with running_worker(app):
        new_task.enqueue()
        new_task.using(queue="other").enqueue()
        assert list_checks(app) == []
        clock.advance(5)
        assert list_checks(app) == ["unserved-queue", "unknown-task"]
        assert "`sendoff cancel --task newer`" in wait_for_finding(app, "unknown-task").remedy


@on_durable_stores
def test_running_jobs_are_abandoned_when_every_lease_has_expired(app, clock, record_call):
    record_call.enqueue(1)
    ManualWorker(app).claim()
    assert list_checks(app) == []
    clock.advance(30)
    assert "for 30 s, with 1 job still running" in wait_for_finding(app, "abandoned-jobs").evidence


def test_subscription_without_a_live_worker_is_a_finding(app):
    app.exchange("orders").subscribe("#", name="bill", queue="bills")(lambda body: None)
    app.drain()
    assert list_checks(app) == ["unserved-subscription"]


def test_message_needs_a_worker_and_then_a_subscriber(app):
    app.exchange("orders").publish("paid", 1)
    assert list_checks(app) == ["unserved-queue"]
    app.drain()
    assert list_checks(app) == ["unroutable"]


def test_bus_that_refuses_connections_is_down(tmp_path):
    bus = f"amqp://shop:secret@{LOOPBACK}:{find_free_port()}/"
    with closing(sendoff.App(f"sqlite:///{tmp_path}/jobs.db", name="shop", bus=bus)) as app:
        app.exchange("orders").publish("paid", 1)
        with running_worker(app):
            finding = wait_for_finding(app, "bus-down")
    assert finding.severity == "critical"
    assert "secret" not in finding.evidence


# The bus tests produce each of these states on a real broker.
@on_sqlite
@pytest.mark.parametrize(
    ("state", "severity"), [("blocked", "critical"), ("refused", "critical"), ("full", "warning")]
)
def test_reported_bus_state_is_a_finding_until_it_reconnects(app, state, severity):
    reporter = HealthReporter(app._get_store(), "shop", "sending", "amqp://bus")
    reporter.report(state, "the cause")
    finding = wait_for_finding(app, f"bus-{state}")
    assert (finding.severity, "the cause" in finding.evidence) == (severity, True)
    reporter.report("connected")
    assert list_checks(app) == []


@pytest.mark.stores("postgres")
def test_old_transaction_is_named_by_its_process(app, url, clock):
    with psycopg.connect(url) as connection:
        connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        [(process_id, started_at)] = connection.execute("SELECT pg_backend_pid(), now()")
        clock.set(started_at)
        clock.advance(299)
        assert list_checks(app) == []
        clock.advance(2)
        assert f"process {process_id}" in wait_for_finding(app, "old-transaction").evidence
    assert list_checks(app) == []


@on_sqlite
def test_long_read_transaction_is_reported_by_wal_size(app, url, record_call, monkeypatch):
    monkeypatch.setattr(database, "MAX_WAL_BYTES", 2**24 + 1)
    assert list_checks(app) == []
    with closing(sqlite3.connect(url.removeprefix("sqlite:///"), autocommit=False)) as reader:
        reader.execute("SELECT * FROM sendoff_jobs").fetchall()
        for _ in range(40):
            record_call.using(delay=3600).enqueue("x" * 500_000)
        assert list_checks(app) == ["old-transaction"]
    wait_until(lambda: record_call.using(delay=3600).enqueue(1) and not list_checks(app))


def test_listen_through_a_pooler_is_a_finding_unless_notify_is_off(postgres, postgres_url):
    with (
        PgBouncer(postgres) as pooler,
        closing(sendoff.App(pooler.get_pooled_url(postgres_url))) as app,
    ):
        assert "this pooler's clients" in wait_for_finding(app, "listen").evidence
        with running_worker(app):
            assert "1 worker, such as" in wait_for_finding(app, "listen").evidence
            with psycopg.connect(postgres_url, autocommit=True) as connection:
                name = connection.info.dbname
                connection.execute(f"ALTER DATABASE {name} SET sendoff.notify = off")
            with closing(sendoff.App(postgres_url)) as direct:
                assert list_checks(direct) == []


@on_sqlite
def test_worker_that_falls_behind_is_measured(app):
    app.queue("default", concurrency=2)
    slow = app.task(lambda: time.sleep(0.1), name="slow")
    app.enqueue_many([slow.job()] * 2000)
    with running_worker(app):
        finding = wait_for_finding(app, "capacity")
    assert finding.severity == "warning"
    assert "0 jobs arrive a second" in finding.evidence
    assert "clears in about" in finding.evidence


@on_sqlite
def test_exit_status_follows_the_worst_finding(shop, run_cli, failing_task):
    healthy = run_cli("doctor").text
    assert "Healthy" in healthy
    assert "no broker is needed" in healthy
    failing_task.enqueue()
    shop.drain()
    warning = run_cli("doctor")
    assert (warning.status, warning.out.splitlines()[0]) == (1, "Warning: dead-letters")
    failing_task.enqueue()
    critical = run_cli("doctor --json")
    assert (critical.status, json.loads(critical.out)["status"]) == (2, "critical")


@pytest.mark.parametrize(
    "url", ["sqlite:///missing.db", "mysql://shop", "postgresql://me:secret@{}:{}/shop"]
)
def test_store_that_cannot_be_read_is_critical(run_cli, url):
    result = run_cli("doctor --json --url", url.format(LOOPBACK, find_free_port()))
    assert (result.status, json.loads(result.out)["findings"][0]["check"]) == (2, "store")
    assert "secret" not in result.out
