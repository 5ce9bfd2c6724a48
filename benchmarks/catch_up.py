"""Compare the catch-up time that `doctor` predicts with the time that a real backlog takes."""

import argparse
import asyncio
import logging
import random
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, closing
from itertools import count
from typing import Any, NamedTuple

import sendoff
from harness import Postgres
from sendoff.monitoring.capacity import estimate_capacity
from sendoff.monitoring.snapshot import StoreSnapshot

TOLERANCE = 0.2
PREDICTION_DELAY = 8.0
POLL_INTERVAL = 0.1


class BacklogWorkload(NamedTuple):
    """A backlog that takes about 30 s. With `late`, it is enqueued after the workers start."""

    backlog: int
    run_time: float = 0.1
    queue: dict[str, Any] = {"concurrency": 10}  # noqa: RUF012
    arrival_rate: int = 0
    workers: int = 1
    keys: int = 0
    has_random_run_time: bool = False
    failure_rate: float = 0
    late: bool = False


WORKLOADS = {
    "plain": BacklogWorkload(3000),
    "arrivals": BacklogWorkload(1500, arrival_rate=50),
    "burst": BacklogWorkload(3000, late=True),
    "burst-and-arrivals": BacklogWorkload(2000, arrival_rate=30, late=True),
    "varied": BacklogWorkload(3000, has_random_run_time=True),
    "failing": BacklogWorkload(2400, failure_rate=0.2),
    "slow": BacklogWorkload(100, run_time=3),
    "quick": BacklogWorkload(50_000, run_time=0.005),
    "three-workers": BacklogWorkload(9000, workers=3),
    "rate": BacklogWorkload(1200, queue={"rate": "40/s"}),
    "global-concurrency": BacklogWorkload(1200, queue={"global_concurrency": 4}, workers=2),
    "one-key": BacklogWorkload(1200, run_time=0.02, keys=1, late=True),
    "five-keys": BacklogWorkload(1500, keys=5),
    "many-keys": BacklogWorkload(3000, keys=300),
}


def measure_catch_up(url: str, workload: BacklogWorkload) -> tuple[float | None, float]:
    """Return the predicted and the actual catch-up time, in seconds."""
    app, numbers, stopped = sendoff.App(url), count(), threading.Event()
    app.queue("default", **workload.queue)

    @app.task(name="work")
    async def work() -> None:
        await asyncio.sleep(
            workload.run_time * (random.expovariate() if workload.has_random_run_time else 1)
        )
        if random.random() < workload.failure_rate:
            raise sendoff.RetryIn(0)

    def enqueue(jobs: int) -> None:
        keys = (str(next(numbers) % workload.keys) if workload.keys else None for _ in range(jobs))
        app.enqueue_many(work.using(order_key=key).job() for key in keys)

    def keep_enqueueing() -> None:
        started_at, sent = time.monotonic(), 0
        while not stopped.wait(POLL_INTERVAL):
            due = int((time.monotonic() - started_at) * workload.arrival_rate)
            enqueue(due - sent)
            sent = due

    def has_backlog() -> bool:
        [queue] = app.status()
        return queue.ready + queue.waiting + (0 if workload.arrival_rate else queue.running) > 0

    with closing(app), ExitStack() as cleanup:
        enqueue(0 if workload.late else workload.backlog)
        for _ in range(workload.workers):
            cleanup.enter_context(app.worker())
        (producer := threading.Thread(target=keep_enqueueing)).start()
        cleanup.callback(producer.join)
        cleanup.callback(stopped.set)
        if workload.late:
            time.sleep(PREDICTION_DELAY)
            enqueue(workload.backlog)
        time.sleep(PREDICTION_DELAY)
        snapshot, started_at = StoreSnapshot(app._get_store()), time.monotonic()
        estimate = estimate_capacity(snapshot, snapshot.queues["default"])
        while has_backlog():
            time.sleep(2 * POLL_INTERVAL)
        return estimate and estimate.catch_up, time.monotonic() - started_at


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.catch_up", description=__doc__)
    parser.add_argument(
        "workloads", nargs="*", choices=WORKLOADS, metavar="workload", help="%(choices)s"
    )
    parser.add_argument("--postgres", action="store_true", help="instead of SQLite")
    arguments, missed = parser.parse_args(), False
    logging.getLogger("sendoff").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as directory, ExitStack() as servers:
        server = servers.enter_context(Postgres()) if arguments.postgres else None
        print(f"{'shape':<20}{'predicted':>10}{'real':>10}{'error':>10}")
        for name in arguments.workloads or WORKLOADS:
            url = server.create_database() if server else f"sqlite:///{directory}/{name}.db"
            predicted, actual = measure_catch_up(url, WORKLOADS[name])
            predicted = float("inf") if predicted is None else predicted
            error = predicted / actual - 1
            missed |= abs(error) > TOLERANCE
            print(f"{name:<20}{predicted:>10.1f}{actual:>10.1f}{error:>+10.0%}", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
