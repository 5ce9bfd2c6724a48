"""Steps: stored results, retries, transactions, deploys and limits."""

import random
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal

import pytest

import sendoff
from sendoff.core import workflows
from tests.workflows.helpers import (
    count_workflow_rows,
    get_last_error,
    list_step_states,
    open_transaction,
    redeploy,
)


@dataclass
class Charge:
    id: str
    amount: Decimal


def test_a_finished_step_returns_its_typed_result_on_every_replay(app, sandbox, calls):
    def charge_card(amount) -> Charge:
        calls.append(amount)
        return Charge("ch_1", Decimal(amount))

    @app.workflow
    def pay(workflow: sendoff.Workflow, amount: int) -> Charge:
        charge = workflow.run_step("charge", charge_card, amount=amount)
        workflow.sleep_for("settle", timedelta(days=3))
        workflow.sleep_until("report", start + timedelta(days=4))
        return charge

    start, handle = sandbox.now, pay.enqueue(7)
    sandbox.advance(timedelta(days=3, seconds=-1))
    assert list_step_states(handle) == [("charge", "done"), ("settle", "pending")]
    sandbox.advance(timedelta(days=1))
    assert app.jobs(handle.id)[0].state == "scheduled"
    sandbox.advance(1)
    assert handle.result(0) == Charge("ch_1", Decimal(7))
    assert calls == [7]


def test_attempts_are_counted_for_each_step(app, sandbox, calls):
    def fail_twice(name):
        calls.append((name, sendoff.current().attempt, sendoff.current().is_last_attempt))
        if sendoff.current().attempt < 3:
            raise OSError("unavailable")
        return name

    @app.workflow(retry=sendoff.Retry(attempts=3, base=10))
    def run_both(workflow):
        return [workflow.run_step(name, fail_twice, name) for name in "ab"]

    handle = run_both.enqueue()
    sandbox.advance(9)
    assert calls == [("a", 1, False)]
    sandbox.advance(200)
    assert handle.result(0) == ["a", "b"]
    assert calls == [(name, attempt, attempt == 3) for name in "ab" for attempt in (1, 2, 3)]


def test_a_suspension_resets_the_attempts_that_failed_outside_steps(app, sandbox, calls):
    @app.workflow(retry=sendoff.Retry(attempts=2))
    def repeat(workflow):
        for index in range(3):
            if index not in calls:
                calls.append(index)
                raise OSError("unavailable")
            workflow.sleep_for(str(index), 10)

    handle = repeat.enqueue()
    sandbox.advance(60)
    assert handle.result(0) is None


def test_run_now_retries_a_step_but_does_not_shorten_a_sleep(app, sandbox, calls):
    def fail_once():
        calls.append("call")
        if len(calls) == 1:
            raise sendoff.RetryIn(3600)

    @app.workflow
    def wait(workflow):
        workflow.run_step("call", fail_once)
        workflow.sleep_for("pause", 3600)

    handle = wait.enqueue()
    for _ in range(3):
        sandbox.run()
        assert handle.run_now()
    assert list_step_states(handle) == [("call", "done"), ("pause", "pending")]


def test_a_caught_step_failure_takes_the_same_branch_on_every_replay(app, sandbox, calls):
    def fail_once():
        calls.append("call")
        if len(calls) == 1:
            raise OSError("declined")

    @app.workflow
    def fall_back(workflow):
        try:
            workflow.using(retry=sendoff.Retry(attempts=1)).run_step("primary", fail_once)
        except sendoff.StepFailed as error:
            workflow.sleep_for("pause", 5)
            return f"{error.name}: {error.error.splitlines()[0]}"

    handle = fall_back.enqueue()
    sandbox.advance(5)
    assert handle.result(0) == "primary: OSError: declined"
    assert calls == ["call"]


def test_a_retried_workflow_resumes_at_the_step_that_made_it_dead(app, sandbox, calls):
    def fail_first_call(name):
        calls.append(name)
        if calls.count(name) == 1:
            raise sendoff.Permanent(f"{name} is down")

    @app.workflow
    def process(workflow):
        workflow.run_step("first", calls.append, "first")
        with pytest.raises(sendoff.StepFailed):
            workflow.run_step("optional", fail_first_call, "optional")
        workflow.run_step("required", fail_first_call, "required")

    handle = process.enqueue()
    sandbox.run()
    with pytest.raises(sendoff.JobFailed, match=r'step "required" failed.*required is down'):
        handle.result(0)
    assert app.retry(handle.id) == 1
    sandbox.run()
    assert handle.result(0) is None
    assert calls == ["first", "optional", "required", "required"]


def test_handlers_and_finally_blocks_cannot_act_on_a_suspension(app, sandbox, calls):
    @app.workflow
    def guard(workflow):
        try:
            workflow.sleep_for("pause", 10)
        except Exception:
            calls.append("caught")
        finally:
            workflow.run_step("cleanup", calls.append, "cleanup")

    @app.workflow
    def swallow(workflow):
        try:
            workflow.sleep_for("pause", 10)
        except BaseException:
            return "early"
        return "on time"

    guard.enqueue()
    handle = swallow.enqueue()
    sandbox.advance(9)
    assert calls == []
    sandbox.advance(1)
    assert (calls, handle.result(0)) == (["cleanup"], "on time")


