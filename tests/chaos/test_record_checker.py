"""The property of the history's records fails for each kind of wrong record."""

import pytest

from chaos.checker.records import find_wrong_records
from tests.chaos.test_checker import build_history, enqueue, record_start, run_jobs

DONE = [1, "plain", "a", "done"]
FINISHED = [*enqueue("a"), *run_jobs("a")]
INTERRUPTED = [{"event": "interrupted", "job": "a"}]
DEBOUNCED = [
    {"event": "debounce_start", "key": "k", "job": "b", "run": "r", "process": 1},
    {"event": "debounce_end", "run": "r"},
    {"event": "revisions", "rows": ["k a", "k b"]},
]
CASES = {
    "one record": (True, FINISHED, [DONE]),
    "no record": (False, FINISHED, []),
    "two records": (False, FINISHED, [DONE, DONE]),
    "wrong state": (False, FINISHED, [[1, "plain", "a", "cancelled"]]),
    "record of an unfinished job": (False, [*enqueue("a"), *record_start("a")], [DONE]),
    "interrupted and cancelled": (True, INTERRUPTED, [[1, "cancellable_sync", "a", "cancelled"]]),
    "interrupted and done": (False, INTERRUPTED, [[1, "cancellable_sync", "a", "done"]]),
    "last debounced job": (True, DEBOUNCED, [[2, "debounced", "b", "done"]]),
    "no record of the last debounced job": (False, DEBOUNCED, []),
    "record of a replaced job": (
        False,
        DEBOUNCED,
        [[1, "debounced", "a", "done"], [2, "debounced", "b", "done"]],
    ),
}


@pytest.mark.parametrize(("is_valid", "events", "records"), CASES.values(), ids=CASES)
def test_property_holds_only_for_valid_records(is_valid, events, records):
    history = build_history(events, [{"event": "records", "records": records, "stored": []}])
    assert (list(find_wrong_records(history)) == []) == is_valid
