"""The outcomes of one task's attempts, with histograms of their wait and run times."""

from bisect import bisect_left
from itertools import accumulate
from math import inf
from typing import Self

from msgspec import Struct, field

# The upper bounds in seconds, from 0.1 ms to 8 days. Stored counts refer to them by index.
BUCKET_BOUNDS = tuple(
    float(f"{mantissa}e{exponent}")
    for exponent in range(-4, 6)
    for mantissa in (1, 1.25, 1.5, 2, 2.5, 3, 4, 5, 6, 7.5)
)
# Each is one of BUCKET_BOUNDS. Every exported bound costs a time series for each task.
EXPORTED_BOUNDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1000, 4000)


class Histogram(Struct, array_like=True):
    """Counts durations by bucket. Index `len(BUCKET_BOUNDS)` has those above every bound."""

    counts: dict[int, int] = {}
    total_seconds: float = 0

    @property
    def count(self) -> int:
        """The number of durations."""
        return sum(self.counts.values())

    def add_duration(self, seconds: float, weight: int = 1) -> None:
        """Count `seconds` `weight` times."""
        index = bisect_left(BUCKET_BOUNDS, seconds)
        self.counts[index] = self.counts.get(index, 0) + weight
        self.total_seconds += seconds * weight

    def __iadd__(self, other: Self) -> Self:
        for index, count in other.counts.items():
            self.counts[index] = self.counts.get(index, 0) + count
        self.total_seconds += other.total_seconds
        return self

    def get_quantile(self, fraction: float) -> float | None:
        """Estimate the duration that `fraction` of them do not exceed. None if there are none."""
        rank = fraction * self.count
        for index, count in sorted(self.counts.items()):
            if rank <= count:
                lower = BUCKET_BOUNDS[index - 1] if index else 0
                upper = BUCKET_BOUNDS[min(index, len(BUCKET_BOUNDS) - 1)]
                return lower + (upper - lower) * rank / count
            rank -= count
        return None

    def list_cumulative_counts(self) -> list[tuple[float, int]]:
        """Return each of EXPORTED_BOUNDS and infinity, with the count of durations up to it."""
        totals = accumulate(self.counts.get(index, 0) for index in range(len(BUCKET_BOUNDS)))
        by_bound = dict(zip(BUCKET_BOUNDS, totals, strict=True))
        return [*((float(bound), by_bound[bound]) for bound in EXPORTED_BOUNDS), (inf, self.count)]


class TaskCounters(Struct, array_like=True):
    """One task's attempts in an interval. `wait` is from an attempt's due time to its start."""

    completions: int = 0
    # Failed attempts, and the jobs that a worker dead-lettered.
    failures: int = 0
    dead: int = 0
    wait: Histogram = field(default_factory=Histogram)
    run: Histogram = field(default_factory=Histogram)

    def __iadd__(self, other: Self) -> Self:
        self.completions += other.completions
        self.failures += other.failures
        self.dead += other.dead
        self.wait += other.wait
        self.run += other.run
        return self

    @property
    def failure_rate(self) -> float | None:
        """The fraction of attempts that failed, or None if there were none."""
        attempt_count = self.completions + self.failures
        return self.failures / attempt_count if attempt_count else None
