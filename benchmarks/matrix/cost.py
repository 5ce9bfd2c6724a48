"""What one job costs the PostgreSQL server, in processor time and in WAL. Linux only."""

import asyncio
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from itertools import batched

import psycopg

import sendoff
from benchmarks.cpu_time import read_server_cpu_time
from benchmarks.workloads import Metrics
from benchmarks.workloads.checks import StartRecorder


def measure(
    url: str, scale: float, *, jobs: int, bulk: int = 1, keys: int = 0, run_time: float = 0
) -> Metrics:
    """Measure the cost of a job. With `run_time`, a worker runs while jobs are enqueued."""
    if not url.startswith("postgresql"):
        return {}
    count, recorder = round(jobs * scale), StartRecorder()
    with closing(sendoff.App(url)) as app, psycopg.connect(url, autocommit=True) as connection:

        @app.task(name="handle")
        async def handle(number: int, text: str) -> None:
            recorder.record(number)
            if run_time:
                await asyncio.sleep(run_time)

        def produce() -> None:
            for numbers in batched(range(count), bulk, strict=False):
                app.enqueue_many(
                    handle.using(order_key=str(number % keys) if keys else None).job(
                        number, "x" * 100
                    )
                    for number in numbers
                )
                time.sleep(run_time / 10)

        def run_lifecycle() -> None:
            if run_time:
                with app.worker():
                    produce()
            else:
                produce()
            app.drain()
            connection.execute("VACUUM")

        app.status()
        seconds, wal_bytes = _measure_cost(run_lifecycle, connection)
    recorder.check_each_ran_once(count)
    return {"µs a job": 1e6 * seconds / count, "WAL bytes a job": wal_bytes / count}


def _measure_cost(work: Callable[[], None], connection: psycopg.Connection) -> tuple[float, int]:
    position = "SELECT (pg_current_wal_insert_lsn() - '0/0')::bigint"
    [(start,)], initial_cpu_time = connection.execute(position), read_server_cpu_time(connection)
    work()
    [(end,)] = connection.execute(position)
    return read_server_cpu_time(connection) - initial_cpu_time, end - start


COST_CASES = {
    "Single enqueues, no backlog": partial(measure, jobs=5_000, run_time=0.01),
    "Single enqueues, run from a backlog": partial(measure, jobs=30_000),
    "The same over 1,000 keys": partial(measure, jobs=20_000, keys=1000),
    "Bulk enqueues, run from a backlog": partial(measure, jobs=300_000, bulk=1000),
}
