"""Each property can fail, and fails only when it should, on small histories."""

import subprocess
import sys

import pytest

from chaos.checker.events import read_events
from chaos.checker.history import History
from chaos.checker.properties import PROPERTIES, check_history
from chaos.processes import ROOT

LOST, UNEXPECTED, ORDER, EFFECTS, CAPACITY, OVERLAP, RESTART, SIZE, *_ = PROPERTIES


def enqueue(names, task="plain", *, key=None, result="accepted", transaction=False):
    """Each letter of `names` is a job, and together they name the call."""
    jobs = [(name, task, key) for name in names]
    call_event = {"event": "enqueue", "call": names, "jobs": jobs, "transaction": transaction}
    return [call_event, *(record_result(names, result) if result else [])]


def record_result(names, result="accepted"):
    return [{"event": "result", "call": names, "result": result}]


def record_start(name, process=1):
    return [{"event": "start", "job": name, "process": process, "thread": 1}]


def record_end(name):
    return [{"event": "end", "job": name}]


def run_jobs(names):
    return [event for name in names for event in record_start(name) + record_end(name)]


def start_run(name, run_id=None):
    return [record_start(name)[0] | {"run": run_id or name, "worker": "worker0"}]


def record_activity(name):
    return [{"event": "activity", "run": name}]


def inject_fault(name, target="worker0", seconds=0):
    return [{"event": "fault", "name": name, "target": target, "seconds": seconds}]


def resume_process(process):
    return [{"event": "resume", "processes": [process]}]


def build_history(*steps, stored=None, orders=(), effects="", jobs=0, faults=0):
    events = [
        {"event": "settings", "jobs": jobs, "faults": faults, "capacity": 2},
        *(event for step in steps for event in step),
        {"event": "faults_cleared"},
        {"event": "drained"},
        {"event": "database", "stored": stored or {}, "orders": orders, "effects": effects},
    ]
    return History(event | {"at": at} for at, event in enumerate(events))


INVALID_HISTORIES = {
    "a job disappears": (LOST, build_history(enqueue("a"))),
    "a job disappears midway": (LOST, build_history(enqueue("a"), record_start("a"))),
    "a job is stranded": (LOST, build_history(enqueue("a"), run_jobs("a"), stored={"a": "ready"})),
    "a healthy job is dead": (
        LOST,
        build_history(enqueue("a"), record_start("a"), stored={"a": "dead"}),
    ),
    "a healthy job is dead, and no fault ended its last run": (
        LOST,
        build_history(
            enqueue("a", "slow"),
            start_run("a", "first"),
            inject_fault("kill a child"),
            start_run("a", "second"),
            stored={"a": "dead"},
        ),
    ),
    "a job disappears whose commit was not answered": (
        LOST,
        build_history(enqueue("a", result=None, transaction=True), orders=["a"]),
    ),
    "a rolled-back job runs": (
        UNEXPECTED,
        build_history(enqueue("a", result="rolled back", transaction=True), run_jobs("a")),
    ),
    "a job runs without its transaction's row": (
        UNEXPECTED,
        build_history(enqueue("a", result="unknown", transaction=True), run_jobs("a")),
    ),
    "a rejected job runs": (
        UNEXPECTED,
        build_history(enqueue("a", result="rejected"), run_jobs("a")),
    ),
    "a job runs that nobody enqueued": (UNEXPECTED, build_history(run_jobs("a"))),
    "two calls swap": (
        ORDER,
        build_history(enqueue("a", key="k"), enqueue("b", key="k"), run_jobs("ba")),
    ),
    "two jobs of one call swap": (ORDER, build_history(enqueue("ab", key="k"), run_jobs("ba"))),
    "two jobs overlap": (
        ORDER,
        build_history(enqueue("ab", key="k"), record_start("a"), run_jobs("b"), record_end("a")),
    ),
    "a job runs again after the next": (
        ORDER,
        build_history(enqueue("ab", key="k"), run_jobs("aba")),
    ),
    "a dead job runs after the next": (
        ORDER,
        build_history(
            enqueue("ab", "failing", key="k"),
            run_jobs("b"),
            record_start("a"),
            stored={"a": "dead"},
        ),
    ),
    "another process was the frozen one": (
        ORDER,
        build_history(
            enqueue("ab", key="k"), run_jobs("ab"), resume_process(3), record_start("a", process=2)
        ),
    ),
    "a resumed thread starts what it had prefetched": (
        ORDER,
        build_history(
            enqueue("ab", key="k"), enqueue("c"), run_jobs("abc"), resume_process(1), run_jobs("ca")
        ),
    ),
    "effects swap": (
        ORDER,
        build_history(enqueue("ab", "effect", key="k"), run_jobs("ab"), effects="ba"),
    ),
    "an effect is doubled": (
        EFFECTS,
        build_history(enqueue("a", "effect"), run_jobs("aa"), effects="aa"),
    ),
    "an effect is missing": (EFFECTS, build_history(enqueue("a", "effect"), run_jobs("a"))),
    "one call passes the capacity": (
        CAPACITY,
        build_history(enqueue("abc", "bounded"), run_jobs("abc")),
    ),
    "a running job is left out of the capacity": (
        CAPACITY,
        build_history(
            enqueue("ab", "bounded"),
            record_start("a"),
            enqueue("c", "bounded"),
            record_end("a"),
            run_jobs("bc"),
        ),
    ),
    "a hanging attempt outlives its retry": (
        OVERLAP,
        build_history(
            enqueue("a", "hang_sync"), start_run("a"), run_jobs("a"), record_activity("a")
        ),
    ),
    "a subprocess outlives its killed parent": (
        OVERLAP,
        build_history(
            enqueue("a", "hang_subprocess"),
            start_run("a"),
            inject_fault("kill a child"),
            run_jobs("a"),
            record_activity("a"),
        ),
    ),
    "a slow job restarts after a fault of another worker": (
        RESTART,
        build_history(
            enqueue("a", "slow"),
            start_run("a"),
            inject_fault("kill a child", "worker1"),
            run_jobs("a"),
        ),
    ),
    "too few jobs": (SIZE, build_history(enqueue("a"), run_jobs("a"), jobs=2)),
    "too few faults": (SIZE, build_history(faults=1)),
}

