"""Correctness checks. A measurement is reported only if they pass."""

import time
from array import array
from collections.abc import Callable

from benchmarks.subjects.base import FAILED_ATTEMPT, Subject


class WrongResult(Exception):
    """A subject lost, repeated or reordered a job."""


class StartRecorder:
    """Records which jobs started, with minimal overhead in the handler."""

    def __init__(self) -> None:
        self.first_start = 0.0
        self._numbers = array("q")

    def record(self, number: int) -> None:
        if not self._numbers:
            self.first_start = time.monotonic()
        self._numbers.append(number)

    def has_reached(self, count: int) -> Callable[[], bool]:
        return lambda: len(self._numbers) >= count

    def check_each_ran_once(self, count: int) -> None:
        if sorted(filter(FAILED_ATTEMPT.__ne__, self._numbers)) != list(range(count)):
            distinct = len(set(self._numbers))
            raise WrongResult(
                f"expected {count:,} jobs, but {distinct:,} ran, in {len(self._numbers):,} starts"
            )

    def check_order(self, keys: int) -> None:
        latest: dict[int, int] = {}
        for number in self._numbers:
            if number < latest.get(number % keys, -1):
                raise WrongResult(f"job {number} ran after job {latest[number % keys]} of its key")
            latest[number % keys] = number


def check_unfinished(subject: Subject, expected: int) -> None:
    if (actual := subject.count_unfinished()) != expected:
        raise WrongResult(f"the store holds {actual:,} unfinished jobs instead of {expected:,}")
