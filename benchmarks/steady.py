"""Run a steady load on SQLite and PostgreSQL at once, and show whether anything keeps growing."""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import psycopg

import sendoff
from harness import Postgres

COMMITS_PER_SECOND = 20
SAMPLE_INTERVAL = 2.0
PERIOD_COUNT = 5
# The last period's peak may exceed the middle one's by this fraction, or by this many MiB.
TOLERANCE = 0.1
TOLERANCE_MIB = 1.0
MIB = 2**20
TABLE_SIZES = """
SELECT relname, pg_total_relation_size(relid) FROM pg_stat_user_tables
WHERE schemaname = 'sendoff' ORDER BY relname"""

type Sizes = dict[str, float]
# Each quantity's peak in each period.
type Peaks = dict[str, list[float]]


def work(number: int, fails_once: bool = False) -> None:
    if fails_once and sendoff.current().attempt == 1:
        raise sendoff.RetryIn(0.5)


def build_app(url: str | None) -> tuple[sendoff.App, sendoff.Task]:
    app = sendoff.App(url)
    # Keys are kept for their whole window, so only a short one levels off within the run.
    return app, app.task(work, name="work", idempotency_window=30)


app, _ = build_app(None)


def generate_jobs(task: sendoff.Task) -> Iterator[sendoff.Job]:
    for number in itertools.count():
        match number % 10:
            case 0 | 1 | 2:
                # Old keys fall out of use, as orders and users do.
                yield task.using(order_key=f"order:{number // 50}").job(number)
            case 3:
                yield task.using(idempotency_key=f"once:{number}").job(number)
            case 4:
                yield task.job(number, fails_once=True)
            case _:
                yield task.job(number)


@contextmanager
def run_worker(url: str) -> Iterator[int]:
    command = [sys.executable, "-m", "sendoff", "worker", "benchmarks.steady:app"]
    environment = os.environ | {"SENDOFF_URL": url}
    with subprocess.Popen([*command, "--log-level=error"], env=environment) as worker:
        try:
            yield worker.pid
        finally:
            worker.terminate()


def read_memory_usage(supervisor: int) -> Sizes:
    listing = subprocess.check_output(["ps", "-A", "-o", "pid=", "-o", "ppid=", "-o", "rss="])
    rows = [[*map(int, line.split())] for line in listing.splitlines()]
    return {
        "supervisor's memory": sum(size for pid, _, size in rows if pid == supervisor) * 1024,
        "child's memory": sum(size for _, parent, size in rows if parent == supervisor) * 1024,
    }


def read_file_sizes(path: Path) -> Sizes:
    return {"file": path.stat().st_size, "WAL": Path(f"{path}-wal").stat().st_size}


def read_table_sizes(url: str) -> Sizes:
    with psycopg.connect(url) as connection:
        sizes = dict(connection.execute(TABLE_SIZES))
    busy_tables = ("jobs", "idempotency_keys", "pending_keys", "claims")
    return {f"table {name}": sizes.pop(name) for name in busy_tables} | {
        "other tables": sum(sizes.values())
    }


def measure(url: str, storage: Callable[[], Sizes], seconds: float, rate: int) -> tuple[Peaks, int]:
    """Returns the peaks in MiB, and the longest backlog in jobs."""
    app, task = build_app(url)
    app.status()
    jobs = generate_jobs(task)
    peaks: Peaks = defaultdict(lambda: [0.0] * PERIOD_COUNT)
    backlog = 0
    commits = round(seconds * COMMITS_PER_SECOND)
    with run_worker(url) as supervisor:
        started = time.monotonic()
        for commit in range(commits):
            time.sleep(max(0, started + commit / COMMITS_PER_SECOND - time.monotonic()))
            app.enqueue_many(itertools.islice(jobs, rate // COMMITS_PER_SECOND))
            if commit % (SAMPLE_INTERVAL * COMMITS_PER_SECOND) == 0:
                period = commit * PERIOD_COUNT // commits
                for name, size in (read_memory_usage(supervisor) | storage()).items():
                    peaks[name][period] = max(peaks[name][period], size / MIB)
                backlog = max(backlog, sum(queue.ready + queue.waiting for queue in app.status()))
    app.close()
    return peaks, backlog


def is_flat(peaks: list[float]) -> bool:
    middle = peaks[PERIOD_COUNT // 2]
    return peaks[-1] <= middle + max(middle * TOLERANCE, TOLERANCE_MIB)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.steady", description=__doc__)
    parser.add_argument("--minutes", type=float, default=10, help="default: %(default)s")
    parser.add_argument("--rate", type=int, default=1000, help="jobs/s on each (default: 1000)")
    arguments = parser.parse_args()
    seconds, rate = arguments.minutes * 60, arguments.rate
    if seconds < PERIOD_COUNT * SAMPLE_INTERVAL or rate < COMMITS_PER_SECOND:
        parser.error(
            f"run at least {PERIOD_COUNT * SAMPLE_INTERVAL:g} s at {COMMITS_PER_SECOND} jobs/s"
        )

    with tempfile.TemporaryDirectory() as directory, Postgres() as server:
        path = Path(directory, "steady.db")
        stores = {
            "SQLite": (f"sqlite:///{path}", partial(read_file_sizes, path)),
            "PostgreSQL": (server.url(), partial(read_table_sizes, server.url())),
        }
        with ThreadPoolExecutor() as threads:
            runs = {
                name: threads.submit(measure, *store, seconds, rate)
                for name, store in stores.items()
            }
    results = {name: run.result() for name, run in runs.items()}

    ends = [
        f"to {arguments.minutes * (period + 1) / PERIOD_COUNT:g} min"
        for period in range(PERIOD_COUNT)
    ]
    print(f"| Peak size in MiB | {' | '.join(ends)} | Flat |\n|---|{'--:|' * PERIOD_COUNT}---|")
    flat_flags = []
    for store, (quantities, _) in results.items():
        for name, peaks in quantities.items():
            flat_flags.append(is_flat(peaks))
            cells = " | ".join(f"{peak:.1f}" for peak in peaks)
            print(f"| {store}: {name} | {cells} | {'yes' if flat_flags[-1] else '**no**'} |")
    backlogs = ", ".join(f"{jobs:,} jobs on {store}" for store, (_, jobs) in results.items())
    print(f"\n{rate:,} jobs/s on each. Longest backlog: {backlogs}.")
    return 0 if all(flat_flags) else 1


if __name__ == "__main__":
    sys.exit(main())
