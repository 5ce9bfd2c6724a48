"""Fill each store with millions of jobs, and time the commands and dashboard pages.

Interpreter startup is excluded. The table shows the slowest query of each kind.
"""

import argparse
import asyncio
import io
import json
import shlex
import sqlite3
import statistics
import sys
import tempfile
import time
import timeit
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, redirect_stdout, suppress
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import httpx
import psycopg

import sendoff
from benchmarks.page import write_section
from harness import Postgres
from sendoff.cli.main import main as run_command
from sendoff.core.job import JOB_STATES
from sendoff.core.message import OUTBOX
from sendoff.dashboard import Dashboard
from sendoff.dashboard.pages import PAGES
from sendoff.monitoring import timeseries

DEFAULT_JOB_COUNT = 5_000_000
ERROR = 'TimeoutError: no answer\nTraceback (most recent call last):\n  File "shop.py", line 7'
FAILURES = json.dumps([{"attempt": 1, "at": 0, "error": ERROR}])
MESSAGE = '{"$":"message","exchange":"orders","key":"paid","body":1}'


class Block(NamedTuple):
    """Consecutive jobs. `sequence_key` is SQL. A `fraction` of zero means a single job."""

    fraction: float
    queue: str
    task: str
    state: str
    due_in: int = -3600
    sequence_key: str = "NULL"
    is_head: bool = False


# The rare ones come last, where they are hardest to find.
BLOCKS = (
    Block(0, "documents", "index", "dead", sequence_key="'doc:7'", is_head=True),
    Block(0.28, "mail", "send", "ready"),
    Block(0.20, "documents", "index", "waiting", sequence_key="'doc:7'"),
    Block(0.18, "reports", "build", "scheduled", due_in=86400),
    Block(0.18, "mail", "send", "dead"),
    Block(0.06, "mail", "send", "done"),
    Block(0.04, "reports", "build", "scheduled"),
    Block(0.03, "mail", "digest", "ready"),
    Block(0.01, "documents", "render", "dead", sequence_key="'page:' || number", is_head=True),
    Block(0.02, OUTBOX, "sendoff:publish:orders", "waiting", sequence_key="''"),
    Block(0, "mail", "rare", "ready"),
    Block(0, "mail", "rare", "dead"),
    Block(0, "small", "send", "ready"),
)


def populate_store(url: str, jobs: int) -> None:
    with closing(sendoff.App(url)) as app:
        app.status()
    if on_postgres := url.startswith("postgresql"):
        connection, prefix = psycopg.connect(url), "sendoff."
        connection.execute("ALTER TABLE sendoff.jobs SET (autovacuum_enabled = off)")
    else:
        connection, prefix = sqlite3.connect(url.removeprefix("sqlite:///")), "sendoff_"
    with closing(connection):
        for block in BLOCKS:
            connection.execute(
                _build_insert(block, max(1, int(jobs * block.fraction)), on_postgres)
            )
            connection.commit()
        for queue, task in {(block.queue, block.task) for block in BLOCKS}:
            connection.execute(
                f"INSERT INTO {prefix}task_queues (queue, task) VALUES ('{queue}', '{task}')"
            )
        connection.commit()


def _build_insert(block: Block, jobs: int, on_postgres: bool) -> str:
    now = "to_timestamp({})" if on_postgres else "{}"
    columns = {
        **{name: f"'{getattr(block, name)}'" for name in ("queue", "task", "state")},
        "due_at": now.format(time.time() + block.due_in),
        "created_at": now.format(time.time() - 3600),
        "sort_priority": "0",
        "sequence_key": block.sequence_key,
        "is_head": str(block.is_head),
        "payload": f"'{MESSAGE}'" if block.queue == OUTBOX else "'{\"user\":' || number || '}'",
        "failures": f"'{FAILURES}'" if block.state == "dead" else "NULL",
    }
    names, values = ", ".join(columns), ", ".join(columns.values())
    if on_postgres:
        numbers = f"generate_series(1, {jobs}) AS number"
        return f"INSERT INTO sendoff.jobs ({names}) SELECT {values} FROM {numbers}"
    return (
        "WITH RECURSIVE numbers (number) AS "
        f"(SELECT 1 UNION ALL SELECT number + 1 FROM numbers LIMIT {jobs}) "
        f"INSERT INTO sendoff_jobs (size, {names}) SELECT 16, {values} FROM numbers"
    )


