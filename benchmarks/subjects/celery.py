"""Celery on a durable RabbitMQ queue: the solo pool, late acknowledgements and no results."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress

import celery
from celery.worker import state

from benchmarks.subjects.base import ADDRESS, Subject, SubjectOptions
from harness import RabbitMQ
from harness.processes import wait_until

PREFETCH = 1000


class Celery(Subject):
    def __init__(self, options: SubjectOptions) -> None:
        super().__init__(options)
        server = self.cleanup.enter_context(RabbitMQ())
        self._app = self.cleanup.enter_context(celery.Celery(broker=server.url()))
        self._app.conf.update(
            task_acks_late=True,
            task_ignore_result=True,
            worker_enable_remote_control=False,
            worker_prefetch_multiplier=PREFETCH,
        )
        on_start = options.on_start

        @self._app.task(name="handle")
        def handle(number: int, address: str) -> None:
            on_start(number)

        self._task = handle

    def enqueue(self, number: int) -> None:
        self._task.delay(number, ADDRESS)

    def run_worker(self) -> AbstractContextManager[object]:
        raise NotImplementedError

    def drain(self, all_started: Callable[[], bool]) -> float:
        def stop_after_last_start() -> float:
            try:
                wait_until(all_started, "every job to start", timeout=120)
                return time.monotonic()
            finally:
                state.should_stop = 0

        # Its fast event loop runs only in the main thread.
        with ThreadPoolExecutor(1) as pool, suppress(SystemExit):
            finished = pool.submit(stop_after_last_start)
            self._app.WorkController(
                hostname="benchmark@localhost",
                pool_cls="solo",
                concurrency=1,
                without_gossip=True,
                without_heartbeat=True,
                without_mingle=True,
            ).start()
        return finished.result()

    def count_unfinished(self) -> int:
        with self._app.connection() as connection:
            return connection.channel().queue_declare("celery", passive=True).message_count
