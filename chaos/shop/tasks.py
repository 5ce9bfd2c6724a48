"""Handlers that record when they start, and when their work is done."""

import asyncio
import os
import secrets
import signal
import sys
import threading
import time
from pathlib import Path
from random import Random

import sendoff
from chaos.recorder import Recorder
from chaos.shop import CAPACITY
from chaos.shop.cancellable import work_until_cancelled
from chaos.shop.database import Database
from chaos.shop.hanging import hang
from chaos.shop.partitions import JOB_DURATION, QUEUE_LIMITS, choose_partition_key

DIRECTORY = Path(os.environ["CHAOS_DIRECTORY"])
# Enough attempts that no fault makes a job dead.
RETRY_POLICY = sendoff.Retry(attempts=1000, base=0.05, cap=1)
HANG_TIMEOUT = 1
SLOW_DURATION = 4

record = Recorder(DIRECTORY, os.environ["CHAOS_NAME"])
database = Database(os.environ["SENDOFF_URL"])
app = sendoff.App()
app.queue("bounded", capacity=CAPACITY, overflow="reject", concurrency=2)
app.queue("effects", concurrency=6)
app.queue(
    "partitioned",
    concurrency=4,
    partition_concurrency=QUEUE_LIMITS["concurrency"],
    partition_rate=f"{QUEUE_LIMITS['rate']}/s",
)


def record_start(job: str, **fields: str) -> None:
    record("start", job=job, process=os.getpid(), thread=threading.get_native_id(), **fields)


def record_attempt_start(job: str) -> str:
    """Record a start that the timeout properties check. Returns the id of this run."""
    run_id = secrets.token_hex(8)
    record_start(job, run=run_id, worker=os.environ["CHAOS_NAME"])
    return run_id


@app.task(retry=RETRY_POLICY)
def plain(job: str) -> None:
    record_start(job)
    record("end", job=job)


@app.task(retry=RETRY_POLICY)
async def waiting(job: str) -> None:
    record_start(job)
    await asyncio.sleep(0.002)
    record("end", job=job)


@app.batch(size=20, retry=RETRY_POLICY)
def batched(jobs: list[str]) -> None:
    for job in jobs:
        plain(job)


@app.task(retry=RETRY_POLICY)
def flaky(job: str) -> None:
    record_start(job)
    if sendoff.current().attempt == 1:
        raise sendoff.RetryIn(0.05)
    record("end", job=job)


@app.task(retry=sendoff.Retry(attempts=3, base=0.05), on_dead="continue")
def failing(job: str) -> None:
    record_start(job)
    raise ValueError("this job always fails")


@app.task(on_dead="continue")
def poison(job: str) -> None:
    record_start(job)
    os.kill(os.getpid(), signal.SIGKILL)


@app.task(retry=RETRY_POLICY)
def slow(job: str) -> None:
    record_attempt_start(job)
    time.sleep(SLOW_DURATION)
    record("end", job=job)


@app.task(retry=RETRY_POLICY, timeout=HANG_TIMEOUT)
def hang_sync(job: str) -> None:
    if sendoff.current().attempt == 1:
        hang(record, record_attempt_start(job))
    else:
        plain(job)


@app.task(retry=RETRY_POLICY, timeout=HANG_TIMEOUT)
async def hang_thread(job: str) -> None:
    if sendoff.current().attempt == 1:
        await asyncio.to_thread(hang, record, record_attempt_start(job))
    else:
        plain(job)


@app.task(retry=RETRY_POLICY, timeout=HANG_TIMEOUT)
async def hang_subprocess(job: str) -> None:
    if sendoff.current().attempt == 1:
        command = [sys.executable, "-m", "chaos.shop.hanging", DIRECTORY, record_attempt_start(job)]
        await (await asyncio.create_subprocess_exec(*command)).wait()
    else:
        plain(job)


@app.task(queue="bounded", retry=RETRY_POLICY)
async def bounded(job: str) -> None:
    record_start(job)
    await asyncio.sleep(0.05)
    record("end", job=job)


@app.task(queue="partitioned", retry=RETRY_POLICY)
def partitioned(job: str) -> None:
    started_at = time.monotonic()
    record_start(job)
    time.sleep(JOB_DURATION)
    record("partition_run", job=job, partition=choose_partition_key(job), started_at=started_at)
    record("end", job=job)


@app.task(queue="debounced", retry=RETRY_POLICY)
def debounced(key: str, job: str) -> None:
    run_id, rng = secrets.token_hex(8), Random(job)
    record("debounce_start", key=key, job=job, run=run_id, process=os.getpid())
    time.sleep(rng.uniform(0, 0.2))
    if sendoff.current().attempt == 1 and rng.random() < 0.1:
        raise sendoff.RetryIn(0.1)
    record("debounce_end", run=run_id)


@app.task(queue="effects", retry=RETRY_POLICY)
def effect(job: str) -> None:
    record_start(job)
    # Most of the time passes before the transaction, where a freeze can cost the job its claim.
    time.sleep(Random(job).uniform(0, 0.15))
    with database.transaction() as connection:
        database.insert(connection, "effects", job)
        try:
            sendoff.current().complete(tx=connection)
        except sendoff.ClaimLost:
            record("fenced", job=job)
            raise
        # Before the commit, after which the key's next job may start at any time.
        record("end", job=job)


@app.task(queue="lifecycle", retry=RETRY_POLICY, on_dead="continue")
def cancellable_sync(job: str, cleanup_duration: float) -> None:
    work_until_cancelled(record, job, cleanup_duration)


@app.task(queue="lifecycle", retry=RETRY_POLICY, on_dead="continue")
async def cancellable_thread(job: str, cleanup_duration: float) -> None:
    await asyncio.to_thread(work_until_cancelled, record, job, cleanup_duration)


@app.task(queue="lifecycle", retry=RETRY_POLICY)
def follower(job: str) -> None:
    record("follower_start", job=job)


@app.task(queue="lifecycle", retry=sendoff.Retry(attempts=1), timeout=0.05)
async def timing_out(job: str) -> None:
    await asyncio.Event().wait()


@app.on_failure(queue="callbacks", retry=RETRY_POLICY)
def record_death(failed: sendoff.FailedJob) -> None:
    # Each callback job commits one row, however often it runs.
    with database.transaction() as connection:
        database.insert(connection, "callbacks", str(failed.id))
        sendoff.current().complete(tx=connection)
    record("callback", id=failed.id, reason=failed.reason)
