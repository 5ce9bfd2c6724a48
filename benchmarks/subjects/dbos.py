"""DBOS, whose workflows are called directly from a pool of threads. That is its fastest mode."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import dbos

from benchmarks.subjects.base import Subject, SubjectOptions

THREAD_COUNT = 4


class DBOS(Subject):
    """Each job is a workflow of `step_count` steps. Its backlog is only a list in memory."""

    def __init__(self, options: SubjectOptions, step_count: int) -> None:
        super().__init__(options)
        dbos.DBOS(
            config={"name": "benchmark", "system_database_url": options.url, "log_level": "ERROR"}
        )
        self.cleanup.callback(dbos.DBOS.destroy)

        @dbos.DBOS.step()
        def increment(number: int) -> int:
            return number + 1

        @dbos.DBOS.workflow()
        def run_steps(number: int) -> None:
            for _ in range(step_count):
                number = increment(number)
            options.on_start(number - step_count)

        dbos.DBOS.launch()
        self._workflow = run_steps
        self._backlog: list[int] = []

    def enqueue_many(self, numbers: Sequence[int]) -> None:
        self._backlog += numbers

    @contextmanager
    def run_worker(self) -> Iterator[None]:
        with ThreadPoolExecutor(THREAD_COUNT) as executor:
            results = executor.map(self._workflow, self._backlog)
            yield
            list(results)

    def count_unfinished(self) -> int:
        return len(dbos.DBOS.list_workflows(status=["PENDING", "ERROR"], load_input=False))
