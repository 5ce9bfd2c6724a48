"""The concurrency and rate of each partition, across all workers."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import accumulate
from math import inf

from chaos.checker.events import Event
from chaos.checker.history import History

RATE_TOLERANCE = 1.05
# A token bucket holds one token, and those that accrue during this many seconds.
BURST_DURATION = 0.02
PEAK_RATE_WINDOW = 10


def find_concurrency_violations(history: History) -> Iterator[str]:
    for key, runs in _group_acknowledged_runs(history).items():
        limit = _get_limits(history, key)["concurrency"]
        if (peak := _compute_peak_concurrency(runs)) > limit:
            yield f"partition {key} ran {peak} jobs at once, and its concurrency is {limit}"


def find_rate_violations(history: History) -> Iterator[str]:
    """Check every interval between two starts of a partition."""
    for key, runs in _group_acknowledged_runs(history).items():
        limits = _get_limits(history, key)
        rate = limits["rate"]
        # Jobs that were claimed before an interval may start within it. Each of them holds a slot.
        allowance = 1 + rate * BURST_DURATION + limits["concurrency"]
        starts = sorted(run["started_at"] for run in runs)
        min_lead, first_index = inf, 0
        for index, started_at in enumerate(starts):
            # The excess of an interval is the difference between the leads at its two ends.
            lead = index - RATE_TOLERANCE * rate * started_at
            if lead < min_lead:
                min_lead, first_index = lead, index
            if lead - min_lead + 1 > allowance:
                yield (
                    f"partition {key} started {index - first_index + 1} jobs in "
                    f"{started_at - starts[first_index]:.2f} s, and its rate is {rate}/s"
                )
                break


def compute_partition_statistics(history: History) -> dict[str, int]:
    """Return the figures that show whether the run reached the partitions' limits."""
    runs_by_key = _group_acknowledged_runs(history)
    return {
        "partitioned jobs checked": sum(map(len, runs_by_key.values())),
        "partitions that reached their concurrency": sum(
            _compute_peak_concurrency(runs) >= _get_limits(history, key)["concurrency"]
            for key, runs in runs_by_key.items()
        ),
        f"percent of its rate that the busiest partition reached over {PEAK_RATE_WINDOW} s": max(
            (
                round(100 * _compute_peak_rate(runs) / _get_limits(history, key)["rate"])
                for key, runs in runs_by_key.items()
            ),
            default=0,
        ),
    }


def _group_acknowledged_runs(history: History) -> dict[str, list[Event]]:
    """Return each partition's runs that certainly held their claim from start to end.

    A frozen or disconnected worker can finish a run after its lease has expired. That job is run
    again, so a run is the acknowledged one if its job is gone and has no other finished run.
    """
    run_counts = Counter(run["job"] for run in history.partition_runs)
    runs_by_key = defaultdict(list)
    for run in history.partition_runs:
        job = history.jobs.get(run["job"])
        if job and job.state is None and run_counts[job.name] == 1:
            runs_by_key[run["partition"]].append(run)
    return runs_by_key


def _get_limits(history: History, key: str) -> dict[str, int]:
    return history.run_events["partition_limits"]["limits"][key]


def _compute_peak_concurrency(runs: list[Event]) -> int:
    changes = sorted(
        [*((run["started_at"], 1) for run in runs), *((run["at"], -1) for run in runs)]
    )
    return max(accumulate(change for _, change in changes))


def _compute_peak_rate(runs: list[Event]) -> float:
    starts = sorted(run["started_at"] for run in runs)
    counts = (bisect_left(starts, at + PEAK_RATE_WINDOW) - index for index, at in enumerate(starts))
    return max(counts) / PEAK_RATE_WINDOW
