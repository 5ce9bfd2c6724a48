"""Each debounce property can fail, and fails only when it should."""

import pytest

from chaos.checker.properties import check_history
from tests.chaos.test_checker import build_history, resume_process

LATEST = "each debounce key ran its last committed arguments"
OVERLAP = "no two runs of a debounce key overlapped"


def start_run(name, process=1):
    return [{"event": "debounce_start", "key": "k", "job": name, "run": name, "process": process}]


def end_run(name):
    return [{"event": "debounce_end", "run": name}]


def run_jobs(names):
    return [event for name in names for event in start_run(name) + end_run(name)]


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        pytest.param([run_jobs("b")], [], id="the enqueues collapse"),
        pytest.param([run_jobs("ab")], [], id="both run"),
        pytest.param([start_run("a"), run_jobs("b")], [], id="the first run is killed"),
        pytest.param(
            [start_run("a", process=2), run_jobs("b"), resume_process(2), end_run("a")],
            [],
            id="the first run is frozen past its lease",
        ),
        pytest.param([], [LATEST], id="nothing runs"),
        pytest.param([run_jobs("a")], [LATEST], id="only the earlier arguments run"),
        pytest.param([start_run("b")], [LATEST], id="the latest run is killed and lost"),
        pytest.param([run_jobs("ba")], [LATEST], id="the earlier arguments run last"),
        pytest.param([run_jobs("xb")], [LATEST], id="a rolled-back enqueue runs"),
        pytest.param([start_run("a"), run_jobs("b"), end_run("a")], [OVERLAP], id="runs overlap"),
    ],
)
def test_the_checker_reports_only_the_violated_property(steps, expected):
    revisions = [{"event": "revisions", "rows": ["k a", "k b"]}]
    report = check_history(build_history(*steps, revisions))
    assert [name for name, violations in report.violations.items() if violations] == expected
