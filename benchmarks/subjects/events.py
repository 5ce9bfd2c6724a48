"""Subjects that publish messages, to local subscribers or over RabbitMQ."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from urllib.parse import urlsplit

import psycopg
from msgspec import Struct

import sendoff
from benchmarks.isolation import run_in_background_process
from benchmarks.subjects.base import ADDRESS, Subject, SubjectOptions
from benchmarks.subjects.sendoff import Sendoff
from harness import RabbitMQ
from harness.processes import wait_until


class Event(Struct):
    number: int
    address: str


class FanOut(Sendoff):
    """Each delivery counts as a job, so a message covers one job number for each subscriber."""

    def __init__(self, options: SubjectOptions, subscribers: int) -> None:
        super().__init__(options)
        self._subscribers = subscribers
        self._events = self._app.exchange("events")
        self._last_number = 0
        for offset in range(subscribers):
            self._subscribe(offset)

    def enqueue_many(self, numbers: Sequence[int], transaction: object = None) -> None:
        self._last_number = numbers[-1]
        first_numbers = numbers[:: self._subscribers]
        self._events.publish_many(("event", Event(number, ADDRESS)) for number in first_numbers)

    def _subscribe(self, offset: int) -> None:
        on_start = self.options.on_start

        @self._events.subscribe("#", name=f"subscriber{offset}")
        async def handle(event: Event) -> None:
            if (number := event.number + offset) <= self._last_number:
                on_start(number)


class OverRabbitMQ(Subject):
    """A sender and a receiver, each with a process and a database of its own."""

    def __init__(self, options: SubjectOptions) -> None:
        super().__init__(options)
        self._buses = self._start_bus()
        self._sender = self._open(options.url, "sender")
        self._receiver = self._open(create_sibling_database(options.url, "receiver"), "receiver")
        on_start = options.on_start

        @self._receiver.exchange("events").subscribe("#", name="handle")
        async def handle(event: Event) -> None:
            on_start(event.number)

    def enqueue_many(self, numbers: Sequence[int]) -> None:
        events, get_order_key = self._sender.exchange("events"), self.options.get_order_key
        events.publish_many(
            events.using(order_key=get_order_key(number)).message("event", Event(number, ADDRESS))
            for number in numbers
        )

    @contextmanager
    def run_worker(self) -> Iterator[None]:
        send = partial(_send, self.options.url, self._buses["sender"])
        with self._receiver.worker(), run_in_background_process(send):
            yield

    def drain(self, all_started: Callable[[], bool]) -> float:
        with self.run_worker():
            wait_until(all_started, "every message to arrive", timeout=240)
            wait_until(lambda: not self._receiver.messages().received, "the last completion")
            return time.monotonic()

    def count_unfinished(self) -> int:
        return self._sender.messages().waiting + self._receiver.messages().received

    def _start_bus(self) -> dict[str, str]:
        """Start the bus, and return its URL for each system."""
        return dict.fromkeys(("sender", "receiver"), self.cleanup.enter_context(RabbitMQ()).url())

    def _open(self, url: str, name: str) -> sendoff.App:
        app = sendoff.App(url, name=name, bus=self._buses[name])
        return self.cleanup.enter_context(closing(app))


def _send(url: str, bus: str) -> None:
    sendoff.App(url, name="sender", bus=bus).drain()


def create_sibling_database(url: str, name: str) -> str:
    sibling_url = f"{url}_{name}"
    if url.startswith("postgresql:"):
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {urlsplit(sibling_url).path[1:]}".encode())
    return sibling_url
