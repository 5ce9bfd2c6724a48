"""Sendoff's workflows at their default settings."""

from collections.abc import Sequence
from typing import Any

import sendoff
from benchmarks.subjects.base import SubjectOptions
from benchmarks.subjects.sendoff import Sendoff


def increment(number: int) -> int:
    return number + 1


async def aincrement(number: int) -> int:
    return number + 1


class StepWorkflows(Sendoff):
    """Each job is a workflow of `step_count` steps, which reports its number after the last."""

    def __init__(self, options: SubjectOptions, step_count: int) -> None:
        super().__init__(options)
        names = [f"step:{index}" for index in range(step_count)]

        def run_steps(workflow: sendoff.Workflow, number: int) -> None:
            for name in names:
                number = workflow.run_step(name, increment, number)
            options.on_start(number - step_count)

        async def arun_steps(workflow: sendoff.Workflow, number: int) -> None:
            for name in names:
                number = await workflow.arun_step(name, aincrement, number)
            options.on_start(number - step_count)

        function: Any = arun_steps if options.handler == "async" else run_steps
        self._workflow = self._app.workflow(function, name="run_steps")

    def enqueue_many(self, numbers: Sequence[int], transaction: Any = None) -> None:
        self._app.enqueue_many(map(self._workflow.job, numbers))


class FanOutWorkflow(Sendoff):
    """`enqueue(n)` starts one workflow, whose `n` children are the jobs of the plain drain."""

    def __init__(self, options: SubjectOptions) -> None:
        super().__init__(options)

        def fan_out(workflow: sendoff.Workflow, child_count: int) -> int:
            jobs = (self._task.job(number, self._text) for number in range(child_count))
            return len(list(workflow.run_jobs("children", jobs)))

        self._workflow = self._app.workflow(fan_out, name="fan_out")

    def enqueue(self, number: int) -> None:
        self._workflow.enqueue(number)
