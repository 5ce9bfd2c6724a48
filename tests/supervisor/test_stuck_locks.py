"""A stuck attempt that holds database locks does not keep its process or the store blocked."""

import pytest

from sendoff.monitoring.explain import explain_job
from sendoff.monitoring.snapshot import StoreSnapshot
from tests.supervisor.cluster import is_alive
from tests.support.waiting import wait_until

LOCKING_TASKS = """
@app.task(name="hold_lock", timeout=0.5, retry=sendoff.Retry(attempts=1))
def hold_lock(label: str):
    connection = connect()
    connection.execute("BEGIN IMMEDIATE" if IS_SQLITE else "LOCK TABLE sendoff.jobs")
    with record_run(label):
        wait_for_release(label)

@app.task(name="fail", retry=sendoff.Retry(attempts=1))
def fail(label: str):
    with record_run(label):
        wait_for_release(label)
    raise ValueError("expected failure")
"""


def assert_timed_out_once(cluster, job_id):
    [job] = wait_until(lambda: [job for job in cluster.app.jobs(state="dead") if job.id == job_id])
    assert ["exceeded its timeout" in failure.error for failure in job.failures] == [True]


@pytest.mark.stores("sqlite", "postgres")
def test_supervisor_stores_the_outcomes_that_a_stuck_attempts_lock_blocks(cluster):
    cluster.add_code(LOCKING_TASKS)
    for task in ("hold", "answer", "fail"):
        cluster.enqueue(task)
    worker = cluster.start_worker("--grace", 3600)
    pid = cluster.wait_for("start", count=3).pid
    [stuck_job] = cluster.enqueue("hold_lock")
    wait_until(lambda: "has stopped claiming jobs" in worker.output)
    for label in ("hold", "answer", "fail"):
        cluster.release(label)
    wait_until(lambda: not is_alive(pid))
    assert "the supervisor stores its outcomes" in worker.output
    assert_timed_out_once(cluster, stuck_job.id)
    assert [job.task for job in cluster.app.jobs(state="done")] == ["answer"]
    assert {job.task for job in cluster.app.jobs(state="dead")} == {"fail", "hold_lock"}
    cluster.enqueue("quick")
    cluster.wait_for("end", "quick")
    assert sorted(cluster.list_labels("start")) == ["answer", "fail", "hold", "hold_lock", "quick"]


@pytest.mark.stores("sqlite")
def test_process_that_keeps_the_write_lock_exits_and_its_long_job_loses_no_attempt(cluster):
    cluster.add_code(LOCKING_TASKS)
    cluster.add_code("""
        import sendoff.supervisor.forced_exit
        sendoff.supervisor.forced_exit.WRITE_LOCK_TIMEOUT = 2
    """)
    cluster.enqueue("hold", "long")
    cluster.start_worker("--grace", 3600)
    pid = cluster.wait_for("start", "long").pid
    [stuck_job] = cluster.enqueue("hold_lock")
    assert cluster.wait_for("start", "long", count=2).attempt == 1
    assert not is_alive(pid)
    assert_timed_out_once(cluster, stuck_job.id)


@pytest.mark.stores("sqlite")
def test_why_reports_that_a_stuck_attempt_waits_for_the_other_jobs_of_its_process(cluster):
    cluster.enqueue("hold", "long")
    [stuck_job] = cluster.enqueue("short_timeout_hold")
    cluster.start_worker()
    expected = "it ends when the other jobs of that process have finished"
    store = cluster.app._producer.store
    wait_until(lambda: expected in str(explain_job(StoreSnapshot(store), stuck_job.id)))
