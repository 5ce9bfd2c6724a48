"""The lazy sequence of a step's child results."""

from collections.abc import AsyncIterator, Iterator, Sequence
from itertools import chain, islice, repeat
from operator import index as to_index
from typing import Any, overload, override

from msgspec import json

from sendoff.app.workflows.run import WorkflowRun
from sendoff.core.workflow_errors import (
    MAX_LISTED_FAILURE_COUNT,
    ChildFailed,
    ChildFailure,
    create_child_error,
)
from sendoff.core.workflows import ChildOutcome, StoredStep
from sendoff.errors import NoResult
from sendoff.runtime.operations import Operation, arun_operation, run_operation

# The page size adapts, so that a page has about this many bytes of results.
PAGE_BYTES = 2 * 1024 * 1024
INITIAL_PAGE_SIZE = 32
MAX_PAGE_SIZE = 2000


class ChildResults[Result](Sequence[Result]):
    """The results of a step's children, in order. It holds one page of them in memory.

    In an async workflow, `async for` reads the pages without blocking the event loop.
    """

    def __init__(self, run: WorkflowRun, step: StoredStep) -> None:
        self._run = run
        self._step = step
        self._page_size = INITIAL_PAGE_SIZE
        # The current page's first index, and the task and the outcome of each child in it.
        self._page: tuple[int, list[tuple[str, ChildOutcome | None]]] = (0, [])

    def __repr__(self) -> str:
        return f'<{len(self):,} results of step "{self._step.key}">'

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, list | tuple | ChildResults):
            return NotImplemented
        return len(self) == len(other) and all(a == b for a, b in zip(self, other, strict=True))

    @override
    def __len__(self) -> int:
        return self._step.child_count

    @overload
    def __getitem__(self, index: int) -> Result: ...
    @overload
    def __getitem__(self, index: slice) -> list[Result]: ...
    @override
    def __getitem__(self, index: int | slice) -> Result | list[Result]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        index = range(len(self))[to_index(index)]
        start, entries = self._page
        if not start <= index < start + len(entries):
            start, entries = index, run_operation(self.read_page(index))
        result: Result = self._decode_result(index, *entries[index - start])
        return result

    @override
    def __iter__(self) -> Iterator[Result]:
        start = 0
        while start < len(self):
            entries = run_operation(self.read_page(start))
            yield from self._decode_page(start, entries)
            start += len(entries)

    async def __aiter__(self) -> AsyncIterator[Result]:
        start = 0
        while start < len(self):
            entries = await arun_operation(self.read_page(start))
            for result in self._decode_page(start, entries):
                yield result
            start += len(entries)

    def read_page(self, start: int) -> Operation[list[tuple[str, ChildOutcome | None]]]:
        """Return the task and the outcome of some consecutive children from index `start`."""
        run, step = self._run, self._step
        if self._page[0] == start and self._page[1]:
            return self._page[1]
        assert step.step_id
        page = yield from run.call_store(
            run.store.read_children, step.step_id, start, self._page_size
        )
        if page is None:
            raise NoResult(f'the results of step "{step.key}" were deleted with their workflow')
        outcomes = {outcome.job_id: outcome for outcome in page.outcomes}
        tasks = chain.from_iterable(repeat(task, job_count) for task, job_count in page.task_runs)
        entries = list(
            zip(
                islice(tasks, start - page.first_index, None),
                map(outcomes.get, page.job_ids),
                strict=False,
            )
        )
        byte_count = sum(len(outcome.result or outcome.error or "") for outcome in page.outcomes)
        fitting_count = PAGE_BYTES * len(entries) // (byte_count + 1) + 1
        self._page_size = min(fitting_count, 8 * self._page_size, MAX_PAGE_SIZE)
        self._page = (start, entries)
        return entries

    def create_error(self) -> Operation[ChildFailed]:
        """Return the error that lists the children that are dead or cancelled."""
        step, start = self._step, 0
        failures: list[ChildFailure] = []
        listed_count = min(step.failed_count, MAX_LISTED_FAILURE_COUNT)
        while len(failures) < listed_count and start < len(self):
            entries = yield from self.read_page(start)
            failures += [
                ChildFailure(index, outcome.job_id, task, outcome.final_error)
                for index, (task, outcome) in enumerate(entries, start)
                if outcome and outcome.final_error
            ]
            start += len(entries)
        return create_child_error(step.key, failures[:listed_count], step.failed_count)

    def _decode_page(
        self, start: int, entries: list[tuple[str, ChildOutcome | None]]
    ) -> Iterator[Result]:
        for index, (task, outcome) in enumerate(entries, start):
            yield self._decode_result(index, task, outcome)

    def _decode_result(self, index: int, task: str, outcome: ChildOutcome | None) -> Any:
        if outcome and outcome.final_error:
            failure = ChildFailure(index, outcome.job_id, task, outcome.final_error)
            return create_child_error(self._step.key, [failure], 1)
        return outcome and decode_child_result(self._run, self._step, task, outcome.result)


def decode_child_result(run: WorkflowRun, step: StoredStep, task: str, result: str | None) -> Any:
    """Return a child's `result` by the return annotation of its `task`."""
    if result is None or result == "null":
        return None

    def decode(text: str) -> Any:
        definition = run.app._state.registry.find_definition(task)
        return (definition.codec.decode_result if definition else json.decode)(text)

    return run.decode_result(step.key, result, decode)
