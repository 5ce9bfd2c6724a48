import json
import sqlite3
from contextlib import closing
from decimal import Decimal

import psycopg
import pytest

from tests.cli.terminal import run_on_terminal, strip_styles

pytestmark = pytest.mark.stores("sqlite", "postgres")

CONTROL_TEXT = "[red]x[/blue]\x1b[2J\x9b\u202e\r"


def split_cells(text):
    return [line.split() for line in text.splitlines()]


def test_empty_store_prints_empty_results(shop, run_cli):
    assert run_cli("status").text == "There are no queues yet.\n"
    assert run_cli("jobs").text == "There are no such jobs.\n"
    assert run_cli("status --json").json["queues"] == []
    assert run_cli("jobs --json").json == {"jobs": []}


def test_status_counts_each_state(shop, confirm, run_cli):
    shop.queue("mail", capacity=1000, overflow="reject")
    confirm.using(order_key="a").enqueue(1, "broken")
    shop.drain()
    shop.enqueue_many(confirm.using(order_key="a").job(user) for user in range(2))
    shop.enqueue_many(confirm.using(delay=600).job(user) for user in range(3))
    shop.enqueue_many(confirm.job(user) for user in range(4))
    shop.pause("mail")

    text = run_cli("status").text
    assert [row[:6] for row in split_cells(text)] == [
        ["queue", "ready", "scheduled", "waiting", "running", "dead"],
        ["mail", "4", "3", "2", "0", "1"],
    ]
    assert text.endswith("paused, keys held by dead jobs: 1, capacity 1,000 (reject)\n")
    [queue] = run_cli("status --json").json["queues"]
    counts = {"ready": 4, "scheduled": 3, "waiting": 2, "running": 0, "dead": 1}
    assert queue.items() >= (counts | {"name": "mail", "shed": 0, "held_keys": 1}).items()
    assert queue["oldest_age"] >= 0


def test_jobs_are_filtered_and_paged(shop, confirm, run_cli):
    dead = confirm.enqueue(1, "broken").id
    shop.drain()
    ready, other = confirm.enqueue(2).id, confirm.using(queue="other").enqueue(3).id

    def list_ids(options):
        return [job["id"] for job in run_cli(f"jobs --json {options}").json["jobs"]]

    assert list_ids("") == [dead, ready, other]
    assert list_ids("--state dead") == [dead]
    assert list_ids("--queue mail --state ready") == [ready]
    assert list_ids("--task shop.other") == []
    assert list_ids(f"--after {dead} --limit 1") == [ready]
    assert f"add --after {ready}" in run_cli("jobs --limit 2").text
    assert "did you mean 'mail'" in run_cli("jobs --queue mial").error_line


def test_arguments_that_only_look_like_a_message_are_listed(shop, confirm, run_cli):
    confirm.enqueue(1)
    run_cli("""enqueue odd '{"$":"message"}'""")
    assert '{"$":"message"}' in run_cli("jobs").text
    assert len(run_cli("jobs --json").json["jobs"]) == 2


def test_one_job_is_shown_with_its_traceback(shop, confirm, run_cli):
    job = confirm.using(headers={"trace": "abc"}).enqueue(1, "broken").id
    shop.drain()
    assert run_cli("jobs").text.endswith("ValueError: broken\n")
    text = run_cli("jobs", job).text
    assert ["headers", '{"trace":"abc"}'] in split_cells(text)
    assert "raise ValueError(error)" in text
    [job_json] = run_cli("jobs --json", job).json["jobs"]
    assert job_json["arguments"] == {"user": 1, "error": "broken"}
    assert [failure["attempt"] for failure in job_json["failures"]] == [1]
    assert "is dead" in run_cli("jobs --state ready", job).error_line
    assert f"no job {job + 1}" in run_cli("jobs", job + 1).error_line


def test_markup_and_escapes_are_shown_as_text(shop, confirm, run_cli):
    options = {
        "queue": "[bold]:smile:",
        "order_key": CONTROL_TEXT,
        "headers": {CONTROL_TEXT: CONTROL_TEXT},
    }
    job = confirm.using(**options).enqueue(1, CONTROL_TEXT).id
    shop.drain()
    for line in ("status", "status --json", "jobs", f"jobs {job}", "jobs --json"):
        text = run_cli(line).text
        assert text.replace("\n", "").isprintable()
        assert "[bold]:smile:" in text
    assert r"ValueError: [red]x[/blue]\x1b[2J\x9b\u202e\r" in run_cli("jobs").text
    assert run_cli("jobs --json").json["jobs"][0]["order_key"] == CONTROL_TEXT


def test_huge_ids_and_numbers_keep_every_digit(shop, url, store, run_cli):
    first = 2**62 + 1
    run_cli("enqueue shop.confirm")
    run_cli("cancel --all")
    if store == "sqlite":
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"), autocommit=True)) as database:
            database.execute("UPDATE sqlite_sequence SET seq = ?", [first - 1])
    else:
        with psycopg.connect(url) as database:
            database.execute(
                "SELECT setval(oid, %s) FROM pg_class WHERE relkind = 'S' AND relname LIKE 'job%%'",
                [first - 1],
            )
    arguments = '{"n":123456789012345678901234567890,"d":0.10000000000000000001}'
    assert run_cli("enqueue shop.confirm --json", arguments).json["ids"] == [first]
    assert split_cells(run_cli("jobs").text)[1][0] == str(first)
    [job] = json.loads(run_cli("jobs --json", first).text, parse_float=Decimal)["jobs"]
    assert (job["id"], job["arguments"]) == (first, json.loads(arguments, parse_float=Decimal))
    assert run_cli("cancel", first).text == "Cancelled 1 job.\n"


@pytest.mark.stores("sqlite")
def test_narrow_terminal_truncates_only_previews(shop, confirm, url, project):
    confirm.enqueue(1, "长" * 200)
    shop.drain()
    project.use_store(url)
    status, screen = run_on_terminal(project, "jobs", columns=80)
    _, row = strip_styles(screen).splitlines()
    assert status == 0
    assert row.split()[:4] == ["1", "mail", "shop.confirm", "dead"]
    assert row.count("…") == 2
    assert len(row) + row.count("长") <= 80
