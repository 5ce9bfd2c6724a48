"""How soon an idle worker starts a job, and what its waiting costs."""

import math
import random
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from benchmarks.isolation import run_in_new_process
from benchmarks.subjects import SubjectConfig
from benchmarks.workloads import Metrics, Workload
from benchmarks.workloads.checks import StartRecorder, check_unfinished
from benchmarks.workloads.enqueue_modes import ENQUEUE_MODES
from harness.processes import wait_until

SAMPLE_COUNT = 600
WARM_UP_JOBS = 20
GAP_SECONDS = (0.010, 0.040)
IDLE_SECONDS = 3


@dataclass(frozen=True)
class Latency(Workload):
    """From just before the enqueue call, in another process, until the handler starts."""

    enqueue_mode: str

    def measure(self, config: SubjectConfig, url: str, scale: float) -> Metrics:
        count = WARM_UP_JOBS + max(2, math.ceil(SAMPLE_COUNT * scale))
        recorder = StartRecorder()
        starts = [0.0] * count

        def on_start(number: int) -> None:
            starts[number] = time.monotonic()
            recorder.record(number)

        with config.open(url, on_start) as subject:
            with subject.run_worker():
                # All processes on a machine share the monotonic clock.
                calls = run_in_new_process(partial(self._produce, config, url, count))
                wait_until(recorder.has_reached(count), "every job to start")
            recorder.check_each_ran_once(count)
            check_unfinished(subject, 0)
        delays = [1000 * (start - call) for start, call in zip(starts, calls, strict=True)]
        percentiles = statistics.quantiles(delays[WARM_UP_JOBS:], n=100, method="inclusive")
        return {"p50 ms": percentiles[49], "p99 ms": percentiles[98]}

    def _produce(self, config: SubjectConfig, url: str, count: int) -> list[float]:
        calls = []
        # Seeded, so that every subject sees the same gaps.
        gaps = random.Random(0)

        def paced_numbers() -> Iterator[int]:
            for number in range(count):
                calls.append(time.monotonic())
                yield number
                # Also after the last job, so that this process's exit does not delay it.
                time.sleep(gaps.uniform(*GAP_SECONDS))

        with config.open(url) as subject:
            ENQUEUE_MODES[self.enqueue_mode](subject, paced_numbers())
        return calls


@dataclass(frozen=True)
class IdleCost(Workload):
    """The processor time of a worker that has just run its last job."""

    def measure(self, config: SubjectConfig, url: str, scale: float) -> Metrics:
        recorder = StartRecorder()
        with config.open(url, recorder.record) as subject:
            subject.enqueue_in_batches([0])
            with subject.run_worker():
                wait_until(recorder.has_reached(1), "the job to start")
                wait_until(lambda: subject.count_unfinished() == 0, "the job to finish")
                started, initial_cpu_time = time.monotonic(), time.process_time()
                time.sleep(IDLE_SECONDS * scale)
                cpu_fraction = (time.process_time() - initial_cpu_time) / (
                    time.monotonic() - started
                )
        return {"% of a core": 100 * cpu_fraction}
