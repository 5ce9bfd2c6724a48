"""Starting, restarting, reloading and stopping `sendoff worker`."""

import os
import signal
import time
from importlib.resources import files

import pytest

from sendoff.supervisor.supervisor import MIN_STABLE_UPTIME, RestartThrottle
from tests.supervisor.cluster import is_alive, list_started_pids
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("sqlite")


def assert_released(cluster, count):
    jobs = [(job.state, job.attempts, job.crashes, job.failures) for job in cluster.app.jobs()]
    assert jobs == [("ready", 0, 0, [])] * count
    assert not any(is_alive(event.pid) for event in cluster.list_events("start"))


def test_each_process_runs_jobs_and_only_a_dead_one_is_replaced(cluster):
    cluster.add_code('app.queue("default", concurrency=1)')
    cluster.enqueue("hold", *range(3))
    worker = cluster.start_worker("--processes", 3)
    victim = cluster.wait_for("start", count=3)
    assert len({event.pid for event in cluster.list_events("start")}) == 3
    os.kill(victim.pid, signal.SIGKILL)
    assert cluster.wait_for("start", count=4).label == victim.label
    wait_until(lambda: len(list_started_pids(worker)) == 4)
    assert [pid for pid in list_started_pids(worker) if not is_alive(pid)] == [victim.pid]


def test_restarts_are_immediate_then_slow_to_a_few_seconds_until_a_child_lasts():
    throttle = RestartThrottle()

    def get_restart_delay(uptime):
        throttle.record_exit(uptime)
        return throttle.next_start_at - time.monotonic()

    delays = [get_restart_delay(0) for _ in range(2000)]
    assert max(delays[:3]) <= 0
    assert 2 < max(delays) <= 3
    assert get_restart_delay(MIN_STABLE_UPTIME) <= 0


def test_children_that_keep_dying_are_restarted_after_a_delay(cluster):
    worker = cluster.start_worker()
    for index in range(7):
        [victim] = wait_until(lambda index=index: list_started_pids(worker)[index:])
        killed_at = time.monotonic()
        os.kill(victim, signal.SIGKILL)
    cluster.enqueue("quick")
    assert cluster.wait_for("end").at - killed_at > 1


@pytest.mark.parametrize(
    ("signal_number", "whole_group"),
    [(signal.SIGTERM, False), (signal.SIGTERM, True), (signal.SIGINT, True)],
    ids=["kill", "systemd", "ctrl-c"],
)
def test_signal_lets_running_jobs_finish_and_starts_no_others(cluster, signal_number, whole_group):
    cluster.add_code('app.queue("default", concurrency=2)')
    cluster.enqueue("hold")
    cluster.enqueue("hold_async")
    cluster.enqueue("quick", *range(3))
    worker = cluster.start_worker("--grace", 3600)
    cluster.wait_for("start", count=2)
    (worker.signal_group if whole_group else worker.send_signal)(signal_number)
    wait_until(lambda: "stopped claiming" in worker.output)
    cluster.release()
    assert worker.wait(30) == 0
    assert sorted(cluster.list_labels("end")) == ["hold", "hold_async"]
    assert_released(cluster, 3)


@pytest.mark.stores("sqlite", "postgres")
def test_jobs_that_exceed_the_grace_period_are_released_without_counting_an_attempt(cluster):
    for task in ("hold", "hold_async", "run_program"):
        cluster.enqueue(task)
    worker = cluster.start_worker("--grace", 0.2)
    cluster.wait_for("start", count=3)
    worker.terminate()
    assert worker.wait(30) == 0
    assert_released(cluster, 3)


@pytest.mark.parametrize("task", ["hold", "hold_gil"])
def test_second_signal_skips_the_grace_period(cluster, task):
    with cluster.block_gil_holders():
        cluster.enqueue(task)
        worker = cluster.start_worker("--grace", 3600)
        cluster.wait_for("start")
        worker.terminate()
        wait_until(lambda: "signal again to stop now" in worker.output)
        worker.terminate()
        assert worker.wait(30) == 0
        assert_released(cluster, 1)


def test_signal_during_a_slow_import_is_an_ordinary_stop(cluster):
    cluster.add_code('print("importing", flush=True); time.sleep(100)')
    worker = cluster.start_worker("--grace", 3600)
    wait_until(lambda: "importing" in worker.output)
    worker.signal_group(signal.SIGTERM)
    assert worker.wait(30) == 0


def test_handler_can_terminate_a_process_that_it_forked(cluster):
    cluster.enqueue("end_own_fork")
    assert cluster.start_worker("--drain").wait(30) == 0
    assert cluster.list_labels("end") == ["end_own_fork"]


@pytest.mark.stores("sqlite", "postgres")
def test_drain_runs_what_is_due_once_and_leaves_the_rest(cluster):
    cluster.enqueue("quick", *range(500))
    cluster.enqueue("quick", *range(500, 520), order_key="key")
    [later] = cluster.enqueue("quick", "later", delay=3600)
    assert cluster.start_worker("--drain", "--processes", 3).wait(60) == 0
    assert sorted(map(int, cluster.list_labels("end"))) == list(range(520))
    assert [job.id for job in cluster.app.jobs()] == [later.id]


def test_reload_loads_new_code_survives_an_import_error_and_lets_old_jobs_finish(cluster):
    cluster.enqueue("hold")
    worker = cluster.start_worker("--reload", "--grace", 3600)
    old = cluster.wait_for("start").pid
    cluster.add_code("import helpers")
    wait_until(lambda: "waiting for the code to change" in worker.output)
    cluster.project.write_file("helpers.py", "")
    cluster.enqueue("quick")
    assert cluster.wait_for("end", "quick").pid != old
    cluster.release()
    assert cluster.wait_for("end", "hold").pid == old
    worker.terminate()
    assert worker.wait(30) == 0


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("1 / 0", "importing shop raised ZeroDivisionError"),
        ("os._exit(0)", "died (exit status 0) while loading the application"),
    ],
)
def test_worker_that_cannot_load_the_application_exits_non_zero(cluster, code, message):
    cluster.add_code(code)
    worker = cluster.start_worker("--processes", 2)
    assert worker.wait(30) == 1
    assert worker.output.count(message) == 1


@pytest.mark.stores("sqlite", "postgres")
def test_worker_whose_store_is_removed_exits_non_zero(cluster, store):
    worker = cluster.start_ready_worker()
    # DROP SCHEMA alone locks the tables one by one, and can deadlock against the worker.
    lock_tables = files("sendoff").joinpath("stores/postgres/upgrade/lock_tables.sql").read_text()
    drop_schema = f"{lock_tables} DROP SCHEMA sendoff CASCADE"
    cluster.execute(drop_schema if store == "postgres" else "DROP TABLE sendoff_schema")
    assert worker.wait(60) == 1
    assert "has been removed" in worker.output


@pytest.mark.stores("postgres")
def test_worker_that_may_not_write_to_its_store_exits_non_zero(cluster):
    cluster.app.status()
    worker = cluster.start_worker(url=f"{cluster.url}?options=-cdefault_transaction_read_only%3Don")
    assert worker.wait(30) == 1
    assert "read-only" in worker.output


def test_worker_needs_no_temporary_directory(cluster):
    cluster.add_to_every_process("import tempfile; tempfile.tempdir = 'missing'")
    cluster.enqueue("quick")
    assert cluster.start_worker("--drain").wait(30) == 0
    assert cluster.list_labels("end") == ["quick"]
