"""The processor time that one job costs the server and the worker, when the worker keeps up."""

import asyncio
import itertools
import math
import random
import time
from dataclasses import dataclass, replace
from functools import partial

import asyncpg
import psycopg

from benchmarks.cpu_time import read_server_cpu_time
from benchmarks.isolation import run_in_new_process
from benchmarks.subjects import SubjectConfig
from benchmarks.subjects.base import Subject
from benchmarks.workloads import Metrics, Workload
from benchmarks.workloads.checks import StartRecorder
from harness.processes import wait_until

SECONDS = 6
CONNECTION_COUNT = 8
HANDLER_DURATION = 0.005


@dataclass(frozen=True)
class SteadyLoad(Workload):
    """Poisson arrivals at `rate` jobs per second, each in a transaction of its own."""

    rate: int

    def measure(self, config: SubjectConfig, url: str, scale: float) -> Metrics:
        config = replace(config, handler_duration=HANDLER_DURATION)
        count, recorder = math.ceil(self.rate * SECONDS * scale), StartRecorder()
        with (
            config.open(url, recorder.record) as subject,
            psycopg.connect(url, autocommit=True) as connection,
        ):
            with subject.run_worker():
                initial_server_time = read_server_cpu_time(connection)
                initial_worker_time = subject.read_worker_cpu_time()
                run_in_new_process(partial(self._produce, config, url, count))
                wait_until(lambda: subject.count_unfinished() == 0, "the last completion")
                server_time = read_server_cpu_time(connection) - initial_server_time
                worker_time = subject.read_worker_cpu_time() - initial_worker_time
            recorder.check_each_ran_once(count)
        return {
            "CPU µs a job": 1e6 * (server_time + worker_time) / count,
            "server µs": 1e6 * server_time / count,
        }

    def _produce(self, config: SubjectConfig, url: str, count: int) -> None:
        with config.open(url) as subject:
            subject.run(self._enqueue_arrivals(subject, count))

    async def _enqueue_arrivals(self, subject: Subject, count: int) -> None:
        # Seeded, so that every subject sees the same arrivals.
        rng = random.Random(0)
        offsets = itertools.accumulate(rng.expovariate(self.rate) for _ in range(count))
        arrivals = enumerate(offsets)

        async def enqueue_on(connection: asyncpg.Connection) -> None:
            for number, offset in arrivals:
                await asyncio.sleep(started_at + offset - time.monotonic())
                async with connection.transaction():
                    await subject.aenqueue_in_transaction(connection, number)
            await connection.close()

        connections = [await asyncpg.connect(subject.options.url) for _ in range(CONNECTION_COUNT)]
        started_at = time.monotonic()
        await asyncio.gather(*map(enqueue_on, connections))
