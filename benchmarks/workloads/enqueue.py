"""How fast one process stores jobs, with no worker running."""

import time
from dataclasses import dataclass

from benchmarks.subjects import SubjectConfig
from benchmarks.subjects.base import Subject
from benchmarks.workloads import Metrics, Workload
from benchmarks.workloads.checks import StartRecorder, check_unfinished
from benchmarks.workloads.enqueue_modes import ENQUEUE_MODES

SECONDS = 2


@dataclass(frozen=True)
class Enqueue(Workload):
    """Measures the enqueue rate of `enqueue_mode`, in rounds of `round_size` jobs."""

    enqueue_mode: str
    round_size: int = 1_000
    capacity: int | None = None
    # Frees the capacity of a small queue between rounds, outside the timed section.
    drain_each_round: bool = False

    def measure(self, config: SubjectConfig, url: str, scale: float) -> Metrics:
        recorder = StartRecorder()
        with config.open(url, recorder.record, capacity=self.capacity) as subject:
            # The first round connects and creates the schema, and does not count.
            self._time_round(subject, recorder, first=0)
            count, seconds = self.round_size, 0.0
            deadline = time.monotonic() + SECONDS * scale
            while not seconds or time.monotonic() < deadline:
                seconds += self._time_round(subject, recorder, first=count)
                count += self.round_size
            drained = count if self.drain_each_round else 0
            recorder.check_each_ran_once(drained)
            check_unfinished(subject, count - drained)
        return {"jobs/s": (count - self.round_size) / seconds}

    def _time_round(self, subject: Subject, recorder: StartRecorder, first: int) -> float:
        numbers = range(first, first + self.round_size)
        started = time.monotonic()
        ENQUEUE_MODES[self.enqueue_mode](subject, numbers)
        seconds = time.monotonic() - started
        if self.drain_each_round:
            subject.drain(recorder.has_reached(numbers.stop))
        return seconds
