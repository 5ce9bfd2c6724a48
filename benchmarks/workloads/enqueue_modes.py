"""The ways in which an application enqueues a series of jobs."""

import asyncio
from collections.abc import Callable, Iterable

from benchmarks.subjects.base import Subject


def enqueue_sequentially(subject: Subject, numbers: Iterable[int]) -> None:
    for number in numbers:
        subject.enqueue(number)


def build_coroutine_producer(count: int) -> Callable[[Subject, Iterable[int]], None]:
    async def produce(subject: Subject, numbers: Iterable[int]) -> None:
        for number in numbers:
            await subject.aenqueue(number)

    async def produce_concurrently(subject: Subject, numbers: Iterable[int]) -> None:
        shared = iter(numbers)
        await asyncio.gather(*(produce(subject, shared) for _ in range(count)))

    return lambda subject, numbers: subject.run(produce_concurrently(subject, numbers))


ENQUEUE_MODES: dict[str, Callable[[Subject, Iterable[int]], None]] = {
    "sync": enqueue_sequentially,
    "async": build_coroutine_producer(1),
    "64 coroutines": build_coroutine_producer(64),
    "bulk": Subject.enqueue_in_batches,
}
