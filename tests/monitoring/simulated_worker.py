"""Simulates a worker's reports with the fake clock, so that hours of load take no real time."""

from msgspec import json

from sendoff.core.counters import QueueCounters
from sendoff.core.job import JobFilter
from sendoff.monitoring import timeseries, worker_info
from tests.monitoring.helpers import run_rollup


class SimulatedWorker:
    """A registered worker of the default queue that claims no jobs."""

    def __init__(self, app, concurrency=10):
        self._app, self._store = app, app._producer.store
        self._store.prepare()
        self._store.register_worker(0, "simulated")
        profile = worker_info.WorkerProfile("", {"default": concurrency}, ["note"], True, 0)
        self._store.write_entries(
            worker_info.PROFILES_SECTION, {"0": json.encode(profile).decode()}
        )

    def complete_jobs(self, job_count):
        """Delete the oldest `job_count` jobs as if they had completed. Returns their number."""
        return (
            len(self._store.delete_jobs(JobFilter(queue="default", limit=job_count)))
            if job_count
            else 0
        )

    def submit_report(self, job_count=0, run_time=1.0, **extra_counters):
        counters = QueueCounters(
            completions=job_count,
            runs=job_count,
            run_seconds=job_count * run_time,
            **extra_counters,
        )
        timeseries.submit_counters(self._store, {"default": counters})
        self._store.send_heartbeat([0])
        run_rollup(self._app)
