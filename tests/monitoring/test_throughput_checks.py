"""The findings about queues whose jobs fail or do not finish."""

from datetime import UTC, datetime

import pytest

import sendoff
from tests.monitoring.helpers import list_checks, wait_for_finding
from tests.monitoring.simulated_worker import SimulatedWorker
from tests.stores.manual_worker import ManualWorker

in_memory = pytest.mark.stores("memory")


@pytest.fixture
def worker(app, clock, record_call):
    clock.set(datetime.now(UTC))  # Otherwise PostgreSQL's transactions appear years old.
    record_call.using(delay=10**6).enqueue(0)
    return SimulatedWorker(app)


@pytest.fixture
def fail_jobs(app):
    @app.task(name="charge")
    def charge():
        raise sendoff.RetryIn(86400) from None

    def fail_jobs(job_count):
        app.enqueue_many([charge.job()] * job_count)
        app.drain()

    return fail_jobs


def advance_time(clock, worker, seconds, **counters):
    clock.advance(seconds)
    worker.submit_report(**counters)


def test_queue_whose_jobs_all_wait_to_retry_is_critical(app):
    @app.task(name="charge", queue="payments", retry=sendoff.Retry(base=3600))
    def charge():
        raise ConnectionError("gateway is down")

    app.enqueue_many([charge.job()] * 5)
    app.drain()
    finding = wait_for_finding(app, "failing-queue")
    assert (finding.severity, finding.evidence) == (
        "critical",
        'In queue "payments", every recent attempt has failed, with 5 jobs to retry. '
        "See job 5: ConnectionError: gateway is down",
    )
    app.cancel(queue="payments")
    assert list_checks(app) == []


@in_memory
def test_failures_after_many_successes_are_reported_until_a_job_succeeds(
    app, clock, worker, fail_jobs
):
    advance_time(clock, worker, 10, job_count=100_000)
    fail_jobs(1)
    assert list_checks(app) == []
    advance_time(clock, worker, 10, failures=3)
    assert wait_for_finding(app, "failing-queue").severity == "critical"
    advance_time(clock, worker, 10, job_count=1)
    assert list_checks(app) == []


@in_memory
def test_high_failure_rate_is_a_warning(app, clock, worker, fail_jobs):
    fail_jobs(1)
    advance_time(clock, worker, 10, job_count=10, failures=29)
    finding = wait_for_finding(app, "failing-queue")
    assert finding.severity == "warning"
    assert "75% of the last minute's attempts" in finding.evidence


@in_memory
def test_task_that_fails_in_a_working_queue_is_a_warning(app, clock, record_call, fail_jobs):
    app.enqueue_many([record_call.job(1)] * 100)
    fail_jobs(3)
    assert list_checks(app) == ["failing-task"]
    assert 'of charge in queue "default"' in wait_for_finding(app, "failing-task").evidence


def test_workflows_that_wait_to_retry_a_step_are_reported(app):
    @app.workflow(name="import", retry=sendoff.Retry(base=3600))
    def import_rows(workflow: sendoff.Workflow, row: str):
        workflow.run_step("parse", int, row)
        workflow.wait_for_signal("approval", bool)

    import_rows.enqueue("1")
    app.drain()
    assert list_checks(app) == []
    app.enqueue_many([import_rows.job("x")] * 3)
    app.drain()
    finding = wait_for_finding(app, "failing-workflow")
    assert finding.severity == "critical"
    assert "3 of the newest 4" in finding.evidence
    assert 'step "parse" of job 4: ValueError' in finding.evidence


def test_queue_that_finishes_nothing_is_stalled(app, clock, worker, record_call):
    job = record_call.enqueue(1)
    manual_worker = ManualWorker(app)
    manual_worker.claim()
    record_call.enqueue(2)
    advance_time(clock, worker, 50)
    assert "stalled-queue" not in list_checks(app)
    advance_time(clock, worker, 7150)
    assert wait_for_finding(app, "stalled-queue").evidence == (
        'Queue "default" has 1 job due, and none has finished for 2 h. '
        f"Job {job.id} (note) is still running"
    )
    advance_time(clock, worker, 2, job_count=1)
    assert "stalled-queue" not in list_checks(app)


@in_memory
@pytest.mark.parametrize("cause", ["slow jobs", "low rate", "pause", "recent claim"])
def test_expected_wait_is_not_a_stall(app, clock, worker, record_call, cause):
    if cause == "low rate":
        app.queue("default", rate="1/h")
    record_call.enqueue(1)
    advance_time(clock, worker, 10, job_count=1, run_time=600 if cause == "slow jobs" else 1)
    advance_time(clock, worker, 900, claimed=int(cause == "recent claim"))
    if cause == "pause":
        app.pause("default")
    assert "stalled-queue" not in list_checks(app)


@in_memory
def test_outage_of_a_queue_comes_before_a_held_key(app, failing_task, fail_jobs):
    failing_task.using(order_key="doc:7", queue="documents").enqueue()
    fail_jobs(3)
    assert list_checks(app) == ["failing-queue", "held-keys"]
