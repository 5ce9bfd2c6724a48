"""Enqueues 10,000 jobs to a queue with capacity 100, under each overflow policy."""

import logging
import time
from collections import Counter
from typing import Literal

import sendoff

JOB_COUNT = 10_000

# The table reports what was shed, so the warnings would only repeat it.
logging.getLogger("sendoff").setLevel(logging.ERROR)


def run_burst(overflow: Literal["block", "shed", "reject"]) -> None:
    app = sendoff.App("memory://")
    app.queue("default", capacity=100, overflow=overflow, concurrency=4)
    handled = []

    @app.task
    def handle_job(number: int) -> None:
        time.sleep(0.001)
        handled.append(number)

    admissions = Counter[str]()
    with app.worker():
        started = time.perf_counter()
        for number in range(JOB_COUNT):
            try:
                admissions[handle_job.enqueue(number).admission] += 1
            except sendoff.QueueFull:
                admissions["refused"] += 1
        seconds = time.perf_counter() - started
    app.drain()
    counts = (admissions["accepted"], admissions["refused"], admissions["shed"], len(handled))
    print_row(overflow, f"{seconds:.2f} s", *(f"{count:,}" for count in counts))


def print_row(policy: str, *cells: str) -> None:
    print(f"{policy:<8}", *(f"{cell:>12}" for cell in cells))


print_row("policy", "enqueue time", "accepted", "refused", "lost", "handled")
for overflow in ("block", "shed", "reject"):
    run_burst(overflow)
