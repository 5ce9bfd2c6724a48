"""Sendoff with its backlog distributed over partitions that have a concurrency limit."""

from collections.abc import Sequence
from typing import Any

from benchmarks.subjects.base import ADDRESS, SubjectOptions
from benchmarks.subjects.sendoff import Sendoff

PARTITION_CONCURRENCY = 2


class Partitioned(Sendoff):
    def __init__(self, options: SubjectOptions, partition_count: int) -> None:
        super().__init__(options)
        self._partition_count = partition_count
        self._app.queue("default", partition_concurrency=PARTITION_CONCURRENCY)

    def enqueue_many(self, numbers: Sequence[int], transaction: Any = None) -> None:
        jobs = [
            self._task.using(partition_key=f"tenant-{number % self._partition_count}").job(
                number, ADDRESS
            )
            for number in numbers
        ]
        self._app.enqueue_many(jobs, tx=transaction)
