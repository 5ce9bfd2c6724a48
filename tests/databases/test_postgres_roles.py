"""Roles without a superuser's privileges."""

import re
from contextlib import closing
from pathlib import Path

import psycopg
import pytest

import sendoff
from tests.support.waiting import get_queue_status, wait_until

DOCS_PAGE = Path(__file__).parents[2] / "docs/postgresql.md"


def has_schema(admin):
    return admin.execute("SELECT to_regnamespace('sendoff') IS NOT NULL").fetchone()[0]


def test_product_runs_under_the_documented_grants(admin, create_role, project):
    (owner, owner_url), (role, url) = create_role(), create_role()
    [grants] = re.findall(r'```sql title="grants.sql"\n(.*?)```', DOCS_PAGE.read_text(), re.DOTALL)
    admin.execute(f"ALTER DEFAULT PRIVILEGES FOR ROLE {owner} REVOKE ALL ON ROUTINES FROM PUBLIC")
    admin.execute(grants.replace("shop_owner", owner).replace("shop_app", role))
    migration = project.run_sendoff("migrate", "--url", owner_url)
    assert migration.returncode == 0, migration.stderr

    calls = []
    with closing(sendoff.App(url)) as app:
        app.queue("bounded", capacity=2, overflow="reject")

        @app.task(name="record", retry=sendoff.Retry(attempts=1))
        def record(value: str) -> None:
            calls.append(value)
            if calls.count(value) == 1 and value == "fails":
                raise ValueError(value)

        orders = app.exchange("orders")

        @orders.subscribe("order.*", name="on_order")
        def on_order(value: str) -> None:
            calls.append(value)

        app.cron("* * * * * *", record.job("cron"))
        record.enqueue("plain")
        with psycopg.connect(url) as connection:
            record.using(tx=connection).enqueue("tx")
            connection.execute("""SELECT sendoff.enqueue('record', '{"value": "sql"}')""")
        app.enqueue_many([record.using(queue="bounded").job("bounded")] * 2)
        with pytest.raises(sendoff.QueueFull):
            record.using(queue="bounded").enqueue("rejected")
        keyed = record.using(order_key="key", idempotency_key="key")
        assert [keyed.enqueue("keyed").admission for _ in "ab"] == ["accepted", "duplicate"]
        assert app.cancel(record.using(delay=3600).enqueue("cancelled").id) == 1
        failing_job = record.enqueue("fails")
        with app.worker():
            orders.publish("order.created", "event")
            wait_until(lambda: get_queue_status(app).dead)
            assert app.retry(failing_job.id) == 1
            expected = {"plain", "tx", "sql", "bounded", "keyed", "fails", "event", "cron"}
            wait_until(lambda: set(calls) == expected and calls.count("fails") == 2)
            doctor = project.run_sendoff("doctor", "--url", url)
            assert doctor.returncode == 0, doctor.stdout + doctor.stderr


def test_role_that_cannot_create_the_schema_is_given_the_statement(admin, create_role):
    role, url = create_role()
    with closing(sendoff.App(url)) as app:
        remedy = f"CREATE SCHEMA sendoff AUTHORIZATION {role}"
        with pytest.raises(sendoff.ConfigurationError, match=remedy):
            app.status()
        admin.execute("CREATE SCHEMA sendoff")
        remedy = f"GRANT ALL ON SCHEMA sendoff TO {role}"
        with pytest.raises(sendoff.ConfigurationError, match=remedy):
            app.status()
        admin.execute(remedy)
        assert app.status() == []


def test_role_without_grants_gets_an_error_that_lists_them(create_role, postgres_url):
    with closing(sendoff.App(postgres_url)) as app:
        app.status()
    with pytest.raises(sendoff.StoreError, match=r"USAGE on schema sendoff.*EXECUTE"):
        sendoff.App(create_role()[1]).status()


def test_role_named_sendoff_does_not_shadow_the_applications_tables(admin, create_role, caplog):
    _, url = create_role("sendoff")
    admin.execute(f"GRANT CREATE ON DATABASE {admin.info.dbname} TO sendoff")
    remedy = "ALTER ROLE sendoff SET search_path = public"
    with closing(sendoff.App(url)) as app:
        assert app.status() == []
    assert remedy in caplog.text

    admin.execute("DROP SCHEMA sendoff CASCADE; CREATE TABLE public.jobs (title text)")
    with closing(sendoff.App(url)) as app:
        with pytest.raises(sendoff.ConfigurationError, match=remedy):
            app.status()
        assert not has_schema(admin)
        admin.execute(remedy)
        assert app.status() == []
