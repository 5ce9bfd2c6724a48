"""Each workflow property can fail, and fails only when it should."""

import pytest

from chaos.checker.properties import check_history
from chaos.checker.workflows import LABELS, STEP_EFFECTS
from tests.chaos.test_checker import build_history

ENDING = "every workflow reached its ending"
STEPS = "no finished workflow step ran again"
EFFECTS = "workflow effects and fan-ins happened exactly once"
COMPENSATIONS = "compensations ran exactly once, last first"
UNDONE = ["refund", "release"]


@pytest.mark.parametrize(
    ("ending", "state", "effects", "expected"),
    [
        ("done", "done", STEP_EFFECTS, []),
        ("dead", "dead", [*STEP_EFFECTS, *UNDONE], []),
        ("cancelled", None, [], []),
        ("cancelled", None, ["charge", "release"], []),
        ("cancelled", "done", STEP_EFFECTS, []),
        ("done", "scheduled", [], [ENDING]),
        ("done", None, [], [ENDING]),
        ("done", "done", STEP_EFFECTS[:-1], [ENDING]),
        ("done", "done", [*STEP_EFFECTS[:-1], "ship other"], [STEPS]),
        ("done", "done", [*STEP_EFFECTS, "fan-in"], [EFFECTS]),
        ("done", "done", ["charge", "fan-in", *LABELS, "ship"], [EFFECTS]),
        ("done", "done", [*STEP_EFFECTS, *UNDONE], [COMPENSATIONS]),
        ("dead", "dead", [*STEP_EFFECTS, "release"], [COMPENSATIONS]),
        ("dead", "dead", [*STEP_EFFECTS, *UNDONE[::-1]], [COMPENSATIONS]),
        ("dead", "dead", [*STEP_EFFECTS, "refund", *UNDONE], [COMPENSATIONS]),
        ("cancelled", None, ["charge", *UNDONE, "label0"], [COMPENSATIONS]),
    ],
)
def test_the_checker_reports_only_the_violated_property(ending, state, effects, expected):
    event = {
        "event": "workflows",
        "starts": [f"w 1 {ending}"],
        "stored": [[1, state, None]] if state else [],
        "effects": [f"w {effect if ' ' in effect else f'{effect} token'} 31" for effect in effects],
    }
    assert list_violated_properties([event]) == expected


def test_a_step_that_finishes_twice_is_reported():
    step = {"event": "workflow_step", "name": "w", "step": "draw"}
    assert list_violated_properties([step, step.copy()]) == [STEPS]


def list_violated_properties(events):
    report = check_history(build_history(events))
    return [name for name, violations in report.violations.items() if violations]
