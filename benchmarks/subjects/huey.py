"""Huey at its fastest durable settings: `synchronous=FULL`, one thread and no results."""

from collections.abc import Iterator
from contextlib import contextmanager

from huey import MemoryHuey, SqliteHuey

from benchmarks.subjects.base import ADDRESS, Subject, SubjectOptions


class Huey(Subject):
    def __init__(self, options: SubjectOptions) -> None:
        super().__init__(options)
        file = options.url.removeprefix("sqlite:///")
        self._huey = (
            MemoryHuey(results=False)
            if options.url == "memory://"
            else SqliteHuey(filename=file, fsync=True, results=False)
        )
        self.cleanup.callback(self._huey.storage.close)
        on_start = options.on_start

        def handle(number: int, address: str) -> None:
            on_start(number)

        self._task = self._huey.task()(handle)

    def enqueue(self, number: int) -> None:
        self._task(number, ADDRESS)

    @contextmanager
    def run_worker(self) -> Iterator[None]:
        consumer = self._huey.create_consumer(workers=1, worker_type="thread", periodic=False)
        consumer.start()
        try:
            yield
        finally:
            consumer.stop(graceful=True)

    def count_unfinished(self) -> int:
        return int(self._huey.pending_count())
