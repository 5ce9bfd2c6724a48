"""Dramatiq with one thread and no middleware, in memory or on a durable RabbitMQ queue."""

from collections.abc import Iterator
from contextlib import contextmanager

import dramatiq
from dramatiq.brokers.rabbitmq import RabbitmqBroker
from dramatiq.brokers.stub import StubBroker

from benchmarks.subjects.base import ADDRESS, Subject, SubjectOptions
from harness import RabbitMQ

PREFETCH = 1000


class Dramatiq(Subject):
    def __init__(self, options: SubjectOptions) -> None:
        super().__init__(options)
        if options.url == "memory://":
            self._broker = StubBroker(middleware=[])
        else:
            server = self.cleanup.enter_context(RabbitMQ())
            self._broker = RabbitmqBroker(url=server.url(), middleware=[])
        self.cleanup.callback(self._broker.close)
        on_start = options.on_start

        def handle(number: int, address: str) -> None:
            on_start(number)

        self._actor = dramatiq.actor(handle, broker=self._broker)

    def enqueue(self, number: int) -> None:
        self._actor.send(number, ADDRESS)

    @contextmanager
    def run_worker(self) -> Iterator[None]:
        worker = dramatiq.Worker(self._broker, worker_threads=1, worker_timeout=100)
        worker.queue_prefetch = PREFETCH
        worker.start()
        try:
            yield
        finally:
            worker.stop()

    def count_unfinished(self) -> int:
        if isinstance(self._broker, StubBroker):
            return self._broker.queues["default"].unfinished_tasks
        return sum(self._broker.get_queue_message_counts("default"))
