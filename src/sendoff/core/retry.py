"""A task's retry policy, and the exceptions with which a handler overrides it."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

from sendoff.core import validation
from sendoff.core.backoff import Backoff
from sendoff.core.validation import Duration
from sendoff.errors import ConfigurationError, Error

JITTER_FACTOR = 1.5


class Retry:
    """A retry policy: at most `attempts` attempts, with delays that double from `base` to `cap`.

    `when` is called with each exception. If it returns false, the job is dead-lettered at once.
    """

    __slots__ = ("attempts", "base", "cap", "when")

    def __init__(
        self,
        attempts: int = 20,
        base: Duration = 1,
        cap: Duration = 3600,
        when: Callable[[Any], bool] | None = None,
    ) -> None:
        self.attempts = validation.validate_int("attempts", attempts, 1, 1_000_000_000)
        self.base = validation.validate_duration("base", base)
        self.cap = validation.validate_duration("cap", cap)
        # An exception class is callable too, and its instance is always true.
        if when is not None and (not callable(when) or isinstance(when, type)):
            raise ConfigurationError(
                f"when={when!r}: pass a function of the exception, "
                "such as lambda error: isinstance(error, OSError)"
            )
        self.when = when

    def delay(self, attempt: int, chance: float) -> float:
        """Return the seconds to wait after failed attempt `attempt`. `chance` is from 0 to 1."""
        max_delay = Backoff(JITTER_FACTOR * self.base, self.cap).get_delay(attempt - 1)
        min_delay = min(max_delay, max(self.base, max_delay / JITTER_FACTOR))
        return min_delay + (max_delay - min_delay) * chance

    def __repr__(self) -> str:
        return f"Retry(attempts={self.attempts}, base={self.base:g}, cap={self.cap:g})"


class Permanent(Error):
    """Raised when a handler dead-letters its job without a retry. Raise it in the handler."""


class _DelayError(Error):
    """The base of the exceptions that set the delay, in `seconds`, before the next attempt."""

    def __init__(self, seconds: Duration) -> None:
        # A delay that is computed from a deadline can be slightly negative.
        if isinstance(seconds, timedelta):
            seconds = seconds.total_seconds()
        is_negative = isinstance(seconds, int | float) and seconds < 0
        self.seconds = validation.validate_duration("seconds", 0 if is_negative else seconds)
        super().__init__(self.seconds)


class RetryIn(_DelayError):
    """Raised when a handler fails the attempt and sets the retry delay. Raise it in the handler."""


class Snooze(_DelayError):
    """Raised when a handler defers its job without counting an attempt. Raise it in the handler."""


class WorkflowSuspended(Snooze):
    """Raised when a workflow waits. It has got past its earlier failures, so its attempts reset."""
