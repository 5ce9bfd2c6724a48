"""Helpers that query the monitoring functions, and that run a worker during a test."""

from contextlib import contextmanager

from sendoff.monitoring import timeseries
from sendoff.monitoring.doctor import diagnose
from sendoff.monitoring.explain import explain_job
from sendoff.monitoring.snapshot import StoreSnapshot
from tests.support.waiting import wait_until


def take_snapshot(app):
    return StoreSnapshot(app._get_store())


def list_checks(app):
    return [explanation.check for explanation in diagnose(take_snapshot(app)).findings]


def wait_for_finding(app, check):
    """Wait until the doctor reports `check`, and return the finding."""
    return wait_until(
        lambda: [
            finding for finding in diagnose(take_snapshot(app)).findings if finding.check == check
        ]
    )[0]


def wait_for_explanation(app, job, reason):
    """Wait until `explain_job` returns `reason`, and return its sentence."""
    job = getattr(job, "id", job)
    explanation = wait_until(
        lambda: (result := explain_job(take_snapshot(app), job)).reason == reason and result
    )
    return explanation.format_sentence(job)


def run_rollup(app):
    assert timeseries.run_rollup(app._get_store(), 0)


@contextmanager
def running_worker(app, latch=None, **options):
    """Run a worker and wait for its profile. Opens `latch` before the worker stops."""
    with app.worker(**options):
        try:
            wait_until(lambda: take_snapshot(app).live_workers)
            yield
        finally:
            if latch:
                latch.open()
