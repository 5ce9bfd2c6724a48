"""One store, the workers that run shop.py on it, and the events that their handlers record."""

import fcntl
import os
import re
import secrets
import signal
import sqlite3
import subprocess
import textwrap
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import psycopg

import sendoff
from harness.programs import find_program
from tests.support.waiting import wait_until

SHORT_LEASE = 3.0
SET_LEASE = """
from msgspec.structs import replace
build_config = app._state.build_worker_config
app._state.build_worker_config = lambda *args, **kwargs: replace(
    build_config(*args, **kwargs), lease={}
)
"""


class Event(NamedTuple):
    kind: str
    label: str
    pid: int
    attempt: int
    at: float


class WorkerCluster:
    def __init__(self, project, url, lease=SHORT_LEASE):
        self.project = project
        self.url = url
        self.app = sendoff.App(url)
        self._tasks = {}
        self._source = Path(__file__).with_name("shop.py").read_text()
        project.use_store(url)
        self.add_code(SET_LEASE.format(lease) if lease else "")

    def close(self):
        self.app.close()

    def add_code(self, source):
        self._source += textwrap.dedent(source) + "\n"
        self.project.write_file("shop.py", self._source)

    def add_to_every_process(self, source):
        """Run `source` at the start of every Python process, including supervisors."""
        path = self.project.write_file("startup/sitecustomize.py", source)
        environment = self.project.environment
        environment["PYTHONPATH"] = f"{path.parent}:{environment.get('PYTHONPATH', '')}".rstrip(":")

    def get_task(self, name):
        def stub_handler(label: str): ...

        def stub_batch_handler(labels: list[str]): ...

        if name not in self._tasks:
            self._tasks[name] = (
                self.app.batch(name=name, size=10)(stub_batch_handler)
                if name == "batch"
                else self.app.task(stub_handler, name=name)
            )
        return self._tasks[name]

    def enqueue(self, task, *labels, **options):
        jobs = [self.get_task(task).using(**options).job(str(label)) for label in labels or [task]]
        return self.app.enqueue_many(jobs)

    def start_worker(self, *options, url=None):
        self.project.use_store(url or self.url)
        return self.project.start_sendoff("worker", "shop:app", *options)

    def start_ready_worker(self, *options, url=None):
        worker = self.start_worker(*options, url=url)
        child = wait_until(lambda: list_started_pids(worker))[0]
        store = self.app._producer.store
        wait_until(lambda: any(peer.name.endswith(f":{child}") for peer in store.list_workers()))
        return worker

    def release(self, name="all"):
        """Release the handlers whose label or pid is `name`."""
        self.project.write_file(f"release-{name}", "")

    @contextmanager
    def block_gil_holders(self):
        with self.project.write_file("gil", "").open() as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def freeze(self, send, pid):
        """Stop a process through `send`, while it does not hold SQLite's write lock."""
        while True:
            send(signal.SIGSTOP)
            wait_until(lambda: is_frozen(pid))
            if not self.url.startswith("sqlite") or self._can_write():
                return
            send(signal.SIGCONT)

    def _can_write(self):
        with closing(self.connect()) as connection:
            connection.execute("PRAGMA busy_timeout = 1000")
            try:
                connection.execute("BEGIN IMMEDIATE")
            except sqlite3.OperationalError:
                return False
        return True

    def list_events(self, kind, label=None):
        path = self.project.directory / "events"
        # What follows the last newline is still being written.
        rows = map(str.split, path.read_text().split("\n")[:-1] if path.exists() else [])
        return [
            Event(kind, event_label, int(pid), int(attempt), float(at))
            for event_kind, event_label, pid, attempt, at in rows
            if event_kind == kind and label in (None, event_label)
        ]

    def list_labels(self, kind):
        return [event.label for event in self.list_events(kind)]

    def wait_for(self, kind, label=None, count=1):
        """Wait for `count` matching events, and return the last of them."""
        return wait_until(lambda: self.list_events(kind, label)[count - 1 :], timeout=60)[0]

    def wait_until_empty(self):
        wait_until(lambda: not self.app.jobs(limit=1), timeout=90)

    def wait_for_lease_expiry(self):
        """Register a worker that sends no heartbeat, and wait until a peer deregisters it."""
        store, unresponsive_id = self.app._producer.store, secrets.randbits(53)
        store.register_worker(unresponsive_id, "unresponsive")
        wait_until(
            lambda: unresponsive_id not in [peer.id for peer in store.list_workers()], timeout=60
        )

    def connect(self):
        if self.url.startswith("sqlite"):
            return sqlite3.connect(self.url.removeprefix("sqlite:///"), timeout=30)
        return psycopg.connect(self.url)

    def execute(self, statement):
        with closing(self.connect()) as connection, connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None


def list_started_pids(worker):
    return [int(pid) for pid in re.findall(r"process (\d+) has started", worker.output)]


def signal_worker(worker, child, signal_number):
    """Signal a supervisor and its child, which is in another process group."""
    for pid in (worker.pid, child):
        os.kill(pid, signal_number)


def is_frozen(pid):
    return _get_process_state(pid) == b"T"


def is_alive(pid):
    return _get_process_state(pid) not in (b"", b"Z")


def _get_process_state(pid):
    ps = find_program("ps", install="`apt install procps`")
    listing = subprocess.run([ps, "-o", "stat=", "-p", str(pid)], capture_output=True)
    return listing.stdout.strip()[:1]
