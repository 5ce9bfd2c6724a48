"""Children that stop running jobs without exiting, and the subprocesses of handlers."""

import os
import signal
import subprocess
import sys
import termios
from contextlib import ExitStack
from fcntl import ioctl

import httpx
import pytest

from harness.ports import find_free_port
from tests.supervisor.cluster import is_alive, list_started_pids
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("sqlite")


def get_readiness(port):
    return httpx.get(f"http://127.0.0.1:{port}/health/ready", trust_env=False).text


def test_process_whose_loop_a_background_task_blocks_is_replaced(cluster):
    cluster.add_code("""
        @register_task
        async def block_later(label: str):
            record_event("start", label)
            asyncio.get_running_loop().call_later(0.1, wait_for_release, "background")
    """)
    cluster.enqueue("block_later")
    worker = cluster.start_worker("--metrics-port", port := find_free_port())
    blocked_pid = cluster.wait_for("start").pid
    wait_until(lambda: "blocked event loop" in get_readiness(port))
    cluster.release("next")
    cluster.enqueue("hold_async", "next")
    assert cluster.wait_for("end", "next").pid != blocked_pid
    wait_until(lambda: get_readiness(port) == "ok\n")
    assert "its event loop has been blocked" in worker.output


def test_frozen_child_is_not_ready_and_is_replaced(cluster):
    cluster.enqueue("hold")
    worker = cluster.start_worker("--metrics-port", port := find_free_port())
    frozen_pid = cluster.wait_for("start").pid
    os.kill(frozen_pid, signal.SIGSTOP)
    wait_until(lambda: "frozen" in get_readiness(port))
    assert cluster.wait_for("start", count=2).attempt == 1
    assert not is_alive(frozen_pid)
    assert len(list_started_pids(worker)) == 2


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGHUP])
def test_terminal_signal_spares_the_subprocess_of_a_running_job(cluster, signal_number):
    cluster.add_code("""
        @register_task
        def convert(label: str):
            script = "touch running; until [ -e release-all ]; do sleep 0.02; done"
            with record_run(label):
                subprocess.run(["sh", "-c", script], check=True)
    """)
    cluster.enqueue("convert")
    worker = cluster.start_worker("--grace", 3600)
    wait_until((cluster.project.directory / "running").exists)
    worker.signal_group(signal_number)
    wait_until(lambda: "stopped claiming" in worker.output)
    cluster.release()
    assert worker.wait(30) == 0
    assert not cluster.app.jobs()


def test_subprocess_that_reads_the_terminal_does_not_hang(cluster):
    cluster.add_code("""
        @register_task
        def prompt(label: str):
            with record_run(label):
                subprocess.run(["sh", "-c", "read answer; read answer < /dev/tty"])
    """)
    cluster.enqueue("prompt")
    with ExitStack() as stack:
        for descriptor in (descriptors := os.openpty()):
            stack.callback(os.close, descriptor)
        subprocess.run(
            [sys.executable, "-m", "sendoff", "worker", "shop:app", "--drain"],
            cwd=cluster.project.directory,
            env=cluster.project.environment,
            stdin=descriptors[1],
            start_new_session=True,
            preexec_fn=lambda: ioctl(0, termios.TIOCSCTTY, 0),
            timeout=60,
            check=True,
        )
    assert cluster.list_labels("end") == ["prompt"]


@pytest.mark.parametrize("task", ["run_program", "run_detached_program"])
def test_subprocess_of_a_crashed_attempt_ends_before_the_job_runs_again(cluster, task):
    cluster.enqueue(task)
    worker = cluster.start_worker()
    program_pid = cluster.wait_for("start").pid
    os.kill(list_started_pids(worker)[0], signal.SIGKILL)
    cluster.wait_for("start", count=2)
    assert not is_alive(program_pid)
    worker.terminate()
    wait_until(lambda: "signal again" in worker.output)
    worker.terminate()
    assert worker.wait(30) == 0
    assert not is_alive(cluster.wait_for("start", count=2).pid)


def test_subprocess_ends_with_a_killed_supervisor(cluster):
    cluster.enqueue("run_program")
    worker = cluster.start_worker()
    program_pid = cluster.wait_for("start").pid
    worker.kill()
    wait_until(lambda: not is_alive(program_pid))


def test_only_processes_that_the_supervisor_did_not_start_are_reaped(project):
    source = """
        import os, subprocess
        from sendoff.runtime.process_tree import reap_orphans
        orphan = subprocess.Popen(["true"])
        child = subprocess.Popen(["sh", "-c", "read _; exit 7"], stdin=subprocess.PIPE)
        os.waitid(os.P_PID, orphan.pid, os.WEXITED | os.WNOWAIT)
        reap_orphans({child.pid})
        child.stdin.close()
        assert os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT).si_pid == child.pid
        reap_orphans({child.pid})
        assert child.wait() == 7
    """
    result = project.run_python(project.write_file("init.py", source))
    assert result.returncode == 0, result.stderr
