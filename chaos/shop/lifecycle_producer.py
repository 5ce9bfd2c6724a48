"""Interrupts running jobs, and enqueues jobs that time out or expire."""

import os
import time
from contextlib import suppress
from itertools import count
from random import Random

import sendoff
from chaos.shop.tasks import app, cancellable_sync, cancellable_thread, follower, timing_out

START_TIMEOUT = 5.0
POLL_INTERVAL = 0.1
# The longer one exceeds the workers' grace period, so the attempt becomes stuck.
CLEANUP_DURATIONS = (0.3, 2.0)
CLEANUP_WEIGHTS = (19, 1)


def interrupt_job(name: str, rng: Random) -> None:
    """Enqueue a job and the next job of its key, and cancel the first once it reports progress."""
    task = rng.choice([cancellable_sync, cancellable_thread]).using(order_key=name)
    [cleanup_duration] = rng.choices(CLEANUP_DURATIONS, CLEANUP_WEIGHTS)
    handle, _ = app.enqueue_many(
        [task.job(name, cleanup_duration), follower.using(order_key=name).job(name)]
    )
    deadline = time.monotonic() + START_TIMEOUT
    while not handle.get_progress() and time.monotonic() < deadline:
        time.sleep(POLL_INTERVAL)
    handle.cancel(interrupt=True)


def run_lifecycle_workload(producer: int, seed: int) -> None:
    """Enqueue until the process exits."""
    rng = Random(f"{seed}:lifecycle:{producer}")
    for index in count():
        time.sleep(POLL_INTERVAL)
        name = f"p{producer}.{os.getpid()}.{index}"
        with suppress(sendoff.StoreError):
            # The queue "expiring" is paused.
            app.enqueue_many(
                [timing_out.job(name), timing_out.using(queue="expiring", expires=0.1).job(name)]
            )
            interrupt_job(name, rng)
