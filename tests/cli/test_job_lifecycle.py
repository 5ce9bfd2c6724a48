"""`run-now`, `cancel --interrupt`, and the commands' `--partition` option."""

import asyncio
import threading

import pytest

import sendoff
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("sqlite", "postgres")


def test_run_now_makes_only_the_selected_scheduled_jobs_due(shop, confirm, run_cli):
    first, *_ = [confirm.using(delay=600, partition_key=key).enqueue(1) for key in "abbc"]
    assert run_cli("run-now", first.id).text == "Rescheduled 1 job.\n"
    assert run_cli("run-now --partition b --json").json == {"rescheduled": 2}
    assert "only delayed or retrying jobs" in run_cli("run-now", first.id).error_line
    assert run_cli("cancel --partition b --json").json == {"cancelled": 2}
    assert [(job.partition_key, job.state) for job in shop.jobs()] == [
        ("a", "ready"),
        ("c", "scheduled"),
    ]


def test_cancel_stops_a_running_job_only_with_interrupt(shop, run_cli, calls):
    @shop.task
    async def export_rows():
        calls.append("started")
        await asyncio.Event().wait()

    handle = export_rows.enqueue()
    with shop.worker(grace=0):
        wait_until(lambda: calls)
        assert "is running" in run_cli("cancel", handle.id).error_line
        assert run_cli("cancel --interrupt --json", handle.id).json == {"cancelled": 1}
        wait_until(lambda: not shop.jobs())


def test_partition_paused_before_its_queue_exists_is_listed_and_resumed(shop, run_cli):
    shop.reset_partition("other", "acme")
    shop.configure_partition("reports", "acme", paused=True)
    status = run_cli("status --json").json
    assert [queue["name"] for queue in status["queues"]] == ["reports"]
    assert [(item["key"], item["paused"]) for item in status["partitions"]] == [("acme", True)]
    assert "did you mean 'acme'" in run_cli("resume reports --partition acne").error_line
    assert run_cli("resume reports --partition acme").text.startswith("Resumed partition")
    assert "has no paused partition" in run_cli("resume reports --partition acme").error_line


def test_interrupted_job_is_explained_and_shows_its_progress(shop, run_cli):
    inspected = threading.Event()

    @shop.task
    def export_rows():
        sendoff.current().set_progress(3, total=10)
        assert inspected.wait(60)

    handle = export_rows.enqueue()
    with shop.worker():
        wait_until(handle.get_progress)
        handle.cancel(interrupt=True)
        assert "was cancelled and is still running" in run_cli("why", handle.id).text
        details = run_cli("jobs --json", handle.id).text
        assert 'progress   {"completed":3,"total":10' in run_cli("jobs", handle.id).text
        inspected.set()
    assert '"completed": 3' in details
