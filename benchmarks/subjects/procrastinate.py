"""Procrastinate at its fastest settings: concurrency 4 (1 for one key), finished jobs deleted."""

import asyncio
import contextlib
from collections.abc import Sequence
from contextlib import AbstractContextManager

import procrastinate
import psycopg

from benchmarks.subjects.background import run_in_background_thread
from benchmarks.subjects.base import ADDRESS, Subject, SubjectOptions

TASK = "handle"


class Procrastinate(Subject):
    def __init__(self, options: SubjectOptions) -> None:
        super().__init__(options)
        producer = procrastinate.App(
            connector=procrastinate.SyncPsycopgConnector(conninfo=options.url)
        )
        self._producer = self.cleanup.enter_context(producer.open())
        self._producer.schema_manager.apply_schema()
        self._connection = self.cleanup.enter_context(psycopg.connect(options.url, autocommit=True))

    def enqueue_many(self, numbers: Sequence[int]) -> None:
        jobs = [
            self._producer.configure_task(
                TASK, lock=self.options.get_order_key(number)
            ).make_new_job(number=number, address=ADDRESS)
            for number in numbers
        ]
        self._producer.job_manager.batch_defer_jobs(jobs)

    def run_worker(self) -> AbstractContextManager[object]:
        return run_in_background_thread(self._work)

    def count_unfinished(self) -> int:
        [(count,)] = self._connection.execute("SELECT count(*) FROM procrastinate_jobs")
        return int(count)

    async def _work(self, stop: asyncio.Task[bool]) -> None:
        on_start = self.options.on_start
        app = procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo=self.options.url))

        @app.task(name=TASK)
        async def handle(number: int, address: str) -> None:
            on_start(number)

        async with app.open_async():
            working = asyncio.create_task(
                app.run_worker_async(
                    concurrency=1 if self.options.keys == 1 else 4,
                    delete_jobs="successful",
                    install_signal_handlers=False,
                )
            )
            stop.add_done_callback(lambda _: working.cancel())
            with contextlib.suppress(asyncio.CancelledError):
                await working
