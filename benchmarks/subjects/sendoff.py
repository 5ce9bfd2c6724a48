"""Sendoff at its default settings, through its public interface."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import sendoff
from benchmarks.subjects.base import Subject, SubjectOptions
from sendoff.monitoring.reporter import MetricsReporter
from sendoff.worker.metrics import WorkerMetrics
from sendoff.worker.task_metrics import TaskMetrics

HELD_KEY = "held"


class Sendoff(Subject):
    keeps_history = True

    def __init__(self, options: SubjectOptions) -> None:
        super().__init__(options)
        self._app = sendoff.App(options.url, history=self.keeps_history)
        self.cleanup.callback(self._app.close)
        if options.capacity is not None:
            self._app.queue("default", capacity=options.capacity)
        on_start, self._text = options.on_start, options.text

        def handle(number: int, address: str) -> None:
            on_start(number)

        async def ahandle(number: int, address: str) -> None:
            on_start(number)

        async def handle_and_sleep(number: int, address: str) -> None:
            on_start(number)
            await asyncio.sleep(options.handler_duration)

        async_handler = handle_and_sleep if options.handler_duration else ahandle
        self._task = self._app.task(name="handle")(
            async_handler if options.handler == "async" else handle
        )
        self._failing_task = self._app.task(name="fail")(_fail)

    def enqueue(self, number: int) -> None:
        self._task.enqueue(number, self._text)

    async def aenqueue(self, number: int) -> None:
        await self._task.aenqueue(number, self._text)

    async def aenqueue_in_transaction(self, connection: Any, number: int) -> None:
        await self._task.using(tx=connection).aenqueue(number, self._text)

    def enqueue_many(self, numbers: Sequence[int], transaction: Any = None) -> None:
        task, get_order_key = self._task, self.options.get_order_key
        if self.options.keys is None:
            jobs = [task.job(number, self._text) for number in numbers]
        else:
            jobs = [
                task.using(order_key=get_order_key(number)).job(number, self._text)
                for number in numbers
            ]
        self._app.enqueue_many(jobs, tx=transaction)

    def enqueue_behind_dead_job(self, numbers: Iterable[int]) -> None:
        """Enqueue `numbers` behind a dead job that holds their order key."""
        self._failing_task.using(order_key=HELD_KEY).enqueue()
        waiting = self._task.using(order_key=HELD_KEY)
        self._app.enqueue_many(waiting.job(number, self._text) for number in numbers)
        # The failure is intended, so its traceback is suppressed.
        logging.disable(logging.ERROR)
        self._app.drain()
        logging.disable(logging.NOTSET)

    def run_worker(self) -> AbstractContextManager[object]:
        return self._app.worker()

    def drain(self, all_started: Callable[[], bool]) -> float:
        self._app.drain()
        return time.monotonic()

    def count_unfinished(self) -> int:
        counts = self._app._producer.store.get_stats(exact_up_to=10**9).counts
        return sum(count.job_count for count in counts if count.state != "done")


class WithoutHistory(Sendoff):
    keeps_history = False


class WithoutStatistics(Sendoff):
    """Sendoff with its metrics collection patched out, since no option disables it."""

    def __init__(self, options: SubjectOptions) -> None:
        super().__init__(options)
        for owner, method in (
            (WorkerMetrics, "record_claims"),
            (WorkerMetrics, "record_saturation"),
            (MetricsReporter, "_report_counters"),
            (MetricsReporter, "flush"),
            (TaskMetrics, "record_successes"),
        ):
            self.cleanup.enter_context(patch.object(owner, method, lambda *_: None))


async def _fail() -> None:
    raise sendoff.Permanent("intended failure that holds the order key")
