"""Passwords that rotate, against a server that checks them."""

from contextlib import closing
from pathlib import Path

import psycopg
import pytest
from psycopg import sql

import sendoff
from tests.support.waiting import wait_until

SHOP = """
from pathlib import Path

import sendoff

app = sendoff.App(password_provider=lambda: Path("password").read_text())
app.task(lambda: None, name="work")
"""


class Role:
    """A role that must log in with a password, which is also written to `password_file`."""

    def __init__(self, admin, url, password_file):
        self.name = f"role_{admin.info.dbname}"
        self.url = url.replace("://postgres@", f"://{self.name}:stale@")
        self.password_file = password_file
        self._admin = admin

    def rotate_password(self, password):
        statement = sql.SQL("ALTER ROLE {} PASSWORD {}")
        self._admin.execute(statement.format(sql.Identifier(self.name), password))
        self.password_file.write_text(password)
        self._admin.execute(
            "SELECT pg_terminate_backend(pid, 30000) FROM pg_stat_activity WHERE usename = %s",
            [self.name],
        )

    def is_password_required(self):
        try:
            psycopg.connect(self.url).close()
        except psycopg.OperationalError:
            return True
        return False


@pytest.fixture
def role(postgres_url, tmp_path):
    with psycopg.connect(postgres_url, autocommit=True) as admin:
        role = Role(admin, postgres_url, tmp_path / "password")
        admin.execute(sql.SQL("CREATE ROLE {} LOGIN SUPERUSER").format(sql.Identifier(role.name)))
        rules = Path(admin.execute("SHOW hba_file").fetchone()[0])
        rules.write_text(f"host all {role.name} all scram-sha-256\n{rules.read_text()}")
        admin.execute("SELECT pg_reload_conf()")
        role.rotate_password("first &?@/%41 +é")
        wait_until(role.is_password_required)
        yield role


def test_worker_and_supervisor_connect_with_each_new_password(role, project, postgres_url):
    project.write_file("shop.py", SHOP)
    project.use_store(role.url)
    worker = project.start_sendoff("worker", "shop:app")
    with closing(sendoff.App(postgres_url)) as app:

        def run_job():
            app.enqueue_by_name("work")
            wait_until(lambda: not app.jobs())

        wait_until(lambda: "has started" in worker.output)
        run_job()
        role.rotate_password("second-password")
        run_job()
        # Only the supervisor sends heartbeats.
        list_workers = app._state.store.list_workers
        counts = {peer.id: peer.heartbeat_count for peer in list_workers()}
        wait_until(
            lambda: any(peer.heartbeat_count > counts.get(peer.id, 0) for peer in list_workers())
        )
    assert "second-password" not in worker.output


def test_error_of_the_provider_is_a_store_error_without_its_message(role):
    def fail():
        raise KeyError("hunter2")

    with (
        closing(sendoff.App(role.url, password_provider=fail)) as app,
        pytest.raises(
            sendoff.StoreError, match=r"KeyError\. Check the password_provider"
        ) as raised,
    ):
        app.status()
    assert "hunter2" not in str(raised.value)
