"""One soak run: start the processes, inject faults, drain the queues and check the history."""

import json
import math
import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Self

import sendoff
from chaos.checker.history import History
from chaos.checker.properties import check_history
from chaos.checker.report import Report
from chaos.injector import Fault, FaultInjector
from chaos.processes import ProcessGroup, Program
from chaos.recorder import Recorder
from chaos.settings import Settings
from chaos.shop import CAPACITY
from chaos.shop.database import Database
from chaos.shop.partitions import OVERRIDDEN_KEY, PARTITION_LIMITS

PROCESS_COUNT = 2
# Shorter than a slow job, so that one is lost if a timeout gives it only the grace period.
GRACE_PERIOD = 1
SUPERVISED = ("worker0", "worker1", "worker2")
PRODUCERS = ("producer0", "producer1", "producer2")
PROGRAMS = (*SUPERVISED, "embedded", *PRODUCERS)
# Their jobs are not recorded when they are enqueued.
LIFECYCLE_QUEUES = ("lifecycle", "expiring", "callbacks", "workflows")
# Between a child's end and the next compensation, only an event is stored.
UNFINISHED_WORK = (
    "jobs WHERE state NOT IN ('dead', 'done') OR EXISTS (SELECT 1 FROM {}workflow_events)"
)
JOB_NAME = re.compile(r"p\d+\.\d+\.\d+")


