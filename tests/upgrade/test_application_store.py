"""`sendoff migrate` carries an application's store from release 0.1 to the current schema."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import psycopg
import pytest

from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("sqlite", "postgres")

POSTGRES_SCHEMA = """
SELECT pg_get_functiondef(oid) FROM pg_proc WHERE pronamespace = 'sendoff'::regnamespace
UNION ALL SELECT indexdef FROM pg_indexes WHERE schemaname = 'sendoff'
UNION ALL SELECT pg_get_triggerdef(pg_trigger.oid) FROM pg_trigger
    JOIN pg_class ON pg_class.oid = tgrelid WHERE relnamespace = 'sendoff'::regnamespace
UNION ALL SELECT concat_ws(' ', relname, relkind, attname, atttypid::regtype, attnotnull)
    FROM pg_attribute JOIN pg_class ON pg_class.oid = attrelid
    WHERE relnamespace = 'sendoff'::regnamespace AND attnum > 0 AND NOT attisdropped
"""


def check_output(result):
    assert result.returncode == 0, result.stderr
    return result.stdout


def run_code(project, code):
    return check_output(project.run_python("-c", f"from shop import *\n{code}"))


def read_schema(url):
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection:
            return sorted(connection.execute("SELECT name, coalesce(sql, '') FROM sqlite_schema"))
    with psycopg.connect(url) as connection:
        return sorted(connection.execute(POSTGRES_SCHEMA))


def select_fields(actual, expected):
    """Drop the fields of `actual` that release 0.1 did not have, and those that depend on time."""
    if isinstance(expected, dict):
        names = expected.keys() - {"oldest_age"}
        return {name: select_fields(actual[name], expected[name]) for name in names}
    if isinstance(expected, list):
        return [select_fields(*pair) for pair in zip(actual, expected, strict=True)]
    return actual


@pytest.fixture
def shop(project, url):
    project.use_store(url)
    for name in "shop.py", "populate.py":
        project.write_file(name, Path(__file__).with_name(name).read_text())


def test_every_kind_of_row_survives_and_runs(project, shop, use_release_0_1):
    with use_release_0_1():
        check_output(project.run_python("populate.py"))
        check_output(project.run_python("populate.py", "crash"))
        before = json.loads(run_code(project, "print_snapshot()"))
    states = {job["state"] for job in before["jobs"]}
    assert states == {"ready", "scheduled", "waiting", "running", "dead", "done"}
    assert any(before["counters"].values())
    assert "sendoff migrate" in project.run_sendoff("status").stderr

    check_output(project.run_sendoff("migrate"))
    after = json.loads(run_code(project, "print_snapshot()"))
    assert select_fields(after, before) == select_fields(before, before)
    checks = """
keys = [run_job.using(idempotency_key=key).enqueue("again") for key in ("finished", "pending")]
print(*[handle.admission for handle in keys], run_job.using(queue="bounded").enqueue("").admission)
print(double_invoice.handle(1).result(timeout=0).total, run_job.enqueue("new").id)
"""
    admissions, result = run_code(project, checks).splitlines()
    assert admissions == "duplicate duplicate shed"
    assert result.split()[0] == "9.00"
    assert int(result.split()[1]) > max(job["id"] for job in before["jobs"])

    project.write_file("fixed", "")
    project.write_file("calls", "")
    run_code(project, "app.retry(task=fail_until_fixed.name); app.resume('audit')")
    run_code(project, "orders.using(order_key='order').publish('order.cancelled', 6)")
    project.start_sendoff("worker", "shop:app")
    expected_sequences = [
        [f"key {index}" for index in range(4)],
        [f"serial {index}" for index in (1, 2, 3)],
        [f"audit {number}" for number in (1, 2, 3, 4, 6)],
        [f"ship {number}" for number in (1, 2, 3, 4, 6)],
    ]
    expected_calls = [call for sequence in expected_sequences for call in sequence] + [
        *("bounded 1", "bounded 2", "limited", "new", "was running"),
        "invoice 4.50 2030-01-31 (2, 3) {'note': 'é'}",
        "attachment intact {'tenant': 7}",
    ]
    wait_until(lambda: set(expected_calls) <= set(project.read_lines("calls")), timeout=60)
    calls = project.read_lines("calls")
    assert sorted(calls) == sorted(expected_calls)
    for sequence in expected_sequences:
        assert [call for call in calls if call in sequence] == sequence


def test_migrated_schema_equals_a_fresh_one(project, url, store, use_release_0_1, request):
    with use_release_0_1():
        check_output(project.run_sendoff("migrate", "--url", url))
    check_output(project.run_sendoff("migrate", "--url", url))
    fresh_url = f"sqlite:///{project.directory}/fresh.db"
    if store == "postgres":
        fresh_url = request.getfixturevalue("postgres").create_database()
    check_output(project.run_sendoff("migrate", "--url", fresh_url))
    assert read_schema(url) == read_schema(fresh_url)


def test_running_0_1_worker_exits_with_an_error_and_loses_nothing(project, shop, use_release_0_1):
    with use_release_0_1():
        old_worker = project.start_sendoff("worker", "shop:app")
        wait_until(lambda: "has started" in old_worker.output)
        run_code(project, "run_job.enqueue('before')")
    wait_until(lambda: project.read_lines("calls"))
    check_output(project.run_sendoff("migrate"))
    run_code(project, "run_job.enqueue('after')")
    assert old_worker.wait(60) != 0
    assert "too new for this code" in old_worker.output
    check_output(project.run_sendoff("worker", "shop:app", "--drain"))
    assert set(project.read_lines("calls")) == {"before", "after"}
