"""Each property of interruptions and failure callbacks can fail, and fails only when it should."""

import pytest

from chaos.checker.properties import check_history
from tests.chaos.test_checker import build_history

OVERLAP = "no cancelled job overlapped its key"
RESTART = "no interrupted job ran again"
CALLBACKS = "each death had exactly one on_failure job"
UNFINISHED = "every cancellable job and its successor ended"

ACTIVITY = {"event": "cancellable_activity", "run": "first"}
INTERRUPTION = {"event": "interrupted", "job": "a"}
FOLLOWER = {"event": "follower_start", "job": "a"}
FREEZE = {"event": "fault", "name": "freeze", "target": "worker0", "seconds": 12}


def start_run(run_id="first"):
    return {
        "event": "cancellable_start",
        "job": "a",
        "run": run_id,
        "worker": "worker0",
        "process": 1,
    }


def list_deaths(dead_ids, callback_ids, pending=()):
    return {
        "event": "deaths",
        "dead_ids": dead_ids,
        "callback_ids": callback_ids,
        "pending": pending,
    }


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([start_run(), INTERRUPTION, ACTIVITY, FOLLOWER], []),
        ([start_run(), start_run("second"), INTERRUPTION, FOLLOWER], []),
        ([start_run(), FREEZE, FOLLOWER, ACTIVITY], []),
        ([start_run(), INTERRUPTION, FOLLOWER, ACTIVITY], [OVERLAP]),
        ([start_run(), INTERRUPTION, start_run("second"), FOLLOWER], [RESTART]),
        ([start_run(), INTERRUPTION], [UNFINISHED]),
        ([list_deaths([], [], [[7, "ready"]])], [UNFINISHED]),
        ([list_deaths([1, 2], [2, 1])], []),
        ([list_deaths([1, 2], [1])], [CALLBACKS]),
        ([list_deaths([1], [1, 1])], [CALLBACKS]),
        ([list_deaths([], [1])], [CALLBACKS]),
    ],
)
def test_the_checker_reports_only_the_violated_property(events, expected):
    report = check_history(build_history([dict(event) for event in events]))
    assert [name for name, violations in report.violations.items() if violations] == expected