class Soak:
    """Runs the shop on `url`. `proxied_urls` overrides the URL for the programs that it names."""

    def __init__(self, settings: Settings, url: str, proxied_urls: Mapping[str, str] = {}) -> None:
        self._settings = settings
        self._url = url
        self._proxied_urls = proxied_urls

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            self._database = cleanup.enter_context(closing(Database(self._url)))
            self.record = cleanup.enter_context(closing(Recorder(self._settings.directory, "soak")))
            self.process_group = cleanup.enter_context(ProcessGroup(self._settings.directory))
            self._create_store()
            self._start_workers()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def run(self, faults: Sequence[Fault]) -> Report:
        settings = self._settings
        self.record("settings", jobs=settings.jobs, faults=settings.faults, capacity=CAPACITY)
        self.record("partition_limits", limits=PARTITION_LIMITS)
        self._start_producers()
        # An open connection would break on a server restart, and prevent SQLite's WAL recovery.
        self._database.close()
        FaultInjector(settings, self.process_group, self.record).inject_faults(faults)
        for producer in self.process_group.producers:
            producer.kill()
        self.process_group.producers.clear()
        self.record("faults_cleared")
        # After a timeout, the checker lists the remaining jobs.
        self._wait_until(
            lambda: not self._count_rows(UNFINISHED_WORK.format(self._database.prefix))
        )
        self.record("drained")
        for worker in self.process_group.workers:
            worker.kill()
        self._record_database()
        self._record_deaths()
        self._record_history()
        self._record_workflows()
        return check_history(History.read(settings.directory))

    def _create_store(self) -> None:
        with closing(sendoff.App(self._url)) as app:
            limits = PARTITION_LIMITS[OVERRIDDEN_KEY]
            concurrency, rate = limits["concurrency"], f"{limits['rate']}/s"
            app.configure_partition(
                "partitioned", OVERRIDDEN_KEY, concurrency=concurrency, rate=rate
            )
            app.pause("expiring")
        self._database.create_tables()
        with self._database.transaction() as connection:
            connection.execute("CREATE TABLE callbacks (name text)")

    def _start_workers(self) -> None:
        command = ["sendoff", "worker", "chaos.shop.workflows:app", f"--processes={PROCESS_COUNT}"]
        command.append(f"--grace={GRACE_PERIOD}")
        self.process_group.workers += [self._start(name, command) for name in SUPERVISED]
        self.process_group.workers.append(self._start("embedded", ["chaos.shop.embedded"]))
        if not self._wait_until(
            lambda: self._count_rows("workers") > PROCESS_COUNT * len(SUPERVISED)
        ):
            raise TimeoutError(f"the workers did not start: see {self._settings.directory}")

    def _start_producers(self) -> None:
        settings = self._settings
        job_count = math.ceil(settings.jobs / len(PRODUCERS))
        pace_arguments = [settings.seed, job_count, time.monotonic(), settings.seconds]
        for index, name in enumerate(PRODUCERS):
            command = ["chaos.shop.producer", *map(str, [index, *pace_arguments])]
            self.process_group.producers.append(self._start(name, command))

    def _start(self, name: str, command: list[str]) -> Program:
        environment = {
            "SENDOFF_URL": self._proxied_urls.get(name, self._url),
            "CHAOS_DIRECTORY": str(self._settings.directory),
            "CHAOS_NAME": name,
        }
        return self.process_group.start(name, command, environment)

    def _count_rows(self, source: str) -> int:
        query = f"SELECT count(*) FROM {self._database.prefix}{source}"
        return self._database.fetch_rows(query)[0][0]

    def _wait_until(self, condition: Callable[[], bool]) -> bool:
        deadline = time.monotonic() + self._settings.timeout
        while not (is_met := condition()) and time.monotonic() < deadline:
            self.process_group.restart_exited()
            time.sleep(0.2)
        return is_met

    def _record_history(self) -> None:
        """Record the id, task, name and state of each history record and each stored job."""
        fetch_rows, prefix = self._database.fetch_rows, self._database.prefix
        rows = fetch_rows(f"SELECT records FROM {prefix}history")
        chunks = [json.loads(line) for (text,) in rows for line in text.split("\n")]
        records = [
            _describe_job(*entry[:3], chunk["state"])
            for chunk in chunks
            for entry in chunk["entries"]
            if entry[0] in chunk.get("ended_ids", entry[:1])
        ]
        stored = fetch_rows(
            f"SELECT id, task, payload, state FROM {prefix}jobs WHERE state <> 'done'"
        )
        self.record("records", records=records, stored=[_describe_job(*row) for row in stored])

    def _record_workflows(self) -> None:
        fetch_rows = self._database.fetch_rows
        stored = fetch_rows(
            f"SELECT id, state, CAST(failures AS text) FROM {self._database.prefix}jobs "
            "WHERE queue = 'workflows'"
        )
        starts, effects = (
            [name for (name,) in fetch_rows(f"SELECT name FROM {table} ORDER BY position")]
            for table in ("workflow_starts", "workflow_effects")
        )
        self.record("workflows", stored=stored, starts=starts, effects=effects)

    def _record_deaths(self) -> None:
        """Record the dead jobs, and the job that each finished or stored callback job is for."""
        fetch_rows = self._database.fetch_rows
        callback_ids = [int(name) for (name,) in fetch_rows("SELECT name FROM callbacks")]
        dead_ids, pending = [], []
        for job_id, queue, state, payload in fetch_rows(
            f"SELECT id, queue, state, payload FROM {self._database.prefix}jobs"
        ):
            if queue == "callbacks":
                callback_ids.append(json.loads(payload)["id"])
            elif state == "dead":
                dead_ids.append(job_id)
            if queue in LIFECYCLE_QUEUES and state not in ("dead", "done"):
                pending.append((job_id, state))
        self.record("deaths", dead_ids=dead_ids, callback_ids=callback_ids, pending=pending)

    def _record_database(self) -> None:
        """Record the final rows. Plain SQL keeps the check independent of Sendoff."""
        fetch_rows = self._database.fetch_rows
        stored = fetch_rows(
            f"SELECT payload, state FROM {self._database.prefix}jobs "
            f"WHERE queue NOT IN {LIFECYCLE_QUEUES}"
        )
        revisions = fetch_rows("SELECT name FROM revisions ORDER BY position")
        self.record("revisions", rows=[name for (name,) in revisions])
        self.record(
            "database",
            stored={JOB_NAME.search(payload)[0]: state for payload, state in stored},
            orders=[name for (name,) in fetch_rows("SELECT name FROM orders")],
            effects=[name for (name,) in fetch_rows("SELECT name FROM effects ORDER BY position")],
        )


def _describe_job(job_id: int, task: str, payload: str, state: str) -> list[object]:
    name = JOB_NAME.search(payload)
    return [job_id, task.rpartition(".")[2], name and name[0], state]
