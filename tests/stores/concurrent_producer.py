"""The App for test_race.py. Run as a script, it enqueues jobs and logs each event."""

import os
import random
import sys
import time
from itertools import count
from pathlib import Path

import sendoff
from tests.stores.database import transaction

CAPACITY = 25
GLOBAL_CONCURRENCY = 3
ORDER_KEYS = "abcdef"
URL = os.environ["SENDOFF_URL"]

app = sendoff.App()
app.queue("bounded", capacity=CAPACITY, overflow="reject")
app.queue("limited", global_concurrency=GLOBAL_CONCURRENCY)
log_descriptor = os.open("events.log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def log_event(*fields):
    # O_APPEND writes are atomic, so the log totally orders the events of all processes.
    os.write(log_descriptor, f"{' '.join(map(str, fields))}\n".encode())


@app.task(name="step", retry=sendoff.Retry(attempts=100, base=0.001, cap=0.01))
def step(name: str) -> None:
    job = sendoff.current()
    rng = random.Random(f"{name} {job.attempt}")
    log_event("start", name, job.queue, job.order_key)
    time.sleep(rng.random() / 200)
    fails, completes = rng.random() < 0.15, rng.random() < 0.2
    log_event("fail" if fails else "finish", name)
    if completes:
        with transaction(URL) as tx:
            job.complete(tx=tx)
            time.sleep(rng.random() / 100)
            if fails:
                tx.rollback()
    elif fails:
        raise OSError("random failure")


def enqueue_random_jobs(rng, name, tx):
    """Enqueue one to three jobs, and return the names of the accepted ones in order."""
    options = {
        "queue": rng.choice(["bounded", "bounded", "limited"]),
        "order_key": rng.choice([*ORDER_KEYS, None]),
        "priority": rng.randrange(3),
        "block_for": 60,
    }
    jobs = {}
    for index in range(rng.randint(1, 3)):
        idempotency_key = (
            f"once{rng.randrange(200)}" if index == 0 and name.endswith(".0") else None
        )
        jobs[f"{name}.{index}"] = (
            step.using(**options, idempotency_key=idempotency_key),
            idempotency_key,
        )
        log_event("enqueue", f"{name}.{index}", idempotency_key)
    try:
        handles = app.enqueue_many(
            (task.job(job_name) for job_name, (task, _) in jobs.items()), tx=tx
        )
    except sendoff.QueueFull:
        log_event("full")
        return []
    return [
        job_name
        for job_name, handle in zip(jobs, handles, strict=True)
        if handle.admission == "accepted"
    ]


def run_producer(producer):
    rng = random.Random(producer)
    for number in count():
        if Path("stop").exists():
            return
        name = f"{producer}.{number}"
        if rng.random() < 0.4:
            log_event("commit", *enqueue_random_jobs(rng, f"{name}.0", None))
        else:
            with transaction(URL) as tx:
                accepted = []
                for call in range(rng.randint(1, 3)):
                    accepted += enqueue_random_jobs(rng, f"{name}.{call}", tx)
                    time.sleep(rng.random() / 100)
                if rng.random() < 0.3:
                    tx.rollback()
                    log_event("rollback")
                    accepted = []
            log_event("commit", *accepted)
        # SQLite's write lock is unfair, so a producer without a delay would starve the others.
        time.sleep(rng.random() / 30)


if __name__ == "__main__":
    run_producer(sys.argv[1])
