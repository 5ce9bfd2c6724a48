"""The work of a job that a producer interrupts."""

import os
import secrets
import time

import sendoff
from chaos.recorder import Recorder

# It ends by itself after this long, in case its producer is killed or frozen.
MAX_DURATION = 3.0
ACTIVITY_INTERVAL = 0.05


def work_until_cancelled(record: Recorder, name: str, cleanup_duration: float) -> None:
    """Record activity until `cleanup_duration` seconds after the job is interrupted."""
    job, run_id, worker = sendoff.current(), secrets.token_hex(8), os.environ["CHAOS_NAME"]
    record("cancellable_start", job=name, run=run_id, worker=worker, process=os.getpid())
    job.set_progress(0)

    def record_activity() -> None:
        time.sleep(ACTIVITY_INTERVAL)
        record("cancellable_activity", run=run_id)

    deadline = time.monotonic() + MAX_DURATION
    while time.monotonic() < deadline and not job.is_cancelled:
        record_activity()
    if job.is_cancelled:
        record("interrupted", job=name)
        deadline = time.monotonic() + cleanup_duration
        while time.monotonic() < deadline:
            record_activity()
        raise RuntimeError("this failure must not cause a retry")
