"""Several `sendoff worker` processes, with a backlog or a concurrent producer."""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from array import array
from contextlib import closing
from functools import partial
from pathlib import Path

import sendoff
from benchmarks.subjects.base import ADDRESS
from benchmarks.workloads import Metrics
from benchmarks.workloads.checks import WrongResult
from harness.processes import wait_until

JOB_COUNT = 300_000


def measure(processes: int, url: str, scale: float, *, producing: bool = False) -> Metrics:
    """Measure throughput from the first job's start to the last job's start."""
    count = round(JOB_COUNT * scale)
    with closing(sendoff.App(url)) as app, tempfile.TemporaryDirectory() as records:
        task = app.task(lambda number, address: None, name="handle")

        def enqueue_jobs() -> None:
            for numbers in itertools.batched(range(count), 1000, strict=False):
                app.enqueue_many([task.job(number, ADDRESS) for number in numbers])

        app.pause("default")
        if not producing:
            enqueue_jobs()
        command = [sys.executable, "-m", "sendoff", "worker", "benchmarks.matrix.worker_app"]
        options = ["--processes", str(processes), "--log-level", "error"]
        environment = os.environ | {"SENDOFF_URL": url, "RECORDS": records}
        with subprocess.Popen([*command, *options], env=environment) as worker:
            try:
                wait_until(
                    lambda: len(app._producer.store.list_workers()) == processes, "the workers"
                )
                app.resume("default")
                if producing:
                    enqueue_jobs()
                while app.jobs(limit=1):
                    time.sleep(0.25)
            finally:
                worker.terminate()
        contents = [path.read_bytes() for path in Path(records).iterdir()]
    if sorted(number for content in contents for number in array("q", content[16:])) != list(
        range(count)
    ):
        raise WrongResult(f"expected each of {count:,} jobs to run exactly once")
    times = [
        timestamp for content in contents for timestamp in array("d", content[:16]) if timestamp
    ]
    return {"drain": count / (max(times) - min(times))}


PROCESS_CASES = {
    **{
        f"{process_count} worker processes": partial(measure, process_count)
        for process_count in (1, 2, 4, 8)
    },
    "1 worker and 1 concurrent producer": partial(measure, 1, producing=True),
    "4 workers and 1 concurrent producer": partial(measure, 4, producing=True),
}
