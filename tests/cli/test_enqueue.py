import json
from datetime import datetime
from pathlib import Path

import pytest

from tests.cli.terminal import HIDE_CURSOR, SHOW_CURSOR, run_on_terminal

pytestmark = pytest.mark.stores("sqlite", "postgres")
on_sqlite = pytest.mark.stores("sqlite")

VALID_LINE = '{"task": "shop.confirm", "arguments": {"user": 7}}'


def write_job_file(*lines):
    Path("jobs.jsonl").write_text("".join(f"{line}\n" for line in lines), "utf-8")


def list_stored_arguments(app):
    return [json.loads(job.payload) for job in app.jobs(limit=10_000)]


def test_options_are_written_on_the_job(shop, run_cli):
    options = "--queue mail --priority -5 --order-key k --at 2099-01-31T09:00+01:00 --expires 60"
    text = run_cli(f"enqueue shop.confirm {options}", '{"user": 7}').text
    [job] = shop.jobs()
    assert text == f'Enqueued job {job.id} in queue "mail".\n'
    assert (job.priority, job.order_key, job.payload) == (-5, "k", '{"user":7}')
    assert job.due_at == datetime.fromisoformat("2099-01-31T08:00Z").timestamp()
    assert job.expires_at == pytest.approx(job.created_at + 60, abs=0.01)


def test_job_goes_to_the_queue_that_its_task_has_used(shop, confirm, run_cli):
    confirm.enqueue(1)
    result = run_cli("enqueue shop.confirm", '{"user": 2}')
    assert ('"mail"' in result.text, result.err) == (True, "")
    shop.drain()
    assert shop.jobs() == []
    confirm.using(queue="other").enqueue(1)
    assert "several queues (mail, other)" in run_cli("enqueue shop.confirm").error_line


def test_names_that_look_misspelled_get_a_note(shop, confirm, run_cli):
    confirm.enqueue(1)
    assert "'shop.confrim' is new to this store" in run_cli("enqueue shop.confrim").err
    for queue in ("MAIL", " mail ", "mail."):
        assert "did you mean 'mail'" in run_cli("enqueue shop.confirm --queue", queue).err
    assert run_cli("enqueue shop.confirm --queue reports").err == ""


def test_app_validates_the_job_and_supplies_task_options(shop, shop_module, run_cli):
    assert "did you mean 'shop.confirm'" in run_cli("enqueue shop.confrim --app shop").error_line
    assert "$.user" in run_cli("enqueue shop.confirm --app shop", '{"user": "7"}').error_line
    run_cli("enqueue shop.confirm --app shop:app", '{"user": 7}')
    assert [(job.queue, job.priority) for job in shop.jobs()] == [("mail", 3)]


def test_repeated_idempotency_key_names_the_first_job(shop, run_cli):
    [first] = run_cli("enqueue shop.confirm --idempotency-key k --json").json["ids"]
    assert f"job {first} has this" in run_cli("enqueue shop.confirm --idempotency-key k").text
    assert len(shop.jobs()) == 1


def test_file_is_stored_in_order_and_its_lines_override_the_options(shop, run_cli):
    write_job_file(
        VALID_LINE,
        '{"task": "a", "queue": "own", "priority": 9, "headers": {"n": "1"}, "order_key": "null"}',
        '{"task": "b", "idempotency_key": "k", "at": "2001-01-01T00:00:00Z"}',
        '{"task": "b", "idempotency_key": "k"}',
    )
    report = run_cli("enqueue --file jobs.jsonl --queue mail --priority 1 --delay 600 --json").json
    jobs = shop.jobs()
    ids = [job.id for job in jobs]
    assert report == {"accepted": 3, "duplicate": 1, "shed": 0, "ids": [*ids, ids[2]]}
    assert [(job.task, job.queue, job.priority, job.state) for job in jobs] == [
        ("shop.confirm", "mail", 1, "scheduled"),
        ("a", "own", 9, "scheduled"),
        ("b", "mail", 1, "ready"),
    ]
    assert (jobs[1].headers, jobs[1].order_key) == ('{"n":"1"}', "null")


def test_file_respects_the_capacity_of_stored_queues(shop, run_cli):
    shop.queue("strict", capacity=2, overflow="reject")
    shop.queue("leaky", capacity=2, overflow="shed")
    shop.drain()
    write_job_file(VALID_LINE, VALID_LINE, VALID_LINE)
    assert 'queue "strict"' in run_cli("enqueue --file jobs.jsonl --queue strict").error_line
    assert shop.jobs() == []
    assert run_cli("enqueue --file jobs.jsonl --queue leaky").text == "Enqueued 2 jobs, 1 shed.\n"


def test_standard_input_is_read(shop, url, project):
    project.use_store(url)
    users = [{"user": user} for user in range(3000)]
    lines = "\n".join(map(json.dumps, users))
    result = project.run_sendoff(
        "enqueue", "shop.confirm", "--queue=mail", "--file", "-", input=lines
    )
    assert (result.stdout, result.stderr) == ("Enqueued 3,000 jobs.\n", "")
    assert list_stored_arguments(shop) == users


