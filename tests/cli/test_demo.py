import os
import re
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from sendoff.cli.demo import mail
from sendoff.cli.demo.records import DATABASE, DemoDatabase
from tests.cli.terminal import HIDE_CURSOR, SHOW_CURSOR, run_on_terminal, strip_styles
from tests.support.waiting import wait_until


@pytest.fixture
def temp_directory(project, tmp_path_factory):
    """The parent of the demo's temporary directory."""
    directory = tmp_path_factory.mktemp("scratch")
    project.environment["TMPDIR"] = str(directory)
    return directory


def has_group_exited(group_id):
    try:
        os.killpg(group_id, 0)
    except ProcessLookupError:
        return True
    return False


def test_piped_demo_prints_plain_lines_and_leaves_no_files(project, temp_directory):
    project.use_store(f"sqlite:///{project.directory}/mine.db")
    demo = project.run_sendoff("demo")
    assert (demo.returncode, demo.stderr) == (0, "")
    assert all(line.isprintable() and len(line) <= 80 for line in demo.stdout.split("\n"))
    killed_pid = re.search(r"kill -9 (\d+)", demo.stdout)[1]
    assert re.search(r"Process (\d+) takes over", demo.stdout)[1] != killed_pid
    assert "a dead letter after 4 attempts" in demo.stdout
    counts = dict(re.findall(r"^  (\w[\w ]+?) +(\d+)   ", demo.stdout, re.MULTILINE))
    del counts["Sent twice"]
    assert counts == {
        "Users stored": "300",
        "Got their email": "299",
        "Dead letters": "1",
        "Lost": "0",
        "Sent in error": "0",
        "Workflow steps": "15",
    }
    assert [*project.directory.iterdir(), *temp_directory.iterdir()] == []


def test_demo_shows_live_progress_on_a_terminal(project):
    status, screen = run_on_terminal(project, "demo")
    assert status == 0
    assert len(set(re.findall(r"Delivered\D+(\d+)/300", strip_styles(screen)))) > 3
    assert "Nothing was lost." in screen
    assert screen.rindex(SHOW_CURSOR) > screen.rindex(HIDE_CURSOR)


@pytest.mark.parametrize(
    ("signal_number", "to_group", "trigger_text"),
    [
        (signal.SIGINT, True, "people sign up"),
        (signal.SIGINT, True, "is sending emails"),
        (signal.SIGTERM, False, "is sending emails"),
        (signal.SIGHUP, True, "is sending emails"),
    ],
)
def test_interrupted_demo_leaves_no_file_or_process(
    project, temp_directory, signal_number, to_group, trigger_text
):
    demo = project.start_sendoff("demo")
    wait_until(lambda: trigger_text in demo.output)
    (demo.signal_group if to_group else demo.send_signal)(signal_number)
    assert demo.wait(60) == 128 + signal_number
    assert "Traceback" not in demo.output
    assert "Nothing was lost" not in demo.output
    assert list(temp_directory.iterdir()) == []
    wait_until(lambda: has_group_exited(demo.pid))


def test_demo_cleans_up_when_its_output_pipe_closes(project, temp_directory):
    with subprocess.Popen(
        [sys.executable, "-m", "sendoff", "demo"],
        env=project.environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        process_group=0,
    ) as demo:
        demo.stdout.readline()
        demo.stdout.close()
        assert demo.stderr.read() == b""
    assert list(temp_directory.iterdir()) == []
    wait_until(lambda: has_group_exited(demo.pid))


def test_counts_detect_lost_and_unexpected_emails(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with closing(DemoDatabase(tmp_path)) as records:
        with closing(sqlite3.connect(DATABASE, autocommit=True)) as database:
            database.execute("INSERT INTO users VALUES ('served@x'), ('forgotten@x')")
        for address in ("served@x", "stranger@x"):
            mail.send_email(address, attempt=3)
        results = records.read_counts()
    assert (results.delivered, results.lost, results.unexpected) == (
        {"served@x"},
        {"forgotten@x"},
        {"stranger@x"},
    )
