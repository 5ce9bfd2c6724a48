"""How commands handle invalid URLs and options, passwords, and unusable output streams."""

import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psycopg
import pytest

from sendoff.cli.main import COMMANDS

STORE_COMMANDS = ("status", "jobs", "enqueue a", "retry 1", "purge --all", "cancel 1", "pause a")
PASSWORD = "hunter2"


@pytest.mark.parametrize("command", COMMANDS)
def test_command_has_help_and_is_in_the_reference(run_cli, command, pytestconfig):
    assert f"Usage: sendoff {command}" in run_cli(f"{command} --help").text
    assert f"`sendoff {command}" in (pytestconfig.rootpath / "docs/commands.md").read_text("utf-8")


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("stauts", 'Did you mean "status"'),
        ("status --jsno", "Unknown option: --jsno"),
        ("status mail", 'Unexpected argument "mail"'),
        ("status --url", "requires an argument"),
        ("status --url jobs.db", "no scheme"),
        ("status --url ''", "no scheme"),
        ("status --url mysql://", "no store for mysql://"),
        ("status --url sqlite://jobs.db", "three slashes"),
        ("status --url memory://", "inside one process"),
        ("status --url sqlite:///.", "cannot use"),
        ("status sqlite:///jobs.db", "goes after --url"),
        ("migrate --url sqlite:///missing/jobs.db", "check that its directory exists"),
        ("migrate --sql --url memory://", "inside one process"),
        ("jobs --state failed", '"dead"'),
        ("jobs 1.5", "'1.5' is not a job id"),
        (f"jobs {2**63}", "is not a job id"),
        ("jobs --limit 1.5", "--limit: '1.5' is not an integer"),
        ("enqueue a --delay 5y", "--delay: '5y' is not a duration"),
        ("enqueue a --at 2030-01-31T09:00", "is not a timestamp with a time zone"),
        ("worker", "MODULE:APP"),
        ("worker shop --processes 0", "from 1 to 256"),
        ("worker shop --grace nan", "0 s or more"),
        ("\x1b[2J", r"\x1b[2J"),
    ],
)
def test_usage_error_prints_one_line_and_creates_nothing(run_cli, tmp_path, line, reason):
    result = run_cli(line)
    assert reason in result.error_line
    assert result.out == ""
    assert list(tmp_path.iterdir()) == []


@pytest.mark.stores("sqlite", "postgres")
def test_missing_store_is_not_created(run_cli, url, store, tmp_path):
    for line in STORE_COMMANDS:
        assert "sendoff migrate" in run_cli(line, "--url", url).error_line
    assert list(tmp_path.iterdir()) == []
    if store == "postgres":
        with psycopg.connect(url) as database:
            assert database.execute("SELECT to_regnamespace('sendoff')").fetchone() == (None,)


def test_unrelated_database_is_not_modified(run_cli, tmp_path):
    file = tmp_path / "sendoff.db"
    with closing(sqlite3.connect(file)) as database:
        database.execute("CREATE TABLE users (name)")
    before = file.read_bytes()
    for line in STORE_COMMANDS:
        assert "no Sendoff store" in run_cli(line).error_line
    assert file.read_bytes() == before


def test_url_option_overrides_the_environment(run_cli, monkeypatch, tmp_path):
    monkeypatch.setenv("SENDOFF_URL", "sqlite:///environment.db")
    assert str(tmp_path / "environment.db") in run_cli("migrate").text
    assert str(tmp_path / "option.db") in run_cli("migrate --url=sqlite:///option.db").text


@pytest.mark.parametrize(
    "url_template",
    [
        "postgresql://postgres:hunter2@{server}/{name}",
        "postgresql://postgres@{server}/{name}?password=hunter2",
        "postgresql://stranger:hunter2@{server}/{name}",
        "postgresql://postgres:hunter2@{server}/missing",
        "postgresql://postgres:hunter2%zz@{server}/{name}",
        "postgresql://postgres:my hunter2@{server}/{name}",
        "postgresql://postgres:hunter2@{server}/{name}?unknown=1",
        "mysql://postgres:my hunter2@{server}/{name}",
        "dbname={name} password=hunter2",
    ],
)
def test_password_is_never_shown(run_cli, postgres_url, url_template):
    server, name = postgres_url.rpartition("@")[2].split("/")
    url = url_template.format(server=server, name=name)
    for line in ("status --url", "migrate --url", "migrate --json --url", "status", "jobs", ""):
        result = run_cli(line, url)
        assert result.out or result.err
        assert PASSWORD not in result.out + result.err


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize("line", ["enqueue", "pause", "enqueue --file", "worker"])
def test_positional_url_is_neither_stored_nor_shown(shop, run_cli, line):
    error_line = run_cli(line, f"postgresql://me:{PASSWORD}@/shop").error_line
    assert PASSWORD not in error_line
    assert shop.jobs() == []


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize("line", ["status", "jobs --json", "migrate --sql", "--help"])
def test_closed_pipe_ends_the_command_quietly(shop, confirm, line):
    shop.enqueue_many(confirm.job(user) for user in range(100))
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "sendoff", *line.split()]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert result.stderr == b""
    assert result.returncode != 0


@pytest.mark.stores("sqlite")
def test_unencodable_character_is_escaped(shop, confirm, url, project):
    confirm.using(queue="邮件").enqueue(1)
    project.use_store(url)
    project.environment["PYTHONIOENCODING"] = "ascii"
    assert r"\u90ae\u4ef6" in project.run_sendoff("status").stdout


@pytest.mark.stores("sqlite")
def test_unwritable_output_prints_one_error_line(shop):
    with Path(os.devnull).open() as read_only:
        command = [sys.executable, "-m", "sendoff", "status"]
        result = subprocess.run(command, stdout=read_only, stderr=subprocess.PIPE, text=True)
    [line] = result.stderr.splitlines()
    assert (result.returncode, line[:9]) == (1, "sendoff: ")
