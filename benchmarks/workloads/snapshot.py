"""A PostgreSQL drain with an old snapshot, which retains dead rows, and with late commits."""

import itertools
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import psycopg

from benchmarks.subjects import SubjectConfig
from benchmarks.workloads import Metrics, Workload
from benchmarks.workloads.checks import StartRecorder, check_unfinished
from benchmarks.workloads.drain import time_drain
from harness.processes import wait_until

if TYPE_CHECKING:
    from benchmarks.subjects.sendoff import Sendoff

# The backlog is stored in segments. Most begin with a few jobs in a transaction that commits
# only when the drain has passed that segment, so they appear behind any cursor.
SEGMENT_COUNT = 25
SEGMENTS_WITH_LATE_JOBS = 20
LATE_JOBS_PER_SEGMENT = 50


@dataclass(frozen=True)
class SnapshotDrain(Workload):
    """For Sendoff only."""

    backlog: int = 1_000_000

    def measure(self, config: SubjectConfig, url: str, scale: float) -> Metrics:
        count = math.ceil(self.backlog * scale)
        recorder = StartRecorder()
        with config.open(url, recorder.record) as subject, ExitStack() as stack:
            late = _fill(cast("Sendoff", subject), count, stack)
            with _hold_snapshot(url), ThreadPoolExecutor(max_workers=1) as thread:
                committing = thread.submit(_commit_late, late, recorder)
                seconds = time_drain(subject, recorder, count)
                committing.result()
            check_unfinished(subject, 0)
        return {"jobs/s": count / seconds}


def _fill(subject: Sendoff, count: int, stack: ExitStack) -> dict[int, psycopg.Connection]:
    """Return the open transactions, each under the number of starts that it waits for."""
    late = {}
    # The first job creates the schema, which must not happen in a transaction left open.
    subject.enqueue(0)
    segments = itertools.batched(range(1, count), math.ceil(count / SEGMENT_COUNT), strict=False)
    for index, numbers in enumerate(segments):
        if index < SEGMENTS_WITH_LATE_JOBS:
            connection = stack.enter_context(psycopg.connect(subject.options.url))
            subject.enqueue_many(numbers[:LATE_JOBS_PER_SEGMENT], connection)
            late[numbers[-1]] = connection
            numbers = numbers[LATE_JOBS_PER_SEGMENT:]
        subject.enqueue_in_batches(numbers)
    return late


def _commit_late(late: dict[int, psycopg.Connection], recorder: StartRecorder) -> None:
    for starts, connection in late.items():
        wait_until(recorder.has_reached(starts), f"{starts:,} jobs to start")
        connection.commit()


@contextmanager
def _hold_snapshot(url: str) -> Iterator[None]:
    with psycopg.connect(url) as connection:
        connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        # The first query takes the snapshot.
        connection.execute("SELECT 1")
        yield
