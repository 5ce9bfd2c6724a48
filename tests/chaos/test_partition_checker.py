"""The partition properties fail on histories that exceed a limit, and only on those."""

import pytest

from chaos.checker.history import History
from tests.chaos.test_checker import list_violated_properties

CONCURRENCY = "no partition exceeded its concurrency"
RATE = "no partition exceeded its rate by 5%"
LIMITS = {"a": {"concurrency": 2, "rate": 20}, "b": {"concurrency": 3, "rate": 20}}


def build_history(runs):
    """Each run is a job's name, which starts with its partition's key, its start and its end."""
    jobs = [(name, "partitioned", None) for name in {name for name, _, _ in runs}]
    events = [
        {"event": "settings", "jobs": 0, "faults": 0, "capacity": 2},
        {"event": "partition_limits", "limits": LIMITS},
        {"event": "enqueue", "call": "call", "jobs": jobs, "transaction": False},
        {"event": "faults_cleared"},
        {"event": "drained"},
    ]
    for name, started_at, ended_at in runs:
        run = {"job": name, "partition": name[0], "started_at": started_at, "at": ended_at}
        events.append({"event": "partition_run", **run})
    return History({"at": -1} | event for event in events)


def build_steady_runs(rate, duration, *, key="a", offset=0):
    starts = [offset + index / rate for index in range(round(rate * duration))]
    return [(f"{key}{at}", at, at + 0.001) for at in starts]


CASES = {
    "three jobs overlap": ([("a1", 0, 9), ("a2", 1, 9), ("a3", 2, 3)], [CONCURRENCY]),
    "an override allows three": ([("b1", 0, 9), ("b2", 1, 9), ("b3", 2, 3)], []),
    "a slot is reused": ([("a1", 0, 9), ("a2", 1, 2), ("a3", 3, 4)], []),
    "partitions have separate slots": ([("a1", 0, 9), ("a2", 1, 9), ("b1", 2, 3)], []),
    "a run outlives its lease": ([("a1", 0, 20), ("a2", 15, 17), ("a1", 16, 18)], []),
    "the rate is 4% too high": (build_steady_runs(20.8, 100), []),
    "the rate is 6% too high": (build_steady_runs(21.2, 100), [RATE]),
    "an idle period saves up a burst": (
        build_steady_runs(1, 50) + build_steady_runs(200, 0.05, offset=100),
        [RATE],
    ),
    "claimed jobs start late": (
        [("a-1", 0, 0.001), ("a-2", 0.002, 0.003), *build_steady_runs(20, 5, offset=0.004)],
        [],
    ),
    "partitions have separate rates": (
        build_steady_runs(20, 5) + build_steady_runs(20, 5, key="b"),
        [],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_history_violates_only_the_expected_properties(case):
    runs, expected = CASES[case]
    assert list_violated_properties(build_history(runs)) == expected
