"""Workflows on real workers: crashes, interruption, shutdown, concurrency and scale."""

import asyncio
import json
from pathlib import Path

import pytest

import sendoff
from sendoff.app.client import get_state
from tests.support.waiting import wait_until
from tests.workflows.helpers import list_step_states, open_transaction

ROOT = Path(__file__).parents[2]


@pytest.mark.stores("sqlite", "postgres")
def test_killing_a_sync_workflow_at_every_checkpoint_changes_nothing(project, url):
    check_crashing_worker(project, url, "sync", "dead")


@pytest.mark.stores("sqlite")
def test_killing_an_async_workflow_at_every_checkpoint_changes_nothing(project, url):
    check_crashing_worker(project, url, "async", "done")


def check_crashing_worker(project, url, kind, ending):
    project.environment["PYTHONPATH"] = str(ROOT)
    result = project.run_python("-m", "tests.workflows.crashing_worker", url, kind, ending)
    assert result.returncode == 0, result.stderr
    outcome, effects, events = json.loads(result.stdout)
    assert outcome == ("Permanent: 1108" if ending == "dead" else "1108")
    compensations = ["refund", "release"] if ending == "dead" else []
    assert sorted(effects[1:4]) == ["label 0", "label 1", "label 2"]
    assert [effects[0], *effects[4:]] == ["charge", "ship", *compensations]
    # Each attempt is repeated once, after the kill that precedes its checkpoint.
    calls = [event for event in events if event.startswith("reserve")]
    assert calls == ["reserve 1", "reserve 1", "reserve 2", "reserve 2"]
    assert len(events) - len(calls) >= 34


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_concurrent_workflows_each_resume_once_with_their_own_results(app, calls, kind):
    double = app.task(lambda number: 2 * number, name="double", queue="children")

    def run_sync(workflow, number):
        calls.append(number)
        number = workflow.run_step("add", lambda: number + 1)
        return sum(workflow.run_jobs("all", map(double.job, range(number))))

    async def run_async(workflow, number):
        calls.append(number)
        number = await workflow.arun_step("add", lambda: number + 1)
        return sum(await workflow.arun_jobs("all", map(double.job, range(number))))

    task = app.workflow(run_sync if kind == "sync" else run_async, name="parent")
    handles = app.enqueue_many(map(task.job, range(60)))
    with app.worker(), app.worker():
        results = [handle.result(30) for handle in handles]
    assert results == [number * (number + 1) for number in range(60)]
    assert sorted(calls) == sorted([*range(60)] * 2)


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_an_interrupted_workflow_starts_no_further_step(app, record_call, calls, latch, kind):
    def run_sync(workflow):
        workflow.run_step("slow", lambda: latch.hold(sendoff.current()))
        workflow.add_compensation("undo", record_call.job("undone"))
        workflow.run_step("next", calls.append, "next")

    async def run_async(workflow):
        await workflow.aadd_compensation("undo", record_call.job("undone"))
        await asyncio.gather(
            workflow.await_for_signal("never"), workflow.arun_step("slow", latch.ahold)
        )
        await workflow.arun_step("next", calls.append, "next")

    handle = app.workflow(run_sync if kind == "sync" else run_async, name="slow").enqueue()
    with app.worker():
        latch.wait_for(1)
        assert handle.cancel(interrupt=True)
        latch.open()
        wait_until(lambda: "undone" in calls and not app.jobs())
    assert calls == ["undone"]


def test_compensations_wait_until_running_children_have_stopped(app, record_call, calls, latch):
    @app.task
    def ship():
        latch.hold()
        wait_until(lambda: sendoff.current().is_cancelled)
        calls.append("stopped")

    @app.workflow
    def fulfil(workflow):
        workflow.add_compensation("undo", record_call.job("undone"))
        workflow.run_job("ship", ship.job())

    handle = fulfil.enqueue()
    with app.worker():
        latch.wait_for(1)
        wait_until(handle.cancel)
        latch.open()
        wait_until(lambda: "undone" in calls and not app.jobs())
    assert calls == ["stopped", "undone"]


def test_a_stopping_worker_passes_a_workflow_on_after_its_current_step(app, calls, latch):
    def wait_for_shutdown():
        calls.append("first")
        latch.open()
        wait_until(lambda: sendoff.current().is_stopping)

    @app.workflow
    def deploy(workflow):
        workflow.run_step("first", wait_for_shutdown)
        workflow.run_step("second", calls.append, "second")

    handle = deploy.enqueue()
    with app.worker():
        latch.hold()
    assert list_step_states(handle) == [("first", "done")]
    app.drain()
    assert (calls, app.jobs(handle.id)[0].failures) == (["first", "second"], [])


@pytest.mark.stores("sqlite")
def test_a_store_outage_after_a_step_does_not_run_it_again(app, calls, monkeypatch):
    store = get_state(app).store.workflows
    write_checkpoints, faults = store.write_checkpoints, ["after", "before", "before"]

    def write_unreliably(starts, checkpoints):
        fault = faults.pop() if checkpoints and faults else None
        response = None if fault == "before" else write_checkpoints(starts, checkpoints)
        if fault:
            raise sendoff.OutcomeUnknown("the connection broke")
        return response

    monkeypatch.setattr(store, "write_checkpoints", write_unreliably)
    task = app.workflow(lambda workflow: workflow.run_step("a", calls.append, "a"), name="task")
    handle = task.enqueue()
    app.drain()
    assert (handle.result(0), calls, faults) == (None, ["a"], [])


@pytest.mark.stores("postgres")
def test_open_transactions_of_signals_and_steps_block_no_other_work(app, url, latch):
    def hold_transaction():
        with open_transaction(url) as connection:
            sendoff.current().complete(tx=connection, result="slow")
            latch.hold()

    @app.workflow
    async def overlap(workflow):
        slow_step = asyncio.create_task(workflow.arun_step("slow", hold_transaction))
        await workflow.arun_step("overlap", latch.wait_for, 1)
        await workflow.arun_step("open", latch.open)
        return [await slow_step, await workflow.await_for_signal("go")]

    handle = overlap.enqueue()
    with app.worker(), open_transaction(url) as connection:
        handle.send_signal("go", "uncommitted", tx=connection)
        wait_until(lambda: app.get_workflow(handle.id).awaited_steps)
        connection.commit()
        assert handle.result(30) == ["slow", "uncommitted"]
