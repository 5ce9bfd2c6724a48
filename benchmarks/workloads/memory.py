"""Enqueueing one at a time and running, in one process's memory."""

import time
from dataclasses import dataclass

from benchmarks.subjects import SubjectConfig
from benchmarks.workloads import Metrics, Workload
from benchmarks.workloads.checks import StartRecorder, check_unfinished
from benchmarks.workloads.drain import time_drain
from benchmarks.workloads.enqueue_modes import ENQUEUE_MODES

# As many as a memory queue holds by default.
ROUND_SIZE = 10_000
ROUND_COUNT = 10


@dataclass(frozen=True)
class EnqueueAndRun(Workload):
    """Starting and stopping a worker is not timed."""

    def measure(self, config: SubjectConfig, url: str, scale: float) -> Metrics:
        rounds, seconds = max(1, round(ROUND_COUNT * scale)), 0.0
        for _ in range(rounds):
            recorder = StartRecorder()
            with config.open(url, recorder.record) as subject:
                started = time.monotonic()
                ENQUEUE_MODES[config.handler](subject, range(ROUND_SIZE))
                seconds += time.monotonic() - started
                seconds += time_drain(subject, recorder, ROUND_SIZE)
                check_unfinished(subject, 0)
        return {"jobs/s": rounds * ROUND_SIZE / seconds}
