"""Measure how long work takes to resume after each fault, with default settings."""

import argparse
import io
import os
import platform
import random
import signal
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, redirect_stdout
from functools import partial
from pathlib import Path
from typing import NamedTuple

from harness import Postgres, Proxy
from sendoff.core.liveness import LEASE_DURATION
from tests.supervisor.cluster import WorkerCluster, signal_worker
from tests.support.programs import Project

STORES = ("SQLite", "PostgreSQL")
TIMEOUT = 0.5


class RecoveryEnvironment:
    """A fresh store, and a worker that has been running a job for a while."""

    def __init__(self, store: str, stack: ExitStack) -> None:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        url = worker_url = f"sqlite:///{directory}/jobs.db"
        if store == "PostgreSQL":
            self.postgres = stack.enter_context(Postgres())
            self.proxy = stack.enter_context(Proxy(self.postgres.port))
            url = self.postgres.url()
            worker_url = self.proxy.get_proxied_url(url)
        project = stack.enter_context(Project(directory))
        self.cluster = stack.enter_context(closing(WorkerCluster(project, url, lease=None)))
        self.cluster.enqueue("hold")
        self.worker = self.cluster.start_worker(url=worker_url)
        self.child = self.cluster.wait_for("start").pid
        # The fault must not always meet the same point between two heartbeats or polls.
        time.sleep(1 + random.random())

    def time_to_second_start(self, fault: Callable[[], object]) -> float:
        started_at = time.monotonic()
        fault()
        return self.cluster.wait_for("start", count=2).at - started_at

    def time_to_run_a_new_job(self) -> float:
        return self.time_to_second_start(lambda: self.cluster.enqueue("quick"))


def kill_child(environment: RecoveryEnvironment) -> float:
    return environment.time_to_second_start(lambda: os.kill(environment.child, signal.SIGKILL))


def kill_worker(environment: RecoveryEnvironment) -> float:
    environment.cluster.start_ready_worker()
    time.sleep(random.random())
    return environment.time_to_second_start(lambda: environment.worker.signal_group(signal.SIGKILL))


def replace_worker(environment: RecoveryEnvironment) -> float:
    def replace() -> None:
        environment.worker.signal_group(signal.SIGKILL)
        environment.cluster.start_worker()

    return environment.time_to_second_start(replace)


def freeze_worker(environment: RecoveryEnvironment) -> float:
    environment.cluster.start_ready_worker()
    time.sleep(random.random())
    return environment.time_to_second_start(
        lambda: environment.cluster.freeze(
            partial(signal_worker, environment.worker, environment.child), environment.child
        )
    )


def build_timeout_measurement(task: str) -> Callable[[RecoveryEnvironment], float]:
    def measure(environment: RecoveryEnvironment) -> float:
        cluster = environment.cluster
        cluster.release("hold")
        cluster.wait_until_empty()
        with cluster.block_gil_holders():
            cluster.enqueue(task)
            first, second = (cluster.wait_for("start", task, count) for count in (1, 2))
        return second.at - first.at - TIMEOUT

    return measure


def kill_server(environment: RecoveryEnvironment) -> float:
    environment.postgres.kill()
    time.sleep(LEASE_DURATION + 2 + random.random())
    environment.postgres.start()
    return environment.time_to_run_a_new_job()


def cut_connections(environment: RecoveryEnvironment) -> float:
    environment.proxy.cut()
    return environment.time_to_run_a_new_job()


def build_silence_measurement(containing: bytes) -> Callable[[RecoveryEnvironment], float]:
    def measure(environment: RecoveryEnvironment) -> float:
        environment.proxy.silence(containing)
        return environment.time_to_run_a_new_job()

    return measure


def hold_write_lock(environment: RecoveryEnvironment) -> float:
    with closing(environment.cluster.connect()) as connection:
        connection.execute("BEGIN IMMEDIATE")
        environment.cluster.get_task("quick").using(tx=connection).enqueue("quick")
        time.sleep(LEASE_DURATION + 2 + random.random())
        return environment.time_to_second_start(connection.commit)


class RecoveryCase(NamedTuple):
    """A fault's title, the function that injects and times it, and the stores it applies to."""

    title: str
    measure: Callable[[RecoveryEnvironment], float]
    stores: tuple[str, ...] = STORES


FAULTS = {
    "child": RecoveryCase("A handler process is killed", kill_child),
    "worker": RecoveryCase("A worker is killed, and another is running", kill_worker),
    "replaced": RecoveryCase("A worker is killed, and its replacement starts", replace_worker),
    "frozen": RecoveryCase("A worker freezes, and another is running", freeze_worker),
    "timeout": RecoveryCase(
        "A sync handler overruns", build_timeout_measurement("short_timeout_hold")
    ),
    "gil": RecoveryCase(
        "A handler overruns, holding the GIL", build_timeout_measurement("short_timeout_hold_gil")
    ),
    "lock": RecoveryCase("The write lock is held for 12 s", hold_write_lock, STORES[:1]),
    "server": RecoveryCase("The server is killed, and down for 12 s", kill_server, STORES[1:]),
    "cut": RecoveryCase("Every connection is reset", cut_connections, STORES[1:]),
    "listen": RecoveryCase(
        "The LISTEN connection falls silent", build_silence_measurement(b"LISTEN"), STORES[1:]
    ),
    "silent": RecoveryCase(
        "Every connection falls silent", build_silence_measurement(b""), STORES[1:]
    ),
}


def run_trial(fault: RecoveryCase, store: str) -> float:
    with ExitStack() as stack:
        return fault.measure(RecoveryEnvironment(store, stack))


def measure_cell(fault: RecoveryCase, store: str, repeats: int, pool: ThreadPoolExecutor) -> str:
    if store not in fault.stores:
        return "-"
    # A project prints its programs' logs when it closes.
    with redirect_stdout(io.StringIO()):
        seconds = list(pool.map(run_trial, [fault] * repeats, [store] * repeats))
    return f"{statistics.median(seconds):.2f} ({max(seconds):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recovery", description=__doc__)
    parser.add_argument(
        "faults", nargs="*", choices=FAULTS, metavar="fault", help="any of %(choices)s"
    )
    parser.add_argument("--repeats", type=int, default=3, help="trials of each (default: 3)")
    parser.add_argument("--together", type=int, default=1, help="concurrent trials (default: 1)")
    arguments = parser.parse_args()
    if min(arguments.repeats, arguments.together) < 1:
        parser.error("--repeats and --together must be above zero")
    print(f"| Fault | {' | '.join(STORES)} |\n|---|--:|--:|")
    with ThreadPoolExecutor(arguments.together) as pool:
        for fault in map(FAULTS.__getitem__, arguments.faults or FAULTS):
            cells = [measure_cell(fault, store, arguments.repeats, pool) for store in STORES]
            print(f"| {fault.title} | {' | '.join(cells)} |", flush=True)
    print(
        f"\nSeconds: the median (and the worst) of {arguments.repeats}; "
        f"{os.process_cpu_count()} {platform.machine()} cores; Python {platform.python_version()}."
    )


if __name__ == "__main__":
    main()
