"""How fast one worker process empties a backlog."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, cast

import psycopg

from benchmarks.subjects import SubjectConfig
from benchmarks.subjects.base import Subject
from benchmarks.workloads import Metrics, Workload
from benchmarks.workloads.checks import StartRecorder, check_unfinished

if TYPE_CHECKING:
    from benchmarks.subjects.sendoff import Sendoff

MIN_DURATION = 3


@dataclass(frozen=True)
class Drain(Workload):
    """Enqueues `backlog` jobs over `keys` order keys, and measures the drain rate."""

    keys: int | None = None
    backlog: int = 500

    def measure(self, config: SubjectConfig, url: str, scale: float) -> Metrics | Workload:
        recorder = StartRecorder()
        with config.open(url, recorder.record, keys=self.keys) as subject:
            blocked_count = self._add_blocked_jobs(subject, scale)
            subject.enqueue_in_batches(range(self.backlog))
            seconds = time_drain(subject, recorder, self.backlog)
            check_unfinished(subject, blocked_count)
        if self.keys:
            recorder.check_order(self.keys)
        growth_factor = MIN_DURATION * scale / seconds
        if growth_factor > 1:
            # Aim past the minimum, so that a faster repeat still counts. Grow in steps, since
            # some queues slow down with their backlog.
            return replace(self, backlog=math.ceil(self.backlog * min(1.25 * growth_factor, 50)))
        return {"jobs/s": self.backlog / seconds}

    def _add_blocked_jobs(self, subject: Subject, scale: float) -> int:
        """Store the jobs that must still be there after the drain, and return their number."""
        return 0


@dataclass(frozen=True)
class HeldKeyDrain(Drain):
    """The same drain, past older jobs that wait behind a dead one. For Sendoff only."""

    held_count: int = 100_000

    def _add_blocked_jobs(self, subject: Subject, scale: float) -> int:
        held_count = math.ceil(self.held_count * scale)
        # Negative numbers fail the recorder if they ever run.
        cast("Sendoff", subject).enqueue_behind_dead_job(range(-held_count, 0))
        return held_count + 1


def time_drain(subject: Subject, recorder: StartRecorder, count: int) -> float:
    """Return the seconds from the first handler's start until the last completion is stored."""
    _analyze(subject.options.url)
    finished = subject.drain(recorder.has_reached(count))
    recorder.check_each_ran_once(count)
    return finished - recorder.first_start


def _analyze(url: str) -> None:
    # Autovacuum would get there in time. Until then, some peers run several times slower.
    if url.startswith("postgresql:"):
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute("ANALYZE")
