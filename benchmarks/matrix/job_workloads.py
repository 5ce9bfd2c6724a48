"""Job workloads, each enqueued in bulk, enqueued individually, and drained."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import pydantic

import sendoff
from benchmarks.workloads import Metrics
from benchmarks.workloads.checks import StartRecorder

SECONDS = 1.5


class Address(pydantic.BaseModel):
    name: str
    email: str
    visits: int


@dataclass(frozen=True)
class JobWorkload:
    """A job's argument and options. Calling it measures the enqueue and drain rates."""

    argument: object = "x" * 100
    task: dict[str, Any] = field(default_factory=dict)
    queue: dict[str, Any] = field(default_factory=dict)
    # A job's options, by its number.
    options: Callable[[int], dict[str, Any]] | None = None
    handler: str = "async"
    bulk: int = 1000

    def __call__(self, url: str, scale: float) -> Metrics:
        logging.disable(logging.WARNING)
        recorder = StartRecorder()
        with closing(sendoff.App(url)) as app:
            app.queue("default", **self.queue)
            task = self._register(app, recorder.record)
            get_task = (
                (lambda number: task.using(**self.options(number)))
                if self.options
                else lambda _: task
            )
            arguments = self._build_arguments
            app.status()
            count, metrics = 0, {}
            for metric, duration_fraction in ("bulk", 1), ("single", 0.3):
                first, started = count, time.monotonic()
                while (elapsed := time.monotonic() - started) < SECONDS * scale * duration_fraction:
                    if metric == "single":
                        get_task(count).enqueue(*arguments(count))
                        count += 1
                    else:
                        numbers = range(count, count := count + self.bulk)
                        app.enqueue_many(
                            [get_task(number).job(*arguments(number)) for number in numbers]
                        )
                metrics[metric] = (count - first) / elapsed
            started = time.monotonic()
            app.drain()
            metrics["drain"] = count / (time.monotonic() - started)
        recorder.check_each_ran_once(count)
        return metrics

    def _build_arguments(self, number: int) -> tuple[object, ...]:
        return ((number, self.argument),) if self.handler == "batch" else (number, self.argument)

    def _register(self, app: sendoff.App, record: Callable[[int], None]) -> Any:
        argument_type = type(self.argument)

        def handle_sync(number: int, argument: argument_type) -> int:
            record(number)
            return number

        async def handle_async(number: int, argument: argument_type) -> int:
            record(number)
            return number

        async def handle_and_yield(number: int, argument: argument_type) -> None:
            record(number)
            await asyncio.sleep(0)

        async def fail_once(number: int, argument: argument_type) -> None:
            if sendoff.current().attempt == 1:
                raise OSError("rejected")
            record(number)

        def handle_batch(items: list[tuple[int, argument_type]]) -> None:
            for number, _ in items:
                record(number)

        if self.handler == "batch":
            return app.batch(size=500, **self.task)(handle_batch)
        handlers = {
            "sync": handle_sync,
            "async": handle_async,
            "yielding": handle_and_yield,
            "failing": fail_once,
        }
        return app.task(handlers[self.handler], **self.task)


def _build_key_options(number: int) -> dict[str, Any]:
    return {"order_key": f"user:{number % 1000}"}


def _build_idempotency_options(number: int) -> dict[str, Any]:
    return {"idempotency_key": f"signup:{number}"}


def _build_queue_options(number: int) -> dict[str, Any]:
    return {"queue": f"queue-{number % 100}"}


def _build_priority_options(number: int) -> dict[str, Any]:
    return {"priority": number * 7 % 10}


def _build_header_options(number: int) -> dict[str, Any]:
    return {"headers": {"request": number}, "expires": 3600}


JOB_WORKLOADS = {
    "100 B, async handler": JobWorkload(),
    "Sync handler": JobWorkload(handler="sync"),
    "Async handler that yields": JobWorkload(handler="yielding"),
    "Batch handler": JobWorkload(handler="batch"),
    "10 kB": JobWorkload("x" * 10_000),
    "1 MB": JobWorkload("x" * 1_000_000, bulk=10),
    "Pydantic argument": JobWorkload(Address(name="Ada", email="ada@example.com", visits=3)),
    "Kept result": JobWorkload(task={"keep": 3600}),
    "Queue with a capacity": JobWorkload(queue={"capacity": 1_000_000}),
    "Rate far above the load": JobWorkload(queue={"rate": "1000000/s"}),
    "global_concurrency of 20": JobWorkload(queue={"global_concurrency": 20}),
    "1,000 order keys": JobWorkload(options=_build_key_options),
    "Idempotency keys": JobWorkload(options=_build_idempotency_options),
    "Headers and expiry": JobWorkload(options=_build_header_options),
    "100 queues": JobWorkload(options=_build_queue_options),
    "10 priorities": JobWorkload(options=_build_priority_options),
    "Every job fails once": JobWorkload(handler="failing", task={"retry": sendoff.Retry(base=0)}),
}
