"""Processes that are killed or frozen, and handlers that kill or block their own."""

import os
import signal
from contextlib import closing

import pytest

from tests.supervisor.cluster import WorkerCluster, is_alive, is_frozen, signal_worker
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("sqlite", "postgres")


def test_killed_childs_job_runs_again_without_waiting_for_a_lease(project, url):
    with closing(WorkerCluster(project, url, lease=3600)) as cluster:
        cluster.add_code('app.queue("default", global_concurrency=1)')
        cluster.enqueue("hold", "first", "second", order_key="key")
        cluster.start_worker()
        os.kill(cluster.wait_for("start").pid, signal.SIGKILL)
        assert cluster.wait_for("start", "first", count=2).attempt == 1
        cluster.release()
        cluster.wait_until_empty()
        assert cluster.list_labels("end") == ["first", "second"]


def test_dead_workers_job_runs_again_though_it_holds_the_only_slot_and_its_key(project, url):
    with closing(WorkerCluster(project, url, lease=None)) as cluster:
        cluster.add_code('app.queue("default", global_concurrency=1)')
        cluster.enqueue("hold", "first", "second", order_key="key")
        worker = cluster.start_worker()
        cluster.wait_for("start")
        worker.signal_group(signal.SIGKILL)
        worker.wait()
        cluster.release()
        assert cluster.start_worker("--drain").wait(60) == 0
        ends = [(event.label, event.attempt) for event in cluster.list_events("end")]
        assert ends == [("first", 1), ("second", 1)]
        assert not cluster.app.jobs()


@pytest.mark.stores("sqlite")
def test_dead_worker_is_detected_though_no_child_lives_for_a_lease(cluster):
    cluster.add_code("import threading; threading.Timer(2, os._exit, [1]).start()")
    worker = cluster.start_worker()
    wait_until(lambda: "has started" in worker.output)
    cluster.wait_for_lease_expiry()


@pytest.mark.stores("sqlite")
def test_child_whose_supervisor_died_as_it_started_does_not_load_the_application(cluster):
    cluster.add_to_every_process("""
        import os, sys, time
        if "sendoff.cli.child" in sys.orig_argv:
            supervisor = os.getppid()
            print(os.getpid(), flush=True)
            while os.getppid() == supervisor:
                time.sleep(0.01)
    """)
    cluster.add_code('print("loaded", flush=True)')
    worker = cluster.start_worker()
    child = int(wait_until(lambda: worker.output))
    worker.kill()
    wait_until(lambda: not is_alive(child))
    assert worker.output == f"{child}\n"


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize("task", ["hold", "hold_gil"])
def test_no_child_outlives_its_supervisor(cluster, task):
    with cluster.block_gil_holders():
        cluster.enqueue(task)
        worker = cluster.start_worker()
        child = cluster.wait_for("start").pid
        worker.kill()
        wait_until(lambda: not is_alive(child))


def test_job_that_kills_its_process_ends_dead_and_concurrent_jobs_finish(cluster, store):
    cluster.enqueue("hold", "running")
    cluster.enqueue("quick", *range(100))
    [poison] = cluster.enqueue("segfault" if store == "sqlite" else "exhaust_memory", "poison")
    cluster.enqueue("quick", *range(100, 200))
    worker = cluster.start_worker("--drain")
    cluster.wait_for("start", "poison", count=2)
    cluster.release()
    assert worker.wait(90) == 0
    [job] = cluster.app.jobs()
    assert (job.id, job.state, job.attempts) == (poison.id, "dead", 0)
    assert "died 5 times, the last 2 while it ran alone" in job.failures[-1].error
    assert set(cluster.list_labels("end")) == {"running", *map(str, range(200))}
    assert {event.attempt for event in cluster.list_events("start")} == {1}
    assert len(cluster.list_events("start", "poison")) == 5


@pytest.mark.stores("sqlite", "postgres")
def test_jobs_run_concurrently_after_two_crashes_and_alone_after_three(cluster):
    cluster.enqueue("hold", *range(5))
    cluster.start_worker()
    for count in (5, 10, 15):
        os.kill(cluster.wait_for("start", count=count).pid, signal.SIGKILL)
    isolation_pid = cluster.wait_for("start", count=16).pid
    cluster.enqueue("quick", "later")
    cluster.wait_for("end", count=1)
    assert [event.pid for event in cluster.list_events("start")].count(isolation_pid) == 1
    cluster.release()
    cluster.wait_until_empty()


