"""manage.py in real processes: migrate, sendoff and test."""

import json
from contextlib import closing, suppress

import httpx
import pytest
from django.core.checks import run_checks

import sendoff
from harness.ports import LOOPBACK, find_free_port
from tests.stores.database import execute
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("sqlite", "postgres")


def test_migrate_creates_the_store_and_the_commands_find_it(manage, url):
    manage("migrate", "--run-syncdb")
    with closing(sendoff.App(url)) as plain_app:
        assert plain_app._producer.store.get_version()
    manage("sendoff", "enqueue", "library.tasks.write", '{"args": ["one"]}')
    manage("sendoff", "enqueue", "library.unimported.discoverable", "--queue=other", f"--url={url}")
    manage("sendoff", "worker", "--drain")
    jobs = json.loads(manage("sendoff", "jobs", "--json"))["jobs"]
    assert [(job["task"], job["state"]) for job in jobs] == [
        ("library.tasks.write", "done"),
        ("library.unimported.discoverable", "done"),
    ]


@pytest.mark.stores("sqlite")
def test_help_and_errors_come_from_the_sendoff_cli(manage):
    assert "Run jobs" in manage("sendoff", "--help")
    assert manage("sendoff", "status", status=1).startswith("sendoff: there is no Sendoff store")
    assert "Environment=DJANGO_SETTINGS_MODULE=settings" in manage("sendoff", "systemd")


@pytest.mark.parametrize("options", [[], ["--parallel=2"]], ids=["serial", "parallel"])
def test_projects_tests_pass_and_do_not_touch_its_real_database(manage, url, options):
    output = manage("test", "library.suite", "--noinput", *options)
    assert "Ran 20 tests" in output
    with closing(sendoff.App(url)) as real:
        assert real._producer.store.get_version() is None


@pytest.mark.stores("sqlite")
def test_worker_logs_each_event_once_under_debug_and_obeys_its_level(manage, project):
    project.write_file("site/debugging.py", "from settings import *\nDEBUG = True")
    manage("migrate", "--run-syncdb")
    for level, lines in ("info", 1), ("warning", 0):
        manage("sendoff", "enqueue", "library.tasks.write", '{"args": ["one"]}')
        log = manage("sendoff", "worker", "--drain", "--log-level", level, settings="debugging")
        assert log.count("state=SUCCESSFUL") == lines


@pytest.mark.stores("sqlite")
def test_check_warns_when_no_backend_is_set(manage, project):
    project.write_file("site/no_tasks.py", "from settings import *\ndel TASKS")
    assert "sendoff.W002" in manage("check", settings="no_tasks")


SCRIPT = """
    import os, sys
    import django
    from django.tasks import task

    sys.path.insert(0, os.path.abspath("site"))
    os.environ["DJANGO_SETTINGS_MODULE"] = "settings"
    django.setup()

    @task
    def rebuild_index():
        print("rebuilt")

    if {condition}:
        rebuild_index.enqueue()
"""


@pytest.mark.stores("sqlite")
def test_task_of_a_script_runs_if_a_worker_can_import_it_and_is_refused_otherwise(manage, project):
    manage("migrate", "--run-syncdb")
    guard = '__name__ == "__main__"'
    for path, condition, expected_error in (
        ("site/scripts/backfill.py", guard, ""),
        ("site/unguarded.py", "True", "has no `if __name__"),
        ("site/back-fill.py", guard, "not an importable module name"),
        ("outside.py", guard, "is not a module under"),
    ):
        process = project.run_python(project.write_file(path, SCRIPT.format(condition=condition)))
        assert process.returncode == bool(expected_error), process.stderr
        assert expected_error in process.stderr
    assert manage("sendoff", "worker", "--drain").count("rebuilt") == 1
    jobs = json.loads(manage("sendoff", "jobs", "--json"))["jobs"]
    assert [(job["task"], job["state"]) for job in jobs] == [
        ("scripts.backfill.rebuild_index", "done")
    ]


@pytest.mark.stores("postgres")
def test_worker_and_supervisor_reconnect_with_rotated_credentials(manage, project, url):
    old_role, new_role = (f"{prefix}_{url.rpartition('/')[2]}" for prefix in ("old", "new"))
    for role in old_role, new_role:
        execute(url, f'CREATE ROLE "{role}" LOGIN SUPERUSER')
    role_file = project.write_file("role.txt", old_role)
    project.write_file(
        "site/rotating/base.py",
        f"""
        from pathlib import Path
        from django.db.backends.postgresql import base

        class DatabaseWrapper(base.DatabaseWrapper):
            def get_connection_params(self):
                role = Path({str(role_file)!r}).read_text().strip()
                return super().get_connection_params() | {{"user": role}}
        """,
    )
    project.write_file(
        "site/rotated.py", "from settings import *\nDATABASES['default']['ENGINE'] = 'rotating'"
    )
    port = find_free_port()

    def is_ready():
        with suppress(httpx.TransportError):
            return httpx.get(f"http://{LOOPBACK}:{port}/health/ready", trust_env=False).is_success

    def run_job(expected_done_count):
        manage("sendoff", "enqueue", "library.tasks.echo", "{}")
        with closing(sendoff.App(url)) as client:
            wait_until(lambda: len(client.jobs(state="done")) == expected_done_count, 60)

    project.start_python(
        "site/manage.py", "sendoff", "worker", f"--metrics-port={port}", "--settings=rotated"
    )
    wait_until(is_ready, 60)
    # Readiness precedes the end of the child's start-up, during which a store error is fatal.
    run_job(expected_done_count=1)
    role_file.write_text(new_role)
    execute(url, f'ALTER ROLE "{old_role}" NOLOGIN')
    execute(
        url,
        "SELECT pg_terminate_backend(pid, 30000) FROM pg_stat_activity "
        f"WHERE usename = '{old_role}'",
    )
    run_job(expected_done_count=2)
    # The supervisor serves the metrics from its own connections.
    metrics_url = f"http://{LOOPBACK}:{port}/metrics"
    wait_until(lambda: "sendoff_store_up 1" in httpx.get(metrics_url, trust_env=False).text, 60)


@pytest.mark.stores("postgres")
def test_check_names_the_missing_driver_under_psycopg2(app, monkeypatch):
    monkeypatch.setattr("django.db.backends.postgresql.psycopg_any.is_psycopg3", False)
    [error] = [message for message in run_checks() if message.id == "sendoff.E003"]
    assert "psycopg2" in error.msg and "sendoff[postgres]" in error.msg
