"""Times single writes through an ORM, be they jobs or rows."""

import time
from collections.abc import Callable
from contextlib import closing

import sendoff
from benchmarks.workloads import Metrics
from benchmarks.workloads.checks import WrongResult
from benchmarks.workloads.enqueue import SECONDS

ROUND_SIZE = 500


def time_writes(
    write_each: Callable[[range], object], count_stored: Callable[[], int], scale: float
) -> Metrics:
    def time_round() -> float:
        started = time.monotonic()
        write_each(range(ROUND_SIZE))
        return time.monotonic() - started

    time_round()
    rounds = [time_round()]
    while sum(rounds) < SECONDS * scale:
        rounds.append(time_round())
    if (stored := count_stored()) != (written := (len(rounds) + 1) * ROUND_SIZE):
        raise WrongResult(f"{written:,} writes left {stored:,} in the database")
    return {"µs each": sum(rounds) / len(rounds) / ROUND_SIZE * 1e6}


def count_jobs(url: str) -> int:
    with closing(sendoff.App(url)) as app:
        return len(app.jobs(limit=10_000_000))


def handle(number: int) -> None:
    """Never runs."""
