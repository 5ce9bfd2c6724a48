"""Runs each trial several times, always in a fresh process on a fresh database."""

import statistics
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial

from benchmarks.isolation import ProcessFailed, run_in_new_process
from benchmarks.subjects import SubjectConfig
from benchmarks.workloads import Metrics, Workload
from harness import Postgres


@dataclass(frozen=True)
class Trial:
    """One workload on one subject configuration."""

    config: SubjectConfig
    workload: Workload


@dataclass
class Results:
    """The metrics of each trial's repeats, and the trials that failed."""

    samples: dict[Trial, list[Metrics]] = field(default_factory=dict)
    failed: set[Trial] = field(default_factory=set)

    def get_median(self, trial: Trial, metric: str) -> float | None:
        if trial in self.failed or trial not in self.samples:
            return None
        return statistics.median(sample[metric] for sample in self.samples[trial])


def run_trials(trials: Iterable[Trial], repeats: int, scale: float) -> Results:
    # A trial that several rows share runs once, and later repeats reuse its calibrated size.
    sized_workloads = {trial: trial.workload for trial in trials}
    results = Results()
    with ExitStack() as stack:
        needs_server = any(trial.config.store == "postgres" for trial in sized_workloads)
        server = stack.enter_context(Postgres()) if needs_server else None
        # Repeats are interleaved, so that a temporary slowdown affects no median.
        for repeat in range(1, repeats + 1):
            for trial in [trial for trial in sized_workloads if trial not in results.failed]:
                try:
                    sized_workloads[trial], metrics = _measure(
                        trial.config, sized_workloads[trial], server, scale
                    )
                except ProcessFailed as error:
                    results.failed.add(trial)
                    outcome = f"FAILED, {error}"
                else:
                    results.samples.setdefault(trial, []).append(metrics)
                    outcome = ", ".join(f"{name} {value:,.2f}" for name, value in metrics.items())
                progress = (
                    f"[{repeat}/{repeats}] {trial.config}, {sized_workloads[trial]}: {outcome}"
                )
                print(progress, file=sys.stderr)
    return results


def _measure(
    config: SubjectConfig, workload: Workload, server: Postgres | None, scale: float
) -> tuple[Workload, Metrics]:
    while True:
        database = create_database(server if config.store == "postgres" else None)
        with nullcontext("memory://") if config.store == "memory" else database as url:
            outcome = run_in_new_process(partial(workload.measure, config, url, scale))
        if not isinstance(outcome, Workload):
            return workload, outcome
        workload = outcome


@contextmanager
def create_database(server: Postgres | None) -> Iterator[str]:
    if server is None:
        with tempfile.TemporaryDirectory(prefix="sendoff-benchmark-") as directory:
            yield f"sqlite:///{directory}/jobs.db"
        return
    url = server.create_database()
    try:
        yield url
    finally:
        server.drop_database(url)
