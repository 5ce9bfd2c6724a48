"""The interface through which workloads use a queue."""

import asyncio
import itertools
import random
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from string import ascii_lowercase
from typing import Any, Literal, Self

import uvloop

from harness.processes import wait_until

type Handler = Literal["async", "sync"]

# Every job carries its number and this, as a small payload.
ADDRESS = "someone@example.com"
BULK_SIZE = 1_000
# A handler that is about to fail passes this to `on_start` instead of its number.
FAILED_ATTEMPT = -(2**62)


def generate_text(size: int) -> str:
    """Return `size` characters of seeded random words, which compress about as well as prose."""
    rng = random.Random(0)
    words = ["".join(rng.choices(ascii_lowercase, k=rng.randint(2, 9))) for _ in range(500)]
    return " ".join(rng.choices(words, k=size))[:size]


@dataclass(frozen=True)
class SubjectOptions:
    """The store URL and the workload's parameters that a `Subject` is created with."""

    url: str
    # Handlers only call this with their job's number.
    on_start: Callable[[int], object]
    handler: Handler
    # Jobs enqueued in bulk are distributed round-robin over this many order keys.
    keys: int | None
    capacity: int | None
    # Every job carries its number and this.
    text: str
    # An async handler also sleeps for this many seconds.
    handler_duration: float

    def get_order_key(self, number: int) -> str | None:
        return None if self.keys is None else f"key-{number % self.keys}"


class Subject(ABC):
    """One queue on one database. A queue implements only the calls that its rows make."""

    def __init__(self, options: SubjectOptions) -> None:
        self.options = options
        self.cleanup = ExitStack()
        # Async producers run on the same kind of loop, whichever queue they call.
        self.run = self.cleanup.enter_context(
            asyncio.Runner(loop_factory=uvloop.new_event_loop)
        ).run

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cleanup.close()

    def enqueue(self, number: int) -> None:
        raise NotImplementedError

    async def aenqueue(self, number: int) -> None:
        raise NotImplementedError

    async def aenqueue_in_transaction(self, connection: Any, number: int) -> None:
        """Store a job in the open transaction of an asyncpg `connection`."""
        raise NotImplementedError

    def read_worker_cpu_time(self) -> float:
        return time.process_time()

    def enqueue_many(self, numbers: Sequence[int]) -> None:
        """Store jobs in one call, if the queue has such a call."""
        for number in numbers:
            self.enqueue(number)

    def enqueue_in_batches(self, numbers: Iterable[int]) -> None:
        for batch in itertools.batched(numbers, BULK_SIZE, strict=False):
            self.enqueue_many(batch)

    @abstractmethod
    def run_worker(self) -> AbstractContextManager[object]:
        """Run a worker in the background of this process."""

    @abstractmethod
    def count_unfinished(self) -> int:
        """Count the stored jobs that have not succeeded."""

    def drain(self, all_started: Callable[[], bool]) -> float:
        """Run the backlog, and return the monotonic time when its last completion was stored."""
        # Other queues' drain modes can stop early or late, and shutdown time is not measured.
        with self.run_worker():
            wait_until(all_started, "every job to start", timeout=120)
            wait_until(lambda: self.count_unfinished() == 0, "the last completion")
            return time.monotonic()
