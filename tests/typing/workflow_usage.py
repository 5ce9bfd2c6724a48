"""Like usage.py, for workflows."""

from collections.abc import Sequence
from typing import assert_type

import sendoff

app = sendoff.App("memory://")


@app.task
async def count_items(order_id: int) -> int:
    return order_id


def charge_card(order_id: int) -> str:
    return str(order_id)


@app.workflow
def fulfil(workflow: sendoff.Workflow, order_id: int) -> str:
    jobs = [count_items.job(order_id)]
    assert_type(workflow.run_job("one", jobs[0]), int)
    assert_type(workflow.run_jobs("all", jobs), Sequence[int])
    assert_type(
        workflow.run_jobs("any", jobs, return_exceptions=True)[0], int | sendoff.ChildFailed
    )
    assert_type(workflow.wait_for_signal("approval", bool, timeout=60), bool)
    workflow.run_step("charge", charge_card, "ada")  # type: ignore[arg-type]
    return assert_type(workflow.run_step("charge", charge_card, order_id), str)


@app.workflow(queue="orders")
async def audit(workflow: sendoff.Workflow) -> int:
    assert_type(await workflow.arun_step("charge", charge_card, 1), str)
    assert_type(await workflow.arun_job("child", fulfil.job(1)), str)
    return assert_type(await workflow.arun_step("count", count_items, 1), int)


def start_workflows() -> None:
    assert_type(fulfil.using(delay=1).enqueue(1), sendoff.WorkflowHandle[str])
    assert_type(audit.handle(1).result(), int)
    fulfil.enqueue("ada")  # type: ignore[arg-type]
