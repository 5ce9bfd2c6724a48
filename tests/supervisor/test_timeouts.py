"""Under a supervisor, a handler that times out is stopped whatever it is doing."""

import re

import pytest

from sendoff.monitoring.snapshot import StoreSnapshot
from sendoff.supervisor.replica import MAX_PROCESSES
from tests.supervisor.cluster import is_alive, list_started_pids
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("sqlite")


def assert_timed_out_twice(cluster):
    [job] = wait_until(lambda: cluster.app.jobs(state="dead"), timeout=60)
    assert [failure.attempt for failure in job.failures] == [1, 2]
    assert all("exceeded its timeout of 0.5 s" in failure.error for failure in job.failures)
    assert [event.attempt for event in cluster.list_events("start", job.task)] == [1, 2]


@pytest.mark.parametrize("task", ["ignore_cancelling", "hold_gil", "run_program", "hold_thread"])
def test_timed_out_handler_with_no_concurrent_jobs_is_stopped_without_a_grace_period(cluster, task):
    with cluster.block_gil_holders():
        cluster.enqueue(f"short_timeout_{task}")
        cluster.start_worker("--grace", 3600)
        first = cluster.wait_for("start")
        cluster.wait_for("start", count=2)
        assert not is_alive(first.pid)
        assert_timed_out_twice(cluster)


def test_async_handler_is_cancelled_and_its_process_lives(cluster):
    cluster.enqueue("short_timeout_hold_async")
    cluster.start_worker()
    assert_timed_out_twice(cluster)
    assert all(is_alive(event.pid) for event in cluster.list_events("start"))


@pytest.mark.stores("sqlite", "postgres")
def test_concurrent_jobs_finish_before_a_timed_out_handlers_process_ends(cluster):
    cluster.enqueue("hold", "concurrent")
    cluster.enqueue("short_timeout_hold")
    worker = cluster.start_worker("--grace", 3600)
    pid = cluster.wait_for("start", count=2).pid
    wait_until(lambda: worker.output.count("has started") == 2)
    cluster.enqueue("quick")
    assert cluster.wait_for("end", "quick").pid != pid
    cluster.release("concurrent")
    assert_timed_out_twice(cluster)
    assert [event.pid for event in cluster.list_events("end", "concurrent")] == [pid]
    assert len(cluster.list_events("start", "concurrent")) == 1


def test_drain_stays_for_the_jobs_of_a_process_that_it_replaced(cluster):
    cluster.enqueue("hold", "concurrent")
    cluster.enqueue("short_timeout_hold")
    worker = cluster.start_worker("--drain", "--grace", 0)
    wait_until(lambda: worker.output.count("has started") == 2)
    cluster.release("concurrent")
    assert worker.wait(60) == 0
    assert (
        len(cluster.list_events("start", "concurrent"))
        == len(cluster.list_events("end", "concurrent"))
        == 1
    )
    assert_timed_out_twice(cluster)


def test_stuck_attempt_and_its_concurrent_job_keep_their_slots(cluster):
    cluster.add_code('app.queue("default", concurrency=2)')
    cluster.enqueue("hold", "concurrent")
    cluster.enqueue("short_timeout_hold")
    cluster.enqueue("quick", "same-queue")
    worker = cluster.start_worker("--grace", 0)
    wait_until(lambda: len(list_started_pids(worker)) == 2)
    cluster.enqueue("quick", "other-queue", queue="other")
    cluster.wait_for("end", "other-queue")
    assert not cluster.list_events("start", "same-queue")
    cluster.release("concurrent")
    cluster.wait_for("end", "same-queue")
    assert len(cluster.list_events("start", "concurrent")) == 1


def test_retiring_process_adds_no_capacity(cluster):
    def list_concurrencies():
        workers = StoreSnapshot(cluster.app._producer.store).live_workers
        return sorted(worker.profile.queues.get("default", 0) for worker in workers)

    cluster.enqueue("hold", "concurrent")
    cluster.enqueue("short_timeout_hold")
    cluster.start_worker()
    # The retiring process, the quarantine process and the new main process.
    wait_until(lambda: list_concurrencies() == [0, 0, 20])


