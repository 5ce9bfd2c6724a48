"""Sendoff with failures, a rate limit, or options that differ from job to job."""

import logging
from collections.abc import Sequence
from typing import Any

import sendoff
from benchmarks.subjects.base import ADDRESS, FAILED_ATTEMPT, SubjectOptions
from benchmarks.subjects.sendoff import Sendoff


class FailingOnce(Sendoff):
    """The first attempt of every job raises an exception, and is retried without a delay."""

    def __init__(self, options: SubjectOptions) -> None:
        super().__init__(options)
        logging.disable(logging.WARNING)

        @self._app.task(name="fail_once", retry=sendoff.Retry(base=0))
        async def fail_once(number: int, address: str) -> None:
            if sendoff.current().attempt == 1:
                options.on_start(FAILED_ATTEMPT)
                raise OSError("rejected")
            options.on_start(number)

        self._task = fail_once


class RateLimited(Sendoff):
    """The queue has a rate limit that is far above the load."""

    def __init__(self, options: SubjectOptions) -> None:
        super().__init__(options)
        self._app.queue("default", rate="1000000/s")


class VariedOptions(Sendoff):
    """Consecutive jobs have different headers and priorities."""

    def enqueue_many(self, numbers: Sequence[int], transaction: Any = None) -> None:
        jobs = [
            self._task.using(priority=number % 7, headers={"request": number}).job(number, ADDRESS)
            for number in numbers
        ]
        self._app.enqueue_many(jobs, tx=transaction)