VALID_HISTORIES = {
    "a healthy job is dead after faults ended its last two runs": build_history(
        enqueue("a", "slow"),
        start_run("a", "first"),
        inject_fault("kill a child"),
        start_run("a", "second"),
        inject_fault("kill a child"),
        stored={"a": "dead"},
    ),
    "a hanging attempt stops before its retry": build_history(
        enqueue("a", "hang_sync"), start_run("a"), record_activity("a"), run_jobs("a")
    ),
    "a worker that lost its lease overlaps the retry": build_history(
        enqueue("a", "hang_sync"),
        start_run("a"),
        inject_fault("freeze a worker past its lease", seconds=15),
        run_jobs("a"),
        record_activity("a"),
    ),
    "a slow job restarts after its process is killed": build_history(
        enqueue("a", "slow"), start_run("a"), inject_fault("kill a child"), run_jobs("a")
    ),
    "a job runs twice": build_history(enqueue("a"), run_jobs("aa")),
    "a poison job dies and its key goes on": build_history(
        enqueue("a", "poison", key="k"),
        enqueue("b", key="k"),
        record_start("a"),
        run_jobs("b"),
        stored={"a": "dead"},
    ),
    "a rolled-back job never runs": build_history(
        enqueue("a", result="rolled back", transaction=True)
    ),
    "unanswered jobs may run or not": build_history(
        enqueue("a", result=None), enqueue("b", result="unknown"), run_jobs("a")
    ),
    "keys pass each other": build_history(
        enqueue("a", key="k"), enqueue("b", key="l"), run_jobs("ba")
    ),
    "calls that overlap have no order": build_history(
        enqueue("a", key="k", result=None),
        enqueue("b", key="k"),
        record_result("a"),
        run_jobs("ba"),
    ),
    "a freeze delays the record of a start": build_history(
        enqueue("ab", key="k"), run_jobs("ab"), resume_process(2), record_start("a", process=2)
    ),
    "an effect's handler runs twice": build_history(
        enqueue("a", "effect"), run_jobs("aa"), effects="a"
    ),
    "capacity is used again": build_history(
        enqueue("ab", "bounded"), run_jobs("a"), enqueue("c", "bounded"), run_jobs("bc")
    ),
}


def list_violated_properties(history):
    return [name for name, violations in check_history(history).violations.items() if violations]


@pytest.mark.parametrize("case", INVALID_HISTORIES)
def test_fault_breaks_its_property_and_no_other(case):
    expected, history = INVALID_HISTORIES[case]
    assert list_violated_properties(history) == [expected]
    assert not check_history(history).passed


@pytest.mark.parametrize("case", VALID_HISTORIES)
def test_valid_history_passes(case):
    assert list_violated_properties(VALID_HISTORIES[case]) == []


def test_partial_last_line_is_ignored(tmp_path):
    (tmp_path / "worker-1.jsonl").write_text('{"event": "faults_cleared"}\n{"event": "sta')
    assert list(read_events(tmp_path)) == [{"event": "faults_cleared"}]


def test_checker_needs_only_the_standard_library():
    # Without the site module, neither Sendoff nor any other installed package can be imported.
    command = [sys.executable, "-E", "-S", "-m", "chaos.checker", "--help"]
    assert subprocess.run(command, cwd=ROOT, capture_output=True).returncode == 0