def test_complete_stores_the_checkpoint_only_if_its_transaction_commits(app, url, sandbox, calls):
    def write_row() -> int:
        step = sendoff.current()
        calls.append(step.uid)
        with open_transaction(url) as connection:
            step.complete(tx=connection, result=step.attempt)
            if step.attempt == 1:
                raise OSError("rolled back")
        raise OSError("raised after the commit")

    @app.workflow
    def write(workflow) -> int:
        attempt = workflow.run_step("write", write_row)
        workflow.run_step("other", lambda: calls.append(sendoff.current().uid))
        calls.append(sendoff.current().uid)
        return attempt

    handle = write.enqueue()
    sandbox.advance(10)
    assert handle.result(0) == 2
    assert calls[0] == calls[1]
    assert len(calls) == 4 and len(set(calls)) == 3


def test_a_deploy_may_add_remove_and_reorder_steps(app, sandbox, calls):
    generator = random.Random(17)

    def record_name(name) -> str:
        calls.append(name)
        return name

    for _ in range(5):
        calls.clear()
        old_names, new_names = (generator.sample("abcdef", 4) for _ in range(2))

        @app.workflow(name="evolve")
        def old_version(workflow, names=old_names):
            for name in names:
                workflow.run_step(name, record_name, name)
            workflow.wait_for_signal("removed")

        handle = old_version.enqueue()
        sandbox.run()
        redeploy(app, old_version)

        @app.workflow(name="evolve")
        def new_version(workflow, names=new_names):
            results = [workflow.run_step(name, record_name, name) for name in names]
            workflow.sleep_for("added", 5)
            return results

        handle.send_signal("removed")
        assert sandbox.run() == 1
        sandbox.advance(5)
        assert handle.result(0) == new_names
        assert sorted(calls) == sorted({*old_names, *new_names})
        redeploy(app, new_version)


def test_a_result_that_no_longer_decodes_is_reported_and_kept(app, sandbox, record_call, calls):
    def deploy(result_type):
        def load() -> result_type:
            calls.append("load")
            return "seven"

        @app.workflow(name="typed")
        def typed(workflow):
            workflow.add_compensation("undo", record_call.job("undone"))
            try:
                value = workflow.run_step("load", load)
            except Exception:
                return "wrong branch"
            workflow.sleep_for("pause", 1)
            return value

        return typed

    task = deploy(str)
    handle = task.enqueue()
    sandbox.run()
    redeploy(app, task)
    deploy(int)
    sandbox.advance(1)
    error = get_last_error(app, handle.id)
    assert 'step "load" of typed does not match this code: Expected `int`, got `str`' in error
    redeploy(app, task)
    deploy(str)
    sandbox.advance(30)
    assert (handle.result(0), calls) == ("seven", ["load"])


@pytest.mark.stores("sqlite", "postgres")
def test_a_result_and_its_steps_are_deleted_after_24_hours(app, url, sandbox, record_call):
    @app.workflow(keep=None)
    def unkept(workflow):
        workflow.add_compensation("undo", record_call.job("undone"))
        workflow.run_job("child", record_call.job("child"))
        return 1

    @app.workflow
    def finish(workflow):
        workflow.add_compensation("undo", record_call.job("undone"))
        return workflow.run_job("child", unkept.job())

    handle = finish.enqueue()
    handle.send_signal("unused")
    sandbox.advance(timedelta(hours=24, seconds=-1))
    assert handle.result(0) == 1 and count_workflow_rows(url) > 0
    sandbox.advance(1)
    assert (handle.list_steps(), count_workflow_rows(url)) == ([], 0)
    assert [job.arguments["value"] for job in sandbox.enqueued(record_call)] == ["child"]


async def do_nothing():
    pass


INVALID_USES = {
    "is used twice": lambda workflow: [workflow.run_step("same", int) for _ in range(2)],
    "a replay would skip": lambda workflow: workflow.run_step("a", workflow.sleep_for, "b", 1),
    "pass a string that is not empty": lambda workflow: workflow.run_step("", int),
    "only printable": lambda workflow: workflow.wait_for_signal("a\x1f1"),
    "pass a function": lambda workflow: workflow.run_step("a", 3),
    "await arun_step": lambda workflow: workflow.run_step("a", do_nothing),
    "cannot be stored as JSON": lambda workflow: workflow.run_step("a", lambda: object()),
    "over the limit of 1,048,576": lambda workflow: workflow.run_step("a", lambda: "x" * 2**20),
    "limit of 50 steps": lambda workflow: [workflow.run_step(str(n), int) for n in range(51)],
    "bytes in total": lambda workflow: [workflow.run_step(n, lambda: n * 600) for n in "ab"],  # noqa: B023
    "is not a job": lambda workflow: workflow.run_job("a", print),
}


@pytest.mark.stores("memory")
@pytest.mark.parametrize("message", INVALID_USES)
def test_invalid_use_makes_the_workflow_dead_at_once(app, sandbox, monkeypatch, message):
    monkeypatch.setattr(workflows, "MAX_STEP_COUNT", 50)
    monkeypatch.setattr(workflows, "MAX_TOTAL_RESULT_BYTES", 1000)
    handle = app.workflow(INVALID_USES[message], name="invalid").enqueue()
    sandbox.run()
    with pytest.raises(sendoff.JobFailed, match=message):
        handle.result(0)


@pytest.mark.stores("memory")
def test_a_workflow_needs_a_parameter_for_the_workflow_object(app):
    with pytest.raises(sendoff.ConfigurationError, match="no parameter for the Workflow"):
        app.workflow(lambda: None, name="empty")
