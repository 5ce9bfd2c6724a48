"""PGQueuer at its fastest settings: asyncpg, uvloop, a pool of 4 and batches of 1,000."""

import asyncio
import json
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache

import asyncpg
from pgqueuer import Job, PgQueuer, Queries, QueueManager

from benchmarks.subjects.background import run_in_background_thread
from benchmarks.subjects.base import Subject, SubjectOptions

ENTRYPOINT = "handle"

_get_queries = cache(Queries.from_asyncpg_connection)


class PGQueuer(Subject):
    def __init__(self, options: SubjectOptions) -> None:
        super().__init__(options)
        self._connection = self.run(asyncpg.connect(options.url))
        self.cleanup.callback(lambda: self.run(self._connection.close()))
        self._queries = Queries.from_asyncpg_connection(self._connection)
        if not self.run(self._queries.schema_is_installed()):
            self.run(self._queries.install())

    async def aenqueue(self, number: int) -> None:
        await self._queries.enqueue(ENTRYPOINT, _build_payload(number, self.options.text))

    async def aenqueue_in_transaction(self, connection: asyncpg.Connection, number: int) -> None:
        payload = _build_payload(number, self.options.text)
        await _get_queries(connection).enqueue(ENTRYPOINT, payload)

    def enqueue_many(self, numbers: Sequence[int]) -> None:
        count = len(numbers)
        payloads: list[bytes | None] = [
            _build_payload(number, self.options.text) for number in numbers
        ]
        self.run(self._queries.enqueue([ENTRYPOINT] * count, payloads, [0] * count))

    def run_worker(self) -> AbstractContextManager[object]:
        return run_in_background_thread(self._work)

    def count_unfinished(self) -> int:
        return int(self.run(self._connection.fetchval("SELECT count(*) FROM pgqueuer")))

    async def _work(self, stop: asyncio.Task[bool]) -> None:
        on_start, duration = self.options.on_start, self.options.handler_duration
        async with asyncpg.create_pool(self.options.url, min_size=4, max_size=4) as pool:
            manager = QueueManager(Queries.from_asyncpg_pool(pool))

            @manager.entrypoint(ENTRYPOINT)
            async def handle(job: Job) -> None:
                on_start(json.loads(job.payload or b"")["number"])
                if duration:
                    await asyncio.sleep(duration)

            stop.add_done_callback(lambda _: manager.shutdown.set())
            await manager.run(batch_size=1000)


class InMemory(Subject):
    """Its producer and its worker must share a loop."""

    def __init__(self, options: SubjectOptions) -> None:
        super().__init__(options)
        self._queuer = PgQueuer.in_memory()
        on_start = options.on_start

        @self._queuer.entrypoint(ENTRYPOINT)
        async def handle(job: Job) -> None:
            on_start(json.loads(job.payload or b"")["number"])

    async def aenqueue(self, number: int) -> None:
        await self._queuer.qm.queries.enqueue(ENTRYPOINT, _build_payload(number, self.options.text))

    def run_worker(self) -> AbstractContextManager[object]:
        raise NotImplementedError

    def drain(self, all_started: Callable[[], bool]) -> float:
        async def work() -> float:
            running = asyncio.create_task(self._queuer.qm.run(batch_size=1000))
            while not all_started():
                await asyncio.sleep(0.001)
            finished = time.monotonic()
            self._queuer.qm.shutdown.set()
            await running
            return finished

        return self.run(work())

    def count_unfinished(self) -> int:
        return sum(
            statistics.count for statistics in self.run(self._queuer.qm.queries.queue_size())
        )


def _build_payload(number: int, text: str) -> bytes:
    return json.dumps({"number": number, "address": text}).encode()