@pytest.mark.stores("sqlite")
def test_long_job_that_runs_alone_does_not_block_other_isolated_jobs(cluster):
    cluster.add_to_every_process(
        "from sendoff.supervisor import supervisor\nsupervisor.ISOLATION_WAIT_TIMEOUT = 1\n"
    )
    cluster.enqueue("hold", "first", "second")
    cluster.execute("UPDATE sendoff_jobs SET crashes = 3, is_isolated = 1")
    cluster.start_worker()
    cluster.wait_for("start", count=2)
    pids = {event.pid for event in cluster.list_events("start")}
    assert len(pids) == 2
    cluster.release()
    cluster.wait_until_empty()
    wait_until(lambda: not any(map(is_alive, pids)))


@pytest.mark.stores("sqlite")
def test_job_held_in_two_crashes_runs_in_another_process_while_others_run(cluster):
    cluster.enqueue("hold", "suspect")
    cluster.start_worker()
    for count in (1, 2):
        os.kill(cluster.wait_for("start", count=count).pid, signal.SIGKILL)
    isolation_pid = cluster.wait_for("start", count=3).pid
    cluster.enqueue("quick", *range(20))
    cluster.wait_for("end", count=20)
    assert isolation_pid not in {event.pid for event in cluster.list_events("end")}
    cluster.release()
    cluster.wait_until_empty()
    wait_until(lambda: not is_alive(isolation_pid))


@pytest.mark.stores("sqlite")
def test_crash_in_the_very_first_job_is_not_mistaken_for_a_broken_application(cluster):
    cluster.add_code("""
        from sendoff.worker.worker import Worker
        start = Worker.start

        def start_slowly(worker, loop):
            start(worker, loop)
            wait_for_release("startup")

        Worker.start = start_slowly
    """)
    cluster.enqueue("segfault")
    cluster.start_worker()
    assert cluster.wait_for("start", count=2).attempt == 1


def test_handlers_that_block_the_loop_or_hold_the_gil_keep_their_jobs(cluster):
    with cluster.block_gil_holders():
        cluster.enqueue("block_loop")
        cluster.start_worker()
        cluster.wait_for("start")
        cluster.enqueue("hold_gil")
        cluster.wait_for("start", count=2)
        cluster.start_ready_worker()
        cluster.wait_for_lease_expiry()
        cluster.wait_for_lease_expiry()
    cluster.release()
    cluster.wait_until_empty()
    assert cluster.list_labels("start") == ["block_loop", "hold_gil"]


def test_frozen_workers_results_are_rejected_once_its_jobs_are_reassigned(cluster):
    cluster.execute("CREATE TABLE charges (process integer)")
    [answer] = cluster.enqueue("answer")
    cluster.enqueue("charge")
    worker = cluster.start_worker()
    frozen_pid = cluster.wait_for("start", count=2).pid
    cluster.freeze(lambda number: signal_worker(worker, frozen_pid, number), frozen_pid)
    cluster.start_worker()
    successor_pid = cluster.wait_for("start", count=4).pid
    cluster.release(frozen_pid)
    signal_worker(worker, frozen_pid, signal.SIGCONT)
    wait_until(lambda: not is_alive(frozen_pid))
    assert [job.state for job in cluster.app.jobs()] == ["running", "running"]
    cluster.release()
    wait_until(lambda: [job.state for job in cluster.app.jobs()] == ["done"])
    assert cluster.app.jobs(answer.id)[0].result == str(successor_pid)
    assert cluster.execute("SELECT * FROM charges") == [(successor_pid,)]
    wait_until(lambda: worker.output.count("has started") == 2)


def test_frozen_child_starts_nothing_that_it_had_prefetched(cluster):
    cluster.add_code("""
        import signal, time
        app.queue("default", concurrency=1)

        @register_task
        def freeze(label: str):
            if not Path("froze").exists():
                record_event("start", label)
                Path("froze").touch()
                signal.raise_signal(signal.SIGSTOP)
                # If it held the write lock, it is resumed briefly, and must stay in this job.
                while not Path("resumed").exists():
                    time.sleep(0.001)
    """)
    # So many quick jobs come first that the freeze falls in the middle of a large claim.
    cluster.enqueue("quick", *range(300))
    cluster.enqueue("freeze")
    cluster.enqueue("quick", *range(300, 600))
    worker = cluster.start_worker()
    frozen_pid = cluster.wait_for("start", "freeze").pid
    # A supervisor that runs would kill its frozen child.
    worker.send_signal(signal.SIGSTOP)
    wait_until(lambda: is_frozen(frozen_pid))
    cluster.freeze(lambda number: os.kill(frozen_pid, number), frozen_pid)
    cluster.start_worker()
    cluster.wait_until_empty()
    starts = cluster.list_events("start")
    cluster.project.write_file("resumed", "")
    os.kill(frozen_pid, signal.SIGCONT)
    wait_until(lambda: not is_alive(frozen_pid))
    assert cluster.list_events("start") == starts
