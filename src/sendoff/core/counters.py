"""Counters of one queue's activity over a time interval."""

from operator import add, sub
from typing import Self

from msgspec import Struct
from msgspec.structs import astuple


class QueueCounters(
    Struct,
    omit_defaults=True,
    # The keys under which the time series stores these fields.
    rename={
        "wait_seconds": "wait",
        "run_seconds": "run",
        "observed_seconds": "watched",
        "unobserved_arrivals": "found",
        "saturated_slot_seconds": "pressed",
        "ended_while_saturated": "ended_pressed",
        "served_seconds": "attended",
    },
):
    """Job counts and summed durations of one queue. Instances can be added and subtracted."""

    arrivals: float = 0
    completions: float = 0
    failures: float = 0
    dead: float = 0
    shed: float = 0
    refused: float = 0
    claimed: float = 0
    wait_seconds: float = 0
    runs: float = 0
    run_seconds: float = 0
    # The time covered by consecutive samples, and the arrivals detected after a gap in sampling.
    observed_seconds: float = 0
    unobserved_arrivals: float = 0
    # Slot-seconds during which a worker had a backlog, and the jobs that ended in that time.
    saturated_slot_seconds: float = 0
    ended_while_saturated: float = 0
    # Claim requests, those that other workers' locks left empty, and their total duration.
    claims: float = 0
    collisions: float = 0
    store_time: float = 0
    # The time for which the queue was served, summed over workers.
    served_seconds: float = 0

    def __add__(self, other: Self) -> Self:
        return type(self)(*map(add, astuple(self), astuple(other), strict=True))

    def __sub__(self, other: Self) -> Self:
        return type(self)(*map(sub, astuple(self), astuple(other), strict=True))

    def get_rate(self, count: float) -> float | None:
        """Return `count` per observed second, or None if no time was observed.

        The divisor is at least 1 s, so that a very short drain does not report a high rate.
        """
        return count / max(self.observed_seconds, 1) if self.observed_seconds else None

    @property
    def observed_arrivals(self) -> float:
        """The arrivals during `observed_seconds`."""
        return self.arrivals - self.unobserved_arrivals

    @property
    def ended(self) -> float:
        """The number of jobs that completed or were dead-lettered."""
        return self.completions + self.dead

    @property
    def mean_wait(self) -> float | None:
        """The mean seconds from a job's due time to its claim."""
        return self.wait_seconds / self.claimed if self.claimed else None

    @property
    def mean_run(self) -> float | None:
        """The mean duration of an attempt in seconds."""
        return self.run_seconds / self.runs if self.runs else None