def test_quarantined_task_is_stopped_beside_a_long_job_until_its_quarantine_expires(cluster):
    cluster.add_to_every_process("""
        import os, sendoff.worker.quarantine as module
        has_expired = module.Quarantine.has_expired
        module.Quarantine.has_expired = lambda self, now: has_expired(
            self, now + 3600 * os.path.exists("expire"))
        remove_expired = module.Quarantine.remove_expired
        module.Quarantine.remove_expired = lambda self, now: remove_expired(
            self, now + 3600 * os.path.exists("expire"))
    """)
    cluster.enqueue("short_timeout_hold", "first")
    cluster.start_worker()
    cluster.wait_for("start", "first", count=2)
    cluster.enqueue("hold", "long")
    main_pid = cluster.wait_for("start", "long").pid
    cluster.enqueue("short_timeout_hold", "second")
    wait_until(lambda: len(cluster.app.jobs(state="dead")) == 2, timeout=60)
    assert main_pid not in {event.pid for event in cluster.list_events("start", "second")}
    cluster.project.write_file("expire", "")
    cluster.release("healthy")

    def runs_in_main_process():
        cluster.enqueue("short_timeout_hold", "healthy")
        return main_pid in {event.pid for event in cluster.list_events("end", "healthy")}

    wait_until(runs_in_main_process)


def test_process_count_is_bounded_while_long_jobs_keep_stuck_processes_alive(cluster):
    cluster.add_code("""
        for index in range(4):
            def hang(label: str):
                with record_run(label):
                    wait_for_release(label)
            app.task(hang, name=f"hang{index}", timeout=0.1)
    """)
    worker = cluster.start_worker()
    for index in range(4):
        cluster.enqueue("hold", f"long{index}")
        cluster.wait_for("start", f"long{index}")
        [job] = cluster.enqueue(f"hang{index}")
        wait_until(lambda job=job: f"job {job.id} has exceeded its timeout, and" in worker.output)
        wait_until(lambda index=index: len(list_started_pids(worker)) == min(index + 2, 3))
    cluster.enqueue("quick")
    cluster.wait_for("end", "quick")
    assert worker.output.count("replacing process") == 2
    assert len(set(re.findall(r"process (\d+)", worker.output))) <= MAX_PROCESSES
    assert len(cluster.list_events("start")) == 9


@pytest.mark.parametrize(
    "blocking_code",
    [
        "time.sleep(3600)",
        "pair = socket.socketpair(); pair[0].recv(1)",
        "re.match('(a+)+$', 'a' * 100 + 'b')",
    ],
    ids=["sleep", "socket", "regular expression"],
)
def test_async_job_finishes_its_run_beside_a_handler_that_blocks_the_loop(cluster, blocking_code):
    cluster.add_code(f"""
        import re, socket

        @app.task(name="blocker", timeout=0.5, retry=sendoff.Retry(attempts=1))
        async def block(label: str):
            while True:
                with suppress(Exception):
                    {blocking_code}
    """)
    cluster.enqueue("hold_async", "concurrent")
    cluster.start_worker("--grace", 3600)
    cluster.wait_for("start", "concurrent")
    cluster.enqueue("blocker")
    [job] = wait_until(lambda: cluster.app.jobs(state="dead"), timeout=60)
    assert "exceeded its timeout of 0.5 s" in job.failures[-1].error
    assert "in block" in job.failures[-1].error
    cluster.release("concurrent")
    cluster.wait_for("end", "concurrent")
    assert len(cluster.list_events("start", "concurrent")) == 1


def test_async_job_on_a_loop_that_cannot_be_interrupted_loses_no_attempt(cluster):
    cluster.add_code("""
        @app.task(name="blocker", timeout=0.5, retry=sendoff.Retry(attempts=1))
        async def block(label: str):
            while True:
                with suppress(BaseException):
                    time.sleep(3600)

        @app.task(name="victim", timeout=2, retry=sendoff.Retry(attempts=1))
        async def victim(label: str):
            is_first_run = not Path("ran").exists()
            Path("ran").touch()
            with record_run(label):
                await asyncio.sleep(1.5 * is_first_run)
    """)
    cluster.enqueue("victim")
    cluster.enqueue("blocker")
    cluster.start_worker("--grace", 0)
    assert cluster.wait_for("end", "victim").attempt == 1


def test_hook_of_a_handler_that_never_returns_receives_job_timeout(cluster):
    cluster.add_code("""
        @app.around_job
        def report(job):
            try:
                yield
            except Exception as error:
                record_event("error", type(error).__name__)
    """)
    cluster.enqueue("short_timeout_hold")
    cluster.start_worker()
    assert cluster.wait_for("error").label == "JobTimeout"


def test_only_the_slow_item_of_a_timed_out_batch_fails(cluster):
    cluster.enqueue("batch", "before", "stuck", "after", queue="batches")
    cluster.start_worker()
    wait_until(lambda: [job.state for job in cluster.app.jobs()] == ["dead"], timeout=60)
    assert "exceeded" in cluster.app.jobs()[0].failures[-1].error
    assert sorted(cluster.list_labels("end")) == ["after", "before"]
