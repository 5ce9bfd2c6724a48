"""How fast one worker process runs workflow steps, and fans out and in."""

import math
import time
from dataclasses import dataclass

from benchmarks.subjects import SubjectConfig
from benchmarks.workloads import Metrics, Workload
from benchmarks.workloads.checks import StartRecorder, check_unfinished
from benchmarks.workloads.drain import Drain

STEP_COUNT = 10


@dataclass(frozen=True)
class StepDrain(Drain):
    """Drains a backlog of workflows that have `STEP_COUNT` steps each."""

    backlog: int = 200

    def measure(self, config: SubjectConfig, url: str, scale: float) -> Metrics | Workload:
        outcome = super().measure(config, url, scale)
        if isinstance(outcome, Workload):
            return outcome
        return {"steps/s": outcome["jobs/s"] * STEP_COUNT}


@dataclass(frozen=True)
class FanOut(Workload):
    """Times one workflow with `child_count` children, from its worker's start until its end."""

    child_count: int = 100_000

    def measure(self, config: SubjectConfig, url: str, scale: float) -> Metrics:
        recorder, child_count = StartRecorder(), math.ceil(self.child_count * scale)
        with config.open(url, recorder.record) as subject:
            subject.enqueue(child_count)
            started = time.monotonic()
            seconds = subject.drain(recorder.has_reached(child_count)) - started
            check_unfinished(subject, 0)
        recorder.check_each_ran_once(child_count)
        return {"jobs/s": child_count / seconds}
