"""The interface of a schedule's due times, and its implementation for a fixed interval.

Times are seconds since the epoch.
"""

import re
from abc import ABC, abstractmethod
from copy import copy
from datetime import UTC, timedelta, tzinfo
from math import floor
from typing import Literal, Self, override

from sendoff.core import validation
from sendoff.errors import ConfigurationError

type MissedRunPolicy = Literal["once", "skip"]

INTERVAL_PREFIX = "@every"
MIN_INTERVAL_MILLISECONDS = 100

_UNIT_MILLISECONDS = {"d": 86_400_000, "h": 3_600_000, "m": 60_000, "s": 1000, "ms": 1}
_INTERVAL = re.compile("".join(rf"(?:([0-9]{{1,13}}){unit})?" for unit in _UNIT_MILLISECONDS))


class Recurrence(ABC):
    """The due times of a schedule. `missed` is the policy for late runs."""

    # The normalized text, which parses to the same due times.
    expression: str
    zone: tzinfo = UTC

    def __init__(self, missed: MissedRunPolicy) -> None:
        self.missed = validation.validate_choice("missed", missed, ("once", "skip"))

    @abstractmethod
    def get_next_run(self, timestamp: float) -> float:
        """Return the first due time after `timestamp`."""

    @abstractmethod
    def get_latest_run(self, after: float, now: float) -> float | None:
        """Return the last due time in (after, now], without iterating over a long downtime."""

    def anchor_at(self, timestamp: float) -> Self:
        """Return the due times of a schedule whose expression took effect at `timestamp`."""
        return self

    def should_enqueue(self, run_at: float, now: float) -> bool:
        """Return whether the run due at `run_at` is enqueued if it is first detected at `now`."""
        if self.missed == "once":
            return True
        return now - run_at <= min(max((self.get_next_run(run_at) - run_at) / 10, 1), 60)


class Interval(Recurrence):
    """Due times that are `interval` apart: a timedelta, or text such as "@every 1h30m".

    It computes in whole milliseconds, so that every process derives equal times.
    """

    def __init__(self, interval: timedelta | str, missed: MissedRunPolicy) -> None:
        super().__init__(missed)
        self._anchor = 0
        if isinstance(interval, timedelta):
            self._milliseconds = round(interval / timedelta(milliseconds=1))
        else:
            match = _INTERVAL.fullmatch("".join(interval.lower().split()[1:]))
            counts = zip(
                match.groups(0) if match else (), _UNIT_MILLISECONDS.values(), strict=False
            )
            self._milliseconds = sum(int(count) * unit for count, unit in counts)
        if not MIN_INTERVAL_MILLISECONDS <= self._milliseconds <= validation.MAX_DURATION * 1000:
            raise ConfigurationError(
                f"the interval {interval!r} is not valid: pass from {MIN_INTERVAL_MILLISECONDS} ms "
                f'to 100 years, as a timedelta or like "{INTERVAL_PREFIX} 1h30m"'
            )
        self.expression, remainder = f"{INTERVAL_PREFIX} ", self._milliseconds
        for name, unit in _UNIT_MILLISECONDS.items():
            count, remainder = divmod(remainder, unit)
            self.expression += f"{count}{name}" if count else ""

    @override
    def get_next_run(self, timestamp: float) -> float:
        return (self._round_down(timestamp) + self._milliseconds) / 1000

    @override
    def get_latest_run(self, after: float, now: float) -> float | None:
        run_at = self._round_down(now) / 1000
        return run_at if run_at > after else None

    @override
    def anchor_at(self, timestamp: float) -> Self:
        anchored = copy(self)
        anchored._anchor = _to_milliseconds(timestamp)
        return anchored

    def _round_down(self, timestamp: float) -> int:
        """Return the last due time up to `timestamp`, in milliseconds."""
        milliseconds = _to_milliseconds(timestamp)
        return milliseconds - (milliseconds - self._anchor) % self._milliseconds


def truncate_to_milliseconds(timestamp: float) -> float:
    """Return `timestamp` with few enough digits that SQLite's JSON functions preserve it."""
    return _to_milliseconds(timestamp) / 1000


def _to_milliseconds(timestamp: float) -> int:
    # floor(timestamp * 1000) could be off by one, since the product is rounded.
    nearest = floor(timestamp * 1000 + 0.5)
    return nearest if nearest / 1000 <= timestamp else nearest - 1
