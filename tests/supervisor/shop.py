"""The application that the workers under test load. Each handler records its start and end."""

import asyncio
import ctypes
import fcntl
import gc
import multiprocessing
import os
import resource
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path

import sendoff
from sendoff.worker.deadline_table import DeadlineTable

URL = os.environ["SENDOFF_URL"]
IS_SQLITE = URL.startswith("sqlite")
app = sendoff.App(URL)


def record_event(event, label, pid=None):
    attempt = sendoff.current().attempt
    with Path("events").open("a") as events:
        events.write(f"{event} {label} {pid or os.getpid()} {attempt} {time.monotonic()}\n")


@contextmanager
def record_run(label):
    record_event("start", label)
    yield
    record_event("end", label)


def is_released(label):
    return any(Path(f"release-{name}").exists() for name in (label, os.getpid(), "all"))


def wait_for_release(label):
    while not is_released(label):
        time.sleep(0.02)


def register_task(function):
    """Register `function`, and also short_timeout_NAME with a 0.5 s timeout and two attempts."""
    retry = sendoff.Retry(attempts=2, base=0.01, cap=0.01)
    app.task(function, name=f"short_timeout_{function.__name__}", timeout=0.5, retry=retry)
    app.task(function, name=function.__name__)


@register_task
def quick(label: str):
    with record_run(label):
        pass


@register_task
def hold(label: str):
    with record_run(label):
        wait_for_release(label)


@register_task
async def hold_async(label: str):
    with record_run(label):
        while not is_released(label):
            await asyncio.sleep(0.02)


@register_task
async def block_loop(label: str):
    with record_run(label):
        wait_for_release(label)


@register_task
async def ignore_cancelling(label: str):
    with record_run(label):
        while not is_released(label):
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(0.02)


@register_task
def hold_gil(label: str):
    # If held during this worker's own commit, the GIL would keep SQLite locked for all.
    between_commits = app._producer.store._writer._lock if IS_SQLITE else nullcontext()
    with record_run(label), between_commits, Path("gil").open() as file:
        # PyDLL keeps the GIL during a call, and the test holds this lock.
        ctypes.PyDLL(None).flock(file.fileno(), fcntl.LOCK_SH)


@register_task
def run_program(label: str):
    program = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"])
    record_event("start", label, program.pid)
    program.wait()


@register_task
def run_detached_program(label: str):
    program = subprocess.Popen(["sleep", "100"], start_new_session=True)
    # The supervisor learns of it from the watchdog's next complete check.
    deadline_table = next(value for value in gc.get_objects() if type(value) is DeadlineTable)
    for _ in range(2):
        heartbeat = deadline_table.heartbeat
        while deadline_table.heartbeat == heartbeat:
            time.sleep(0.02)
    record_event("start", label, program.pid)
    program.wait()


@register_task
async def hold_thread(label: str):
    with record_run(label):
        await asyncio.to_thread(wait_for_release, label)


@register_task
def end_own_fork(label: str):
    with record_run(label):
        context = multiprocessing.get_context("fork")
        running = context.Event()
        fork = context.Process(target=lambda: running.set() or time.sleep(100))
        fork.start()
        running.wait()
        fork.terminate()
        fork.join()


@register_task
def segfault(label: str):
    with record_run(label):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)


@register_task
def exhaust_memory(label: str):
    with record_run(label):
        # This is how the kernel ends a process that uses too much memory.
        os.kill(os.getpid(), 9)


@register_task
def charge(label: str):
    record_event("start", label)
    wait_for_release(label)
    with closing(connect()) as connection, connection:
        connection.execute(f"INSERT INTO charges VALUES ({os.getpid()})")
        sendoff.current().complete(tx=connection)
    record_event("end", label)


@app.task(name="answer", keep=600)
def answer(label: str) -> int:
    with record_run(label):
        wait_for_release(label)
    return os.getpid()


@app.batch(name="batch", queue="batches", size=10, timeout=0.5, retry=sendoff.Retry(attempts=1))
def batch(labels: list[str]):
    if "stuck" in labels:
        wait_for_release("stuck")
    for label in labels:
        record_event("end", label)


def connect():
    if IS_SQLITE:
        return sqlite3.connect(URL.removeprefix("sqlite:///"), timeout=30)
    import psycopg

    return psycopg.connect(URL)