def list_command_lines(last_id: int) -> Iterator[str]:
    yield from ("status", "status --json", "doctor", "routes", "jobs", f"jobs {last_id}")
    yield from (
        f"why {max(1, int(last_id * fraction))}" for fraction in (0, 0.1, 0.4, 0.5, 0.99, 1)
    )
    yield from (f"jobs --state {state}" for state in JOB_STATES)
    yield from (f"jobs --queue {queue}" for queue in ("mail", "documents", "reports", "small"))
    yield from (f"jobs --task {task}" for task in ("send", "digest", "render", "rare", "none"))
    yield "jobs --queue mail --task rare --state ready"
    yield "jobs --queue reports --state ready"
    yield "jobs --queue reports --state waiting"
    yield "jobs --task rare --state dead"
    yield f"jobs --state ready --after {last_id // 2}"
    yield f"jobs --queue mail --after {last_id // 3}"


def list_pages(last_id: int) -> Iterator[str]:
    yield from (name for name in PAGES if name not in ("job", "queue", "dead-group"))
    yield from ("queue?name=mail", f"job?id={last_id // 2}", "jobs?state=dead", "jobs?task=rare")


def list_queries(app: sendoff.App, url: str) -> Iterator[tuple[str, str, Callable[[], object]]]:
    """Yield the kind, the name and the function of each query."""

    def execute_command(command_line: str) -> None:
        argv = ["sendoff", *shlex.split(command_line), "--url", url]
        with patch("sys.argv", argv), redirect_stdout(io.StringIO()), suppress(SystemExit):
            run_command()

    async def fetch_page(page: str) -> None:
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            (await client.get(f"/{page}")).raise_for_status()

    transport = httpx.ASGITransport(Dashboard(app, auth="external"))
    last_id = app._get_store().get_stats().last_id
    for command_line in list_command_lines(last_id):
        kind = "`jobs --task`" if "--task" in command_line else f"`{command_line.split()[0]}`"
        yield kind, command_line, partial(execute_command, command_line)
    for page in list_pages(last_id):
        kind = "The dashboard's jobs of one task" if "task=" in page else "A dashboard page"
        yield kind, f"/{page}", lambda page=page: asyncio.run(fetch_page(page))
    yield (
        "A worker's count, every 2 s",
        "history",
        partial(timeseries.run_rollup, app._get_store(), 0),
    )


def measure(url: str, jobs: int) -> dict[str, float]:
    populate_store(url, jobs)
    slowest: defaultdict[str, float] = defaultdict(float)
    with closing(sendoff.App(url)) as app:
        for kind, name, run_query in list_queries(app, url):
            seconds = statistics.median(timeit.repeat(run_query, number=1, repeat=3))
            print(f"{url.partition(':')[0]}, {name}: {seconds:.2f} s", file=sys.stderr)
            slowest[kind] = max(slowest[kind], seconds)
    return slowest


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.large_store", description=__doc__)
    parser.add_argument(
        "--jobs", type=int, default=DEFAULT_JOB_COUNT, help="(default: %(default)s)"
    )
    jobs = parser.parse_args().jobs
    with tempfile.TemporaryDirectory() as directory, Postgres({"fsync": "off"}) as server:
        postgres, sqlite = (
            measure(server.url(), jobs),
            measure(f"sqlite:///{directory}/jobs.db", jobs),
        )
    rows = (f"| {kind} | {postgres[kind]:.2f} | {sqlite[kind]:.2f} |" for kind in postgres)
    print(table := "\n".join(["| Seconds | PostgreSQL | SQLite |", "|---|--:|--:|", *rows]))
    if jobs == DEFAULT_JOB_COUNT:
        write_section("large store", table)


if __name__ == "__main__":
    main()
