import sqlite3
from contextlib import closing

import psycopg
import pytest

pytestmark = pytest.mark.stores("sqlite", "postgres")


@pytest.fixture
def job_ids(shop, confirm):
    """The ids of three dead jobs, the last in another queue, and of a ready one."""
    ids = [confirm.using(queue=queue).enqueue(1, "bad").id for queue in ("mail", "mail", "other")]
    shop.drain()
    return [*ids, confirm.enqueue(2).id]


def list_states(app):
    return [job.state for job in app.jobs()]


@pytest.mark.parametrize(
    ("line", "expected_output", "expected_states"),
    [
        ("retry {0} {0}", "Retried 1 job.", "ready dead dead ready"),
        ("retry --queue mail", "Retried 2 jobs.", "ready ready dead ready"),
        ("retry --task shop.other", "Retried 0 jobs.", "dead dead dead ready"),
        ("purge {0} {2}", "Purged 2 jobs.", "dead ready"),
        ("purge --all", "Purged 3 jobs.", "ready"),
        ("cancel --task shop.confirm", "Cancelled 1 job.", "dead dead dead"),
        ("cancel {3} --json", '{ "cancelled": 1 }', "dead dead dead"),
    ],
)
def test_command_changes_only_the_selected_jobs(
    shop, job_ids, run_cli, line, expected_output, expected_states
):
    assert run_cli(line.format(*job_ids)).text.split() == expected_output.split()
    assert list_states(shop) == expected_states.split()


def test_invalid_selection_reports_the_reason_and_changes_nothing(shop, job_ids, run_cli):
    for line, reason in {
        "purge": "no jobs are selected",
        "cancel --queue ''": "no jobs are selected",
        "cancel --all --queue ''": "not empty",
        "purge --queue mial": "did you mean 'mail'",
        "purge {3}": 'is ready in queue "mail": only dead jobs',
        "cancel {0}": "only jobs that wait to start",
        "retry {0} --queue other": "that match --queue",
        "purge {0}.2": "is not a job id",
        "purge {0} 0": "'0' is not a job id",
        "retry 91 92 93 94 95 96 97": "there is no job 95, and 2 more",
    }.items():
        assert reason in run_cli(line.format(*job_ids)).error_line
    assert list_states(shop) == ["dead", "dead", "dead", "ready"]


def test_partial_change_reports_the_count_and_the_unchanged_jobs(shop, job_ids, run_cli):
    result = run_cli("purge", job_ids[0], 99)
    assert result.out == "Purged 1 job.\n"
    assert "there is no job 99" in result.error_line


def test_paused_queue_runs_nothing_until_resumed(shop, confirm, run_cli):
    confirm.enqueue(1)
    assert "did you mean 'mail'" in run_cli("pause mial").error_line
    assert 'Paused queue "mail"' in run_cli("pause mail").text
    shop.drain()
    assert list_states(shop) == ["ready"]
    assert 'Resumed queue "mail"' in run_cli("resume mail").text
    shop.drain()
    assert list_states(shop) == []
    assert [queue.name for queue in shop.status()] == ["mail"]


def test_only_an_empty_queue_is_deleted(shop, confirm, run_cli):
    confirm.enqueue(1)
    assert "did you mean 'mail'" in run_cli("delete-queue mial").error_line
    assert 'queue "mail" has jobs' in run_cli("delete-queue mail").error_line
    shop.drain()
    assert run_cli("delete-queue mail").text == 'Deleted queue "mail".\n'
    assert shop.status() == []


def test_migrate_creates_the_store_once(url, run_cli):
    assert "was created" in run_cli("migrate --url", url).text
    assert "is up to date" in run_cli("migrate --url", url).text
    report = run_cli("migrate --json --url", url).json
    assert report["from"] == report["to"] >= 1


def test_printed_sql_creates_a_usable_store(url, store, run_cli):
    script = run_cli("migrate --sql --url", url).text
    assert "no Sendoff store" in run_cli("status --url", url).error_line
    if store == "sqlite":
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as database:
            database.executescript(script)
    else:
        with psycopg.connect(url, autocommit=True) as database:
            database.execute(script)
    assert "Enqueued job" in run_cli("enqueue shop.confirm --url", url).text
    assert "is up to date" in run_cli("migrate --url", url).text
