"""Claim time and memory by backlog size, and slot utilization with slow handlers."""

import asyncio
import compileall
import os
import resource
import sqlite3
import statistics
import subprocess
import sys
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import psycopg

import sendoff
from benchmarks.workloads import Metrics
from benchmarks.workloads.checks import StartRecorder
from sendoff.core.claim import AckAndClaimRequest, AckBatch, ClaimRequest

CLAIM_COUNT = 100
CLAIM_SIZE = 50
HANDLER_SECONDS = 0.01
CONCURRENCY = 20

# Plain SQL, since ten million enqueues would take minutes. A third each are ready, scheduled and
# waiting behind a key.
_COLUMNS = "state, queue, task, sort_priority, sequence_key, payload, due_at, created_at"
_ROW = """
    'default', 'handle', 0, CASE n % 3 WHEN 2 THEN 'held' END, '{}'"""
_STATE = "CASE n % 3 WHEN 0 THEN 'ready' WHEN 1 THEN 'scheduled' ELSE 'waiting' END"
_FILL_POSTGRES = f"""
    INSERT INTO sendoff.jobs ({_COLUMNS})
    SELECT ({_STATE})::sendoff.state, {_ROW}, now() + (n % 3 = 1)::int * interval '1 day', now()
    FROM generate_series(1, COUNT) AS n"""
_FILL_SQLITE = f"""
    INSERT INTO sendoff_jobs ({_COLUMNS}, size)
    WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < COUNT)
    SELECT {_STATE}, {_ROW}, unixepoch() + (n % 3 = 1) * 86400, unixepoch(), 2 FROM numbers"""
_WORKER_SCRIPT = """
import sendoff, time
app = sendoff.App()
app.task(lambda: None, name="handle")
with app.worker():
    time.sleep(3)
"""


def measure_backlog(count: int, url: str, scale: float) -> Metrics:
    """Measure the time to acknowledge and claim 50 jobs, and a busy worker's peak memory."""
    with closing(sendoff.App(url)) as app:
        app.task(lambda: None, name="handle").enqueue()
        total = str(max(3 * CLAIM_COUNT * CLAIM_SIZE, round(count * scale)))
        if url.startswith("postgresql"):
            with psycopg.connect(url, autocommit=True) as connection:
                connection.execute(_FILL_POSTGRES.replace("COUNT", total))
                connection.execute("CHECKPOINT")
        else:
            with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection, connection:
                connection.execute(_FILL_SQLITE.replace("COUNT", total))
        store, times, ack_batches = app._producer.store, [], []
        store.register_worker(1, "benchmark")
        for claim_token in range(1, CLAIM_COUNT):
            started = time.perf_counter()
            request = ClaimRequest(claim_token, "default", ("handle",), CLAIM_SIZE)
            jobs = (
                store.ack_and_claim(AckAndClaimRequest(1, ack_batches, [request]))
                .claim_results[0]
                .jobs
            )
            times.append(time.perf_counter() - started)
            assert len(jobs) == CLAIM_SIZE
            ack_batches = [
                AckBatch(claim_token, "default", [job.id for job in jobs], closes_claim=True)
            ]
    subprocess.run(
        [sys.executable, "-c", _WORKER_SCRIPT], env=os.environ | {"SENDOFF_URL": url}, check=True
    )
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    megabytes = peak / 1e6 if sys.platform == "darwin" else peak * 1024 / 1e6
    return {"claim ms": 1000 * statistics.median(times), "worker MB": megabytes}


def measure_slow_handlers(is_async: bool, url: str, scale: float) -> Metrics:
    """Measure throughput as a percentage of concurrency / actual handler duration."""
    recorder, durations = StartRecorder(), []

    def handle(number: int) -> None:
        recorder.record(number)
        started = time.monotonic()
        time.sleep(HANDLER_SECONDS)
        durations.append(time.monotonic() - started)

    async def ahandle(number: int) -> None:
        recorder.record(number)
        started = time.monotonic()
        await asyncio.sleep(HANDLER_SECONDS)
        durations.append(time.monotonic() - started)

    count = round(4 * scale * CONCURRENCY / HANDLER_SECONDS)
    with closing(sendoff.App(url)) as app:
        task = app.task(ahandle if is_async else handle)
        app.enqueue_many(map(task.job, range(count)))
        app.drain()
        seconds = time.monotonic() - recorder.first_start
    recorder.check_each_ran_once(count)
    return {"% of ideal": 100 * sum(durations) / CONCURRENCY / seconds, "drain": count / seconds}


def measure_import_time() -> float:
    code = "import time; t = time.perf_counter(); import sendoff; print(time.perf_counter() - t)"
    # From bytecode, as after an installation.
    compileall.compile_dir(Path(sendoff.__file__).parent, quiet=1)
    runs = (subprocess.check_output([sys.executable, "-c", code]) for _ in range(7))
    return 1000 * statistics.median(map(float, runs))


BACKLOG_CASES = {
    f"{count:,} jobs stored": partial(measure_backlog, count)
    for count in (15_000, 1_000_000, 10_000_000)
}
SLOW_HANDLER_CASES = {
    "10 ms, sync": partial(measure_slow_handlers, False),
    "10 ms, async": partial(measure_slow_handlers, True),
}
