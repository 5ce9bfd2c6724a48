"""Async workflows, whose steps and waits can be concurrent."""

import asyncio
import threading

import pytest

import sendoff
from tests.workflows.helpers import list_step_states


def test_every_method_has_an_async_twin(app, sandbox, record_call, calls):
    double = app.task(lambda number: 2 * number, name="double")

    async def get_number() -> int:
        return 1

    @app.workflow
    async def run_all(workflow: sendoff.Workflow):
        await workflow.aadd_compensation("undo", record_call.job("undone"))
        number = await workflow.arun_step("async", get_number)
        thread_id = await workflow.arun_step("sync", threading.get_ident)
        await workflow.asleep_for("pause", 1)
        await workflow.asleep_until("past", sandbox.now)
        number += await workflow.await_for_signal("more", int)
        number = await workflow.arun_job("one", double.job(number))
        results = await workflow.arun_jobs("many", map(double.job, range(40)))
        return [thread_id != threading.get_ident(), number, sum([item async for item in results])]

    async def main():
        handle = await run_all.aenqueue()
        await handle.asend_signal("more", 2)
        await sandbox.aadvance(1)
        return await handle.aresult(0), len(await handle.alist_steps())

    assert asyncio.run(main()) == ([True, 6, 1560], 8)
    assert calls == []


@pytest.mark.parametrize("combinator", ["gather", "task_group"])
def test_a_waiting_branch_lets_concurrent_steps_finish(app, sandbox, calls, combinator):
    barrier = asyncio.Barrier(2)

    async def meet(name) -> str:
        calls.append(name)
        await asyncio.wait_for(barrier.wait(), 30)
        return name

    async def run_chain(workflow, name):
        await asyncio.gather(workflow.arun_step(f"{name}1", meet, name))
        return await workflow.arun_step(f"{name}2", meet, name)

    @app.workflow
    async def branch(workflow):
        awaitables = [
            workflow.await_for_signal("go", str),
            workflow.asleep_for("pause", 10),
            *(run_chain(workflow, name) for name in "ab"),
        ]
        if combinator == "gather":
            return await asyncio.gather(*awaitables, return_exceptions=True)
        async with asyncio.TaskGroup() as group:
            tasks = [*map(group.create_task, awaitables)]
        return [task.result() for task in tasks]

    handle = branch.enqueue()
    assert sandbox.run() == 1
    assert sorted(calls) == ["a", "a", "b", "b"]
    assert sandbox.advance(20) == 1
    handle.send_signal("go", "now")
    assert sandbox.run() == 1
    assert (handle.result(0), len(calls)) == (["now", None, "a", "b"], 4)


def test_a_failure_in_a_task_group_cancels_children_and_a_retry_replaces_them(
    app, sandbox, record_call, calls
):
    async def fail_once():
        calls.append("check")
        if len(calls) == 1:
            raise sendoff.Permanent("down")

    async def check_later(workflow):
        await workflow.asleep_for("pause", 1)
        await workflow.arun_step("check", fail_once)

    @app.workflow
    async def race(workflow):
        async with asyncio.TaskGroup() as group:
            group.create_task(workflow.arun_job("child", record_call.using(delay=60).job("child")))
            group.create_task(check_later(workflow))

    handle = race.enqueue()
    sandbox.advance(120)
    assert [job.id for job in app.jobs()] == [job.id for job in sandbox.dead()] == [handle.id]
    app.retry(handle.id)
    sandbox.advance(60)
    assert (handle.result(0), calls) == (None, ["check", "check", "child"])


@pytest.mark.stores("memory")
def test_concurrent_steps_keep_their_own_retry_delays(app, sandbox, calls):
    async def fail_once(delay):
        calls.append(delay)
        if calls.count(delay) == 1:
            raise sendoff.RetryIn(delay)

    @app.workflow
    async def retry_both(workflow):
        await asyncio.gather(*(workflow.arun_step(str(n), fail_once, n) for n in (5, 50)))

    handle = retry_both.enqueue()
    sandbox.advance(49)
    assert list_step_states(handle) == [("5", "done"), ("50", "pending")]
    sandbox.advance(1)
    assert handle.result(0) is None
