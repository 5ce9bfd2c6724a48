"""Signals: storage, order, timeouts, types and transactions."""

from dataclasses import dataclass
from datetime import timedelta

import pytest

import sendoff
from tests.workflows.helpers import count_workflow_rows, open_transaction, redeploy


@dataclass
class Approval:
    approver: str


@pytest.fixture
def approve(app):
    @app.workflow(name="approve")
    def approve(workflow: sendoff.Workflow) -> Approval | None:
        try:
            return workflow.wait_for_signal("approval", Approval, timeout=timedelta(days=3))
        except sendoff.SignalTimeout:
            workflow.sleep_for("remind", 60)
            return None

    return approve


def test_signals_of_one_name_are_consumed_in_order_whenever_they_are_sent(app, sandbox):
    @app.workflow
    def collect(workflow) -> list[int]:
        return [workflow.wait_for_signal("number", int) for _ in range(4)]

    handle = collect.enqueue()
    handle.send_signal("number", 1)
    handle.send_signal("other", 0)
    handle.send_signal("number", 2)
    assert sandbox.run() == 1
    assert [step.name for step in app.get_workflow(handle.id).awaited_steps] == ["number"]
    collect.handle(handle.id).send_signal("number", 3)
    app.send_signal(handle.id, "number", 4)
    assert sandbox.run() == 1
    assert handle.result(0) == [1, 2, 3, 4]


def test_a_deploy_may_rename_the_workflow_and_the_signal_that_it_awaits(app, sandbox, approve):
    job_id = approve.enqueue().id
    sandbox.run()
    redeploy(app, approve)

    @app.workflow(name="review", aliases=["approve"])
    def review(workflow) -> str:
        return workflow.wait_for_signal("decision", str)

    review.handle(job_id).send_signal("decision", "accepted")
    sandbox.run()
    assert review.handle(job_id).result(0) == "accepted"


def test_a_timeout_is_stored_so_a_late_signal_changes_nothing(sandbox, approve):
    handle = approve.enqueue()
    sandbox.advance(timedelta(days=3))
    handle.send_signal("approval", Approval("late"))
    sandbox.advance(60)
    assert handle.result(0) is None


def test_the_deadline_decides_even_if_no_worker_runs_at_that_time(app, sandbox, approve):
    on_time, late = approve.enqueue(), approve.enqueue()
    sandbox.run()
    app.pause("default")
    on_time.send_signal("approval", Approval("ada"))
    sandbox.advance(timedelta(days=4))
    late.send_signal("approval", Approval("ada"))
    app.resume("default")
    sandbox.advance(60)
    assert (on_time.result(0), late.result(0)) == (Approval("ada"), None)


def test_a_value_of_the_wrong_type_is_refused_or_else_kept_aside(app, sandbox, approve):
    handle = approve.enqueue()
    handle.send_signal("approval", {"approver": 7})
    sandbox.run()
    (rejected,) = app.get_workflow(handle.id).signals
    assert rejected.error == "Expected `str`, got `int` - at `$.approver`"
    with pytest.raises(sendoff.InvalidJob, match="waits for a value of type Approval"):
        handle.send_signal("approval", "yes")
    with pytest.raises(sendoff.InvalidJob, match="cannot be stored as JSON"):
        handle.send_signal("approval", object())
    handle.send_signal("approval", {"approver": "ada"})
    sandbox.run()
    assert handle.result(0) == Approval("ada")


def test_a_signal_commits_or_rolls_back_with_its_transaction(url, sandbox, approve):
    with open_transaction(url) as connection:
        handle = approve.using(tx=connection).enqueue()
    with open_transaction(url) as connection:
        handle.send_signal("approval", Approval("rolled back"), tx=connection)
        connection.rollback()
    sandbox.run()
    with open_transaction(url) as connection:
        handle.send_signal("approval", Approval("committed"), tx=connection)
    sandbox.run()
    assert handle.result(0) == Approval("committed")


def test_a_signal_needs_an_unfinished_workflow(app, sandbox, approve, record_call):
    finished, cancelled, plain = approve.enqueue(), approve.enqueue(), record_call.enqueue(1)
    with pytest.raises(sendoff.WorkflowNotFound):
        app.send_signal(plain.id, "approval")
    finished.send_signal("approval", Approval("ada"))
    cancelled.cancel()
    sandbox.run()
    for handle in (finished, cancelled):
        with pytest.raises(sendoff.WorkflowNotFound, match=f"job {handle.id} is not a pending"):
            handle.send_signal("approval", Approval("ada"))


@pytest.mark.stores("sqlite", "postgres")
def test_cancelling_an_unstarted_workflow_deletes_its_signals(url, sandbox, approve):
    handle = approve.using(delay=60).enqueue()
    handle.send_signal("approval", Approval("ada"))
    sandbox.run()
    assert handle.cancel()
    assert count_workflow_rows(url) == 0
