"""Exponential backoff, for job retries, polling, reconnecting and restarting."""

from typing import NamedTuple

# A larger exponent could overflow a float.
MAX_EXPONENT = 100


class Backoff(NamedTuple):
    """Delays in seconds that start at `initial` and double up to `maximum`."""

    initial: float
    maximum: float

    def get_delay(self, retry_count: int) -> float:
        """Return the delay after `retry_count` earlier retries, which is `initial` for 0."""
        return min(self.initial * 2.0 ** min(retry_count, MAX_EXPONENT), self.maximum)

    def get_next_delay(self, previous_delay: float) -> float:
        """Return the delay that follows `previous_delay`, which is `initial` for 0."""
        return min(2 * previous_delay or self.initial, self.maximum)