@on_sqlite
@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ('{"task": "a", "arguments": {"n": NaN}}', "at 'NaN}}'"),
        ("// exported on Monday", "at '// exported on Monday'"),
        ("```json", "at '```json'"),
        ('{"task": "a",}', "trailing comma"),
        ('{"task": "a", "argu', "truncated"),
        (VALID_LINE + VALID_LINE, "trailing characters"),
        (f"[{VALID_LINE}]", "this is an array"),
        ("[", "this is an array"),
        ('{"user": 7}', '"task" is missing'),
        ('{"task": "a", "argumens": {}}', "did you mean 'arguments'"),
        ('{"task": "a", "arguments": [7]}', "one JSON object"),
        ('{"task": "a", "priority": 1.5}', "$.priority"),
        ('{"task": "a", "at": "2030-01-31T09:00:00"}', "timezone"),
        ('{"task": "a", "at": "01/02/2030"}', "$.at"),
        ('{"task": "a", "delay": -1}', "0 s or more"),
        ('{"task": "a\\u001b[2J"}', "printable"),
        pytest.param('{"task": "a", "arguments": ' + "[" * 200_000, "JSON object", id="deep"),
        pytest.param(VALID_LINE.replace("7", f'"{"x" * 2**20}"'), "payload_limit", id="large"),
    ],
)
def test_invalid_line_is_reported_and_nothing_is_stored(shop, run_cli, line, reason):
    write_job_file(VALID_LINE, "", line, VALID_LINE)
    error_line = run_cli("enqueue --file jobs.jsonl").error_line
    assert error_line.startswith("sendoff: line 3: ")
    assert reason in error_line
    assert shop.jobs() == []


@on_sqlite
@pytest.mark.parametrize(
    "layout", ["{0}\n{0}", "\ufeff{0}\r\n{0}\r\n", "{0}\r{0}\r", "\n  {0}\t\n \n{0}\n\n"]
)
@pytest.mark.parametrize("priority", ["5", "5.0", '"5"'])
def test_line_endings_bom_and_number_formats_are_accepted(shop, run_cli, layout, priority):
    line = f'{{"task": "a", "arguments": {{"name": "Zoë\u2028"}}, "priority": {priority}}}'
    Path("jobs.jsonl").write_bytes(layout.format(line).encode())
    assert run_cli("enqueue --file jobs.jsonl").text == "Enqueued 2 jobs.\n"
    assert list_stored_arguments(shop) == [{"name": "Zoë\u2028"}] * 2
    assert [job.priority for job in shop.jobs()] == [5, 5]


@on_sqlite
def test_unusable_input_is_refused(shop, run_cli):
    write_job_file(VALID_LINE)
    Path("wide.jsonl").write_text(VALID_LINE, "utf-16")
    for line, reason in {
        "": "pass a task",
        "a {} --file jobs.jsonl": "pass a task",
        "a ''": "one JSON object",
        "a user=7": "at 'user=7'",
        """a '{"name": "Zo\udceb"}'""": "utf-8",
        "a --delay 1 --at 2030-01-01T00:00Z": "pass only one",
        "a --app shop --url sqlite:///x.db": "mutually exclusive",
        "shop.confirm --file jobs.jsonl": "omit TASK",
        "--file jobs.jsonl --idempotency-key k": "a key on each line",
        "--file missing.jsonl": "cannot read missing.jsonl",
        "--file .": "cannot read .",
        "--file wide.jsonl": "save it as UTF-8",
    }.items():
        assert reason in run_cli(f"enqueue {line}").error_line
    assert shop.jobs() == []


@on_sqlite
@pytest.mark.parametrize(("last", "ending"), [(VALID_LINE, "Enqueued 2 jobs."), ("{", "line 2")])
def test_terminal_shows_a_progress_bar_and_restores_the_cursor(shop, url, project, last, ending):
    project.use_store(url)
    write_job_file(VALID_LINE, last)
    _, screen = run_on_terminal(project, "enqueue", "--file", "jobs.jsonl")
    assert "Checking" in screen
    assert screen.rindex(HIDE_CURSOR) < screen.rindex(SHOW_CURSOR) < screen.index(ending)


def test_debounce_flags_apply_to_every_line(shop, run_cli):
    write_job_file('{"user": 7}', '{"user": 8}')
    run_cli("enqueue shop.confirm --file jobs.jsonl --debounce-key a --debounce-delay 60")
    shop.drain()
    [job] = shop.jobs()
    assert (job.state, job.debounce_key, json.loads(job.payload)) == ("scheduled", "a", {"user": 8})
    assert job.due_at == pytest.approx(job.created_at + 60, abs=0.01)
    assert f"replaced by job {job.id}, which has debounce key a" in run_cli("why 1").text
