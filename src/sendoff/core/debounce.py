"""The rules of debounce. PostgreSQL repeats `merge_jobs` in functions/debounce.sql.

Every enqueue inserts a held job: one that is waiting, with no sequence key. A merge replaces the
unclaimed pending jobs of a task, App and key with the one that was committed last, and schedules
that job unless another job of the key is claimed. A key therefore has at most one job that is
scheduled, ready or running. A merge also marks a dead job as superseded if its key has a later
job. Retrying a superseded job deletes it.

A burst is a job and the jobs that it has replaced. The replaced ids refer to the burst, not to the
job, so that a merge does not rewrite the references of earlier merges.
"""

from collections.abc import Sequence

from msgspec import Struct

from sendoff.core.job import JobAttributes
from sendoff.errors import ConfigurationError

MERGE_BATCH_SIZE = 2000
# A burst keeps the references of its first job and of at least this many of its latest.
MAX_REFERENCE_COUNT = 100_000

_INCOMPATIBLE_OPTIONS = {
    "order_key": "the jobs of a debounce key already run one at a time",
    "idempotency_key": "an idempotency key keeps the first arguments, and debounce the latest",
    "delay": "pass debounce_delay instead",
    "at": "pass debounce_delay instead",
}


class DebounceGroup(Struct):
    """The stored jobs that one job id leads to. It is empty unless that job was debounced."""

    # Jobs that a merge would collapse into the last of them.
    job_ids: list[int] = []
    # A claimed job of the same key, which must end before they can start.
    claimed_id: int | None = None
    # The job that has replaced it, if that has ended since the last merge and is not stored.
    ended_id: int | None = None


class DebouncedJob(Struct, array_like=True, gc=False):
    """An unclaimed pending job, with the totals of its burst. Times are in seconds."""

    id: int
    burst_id: int
    enqueue_count: int
    # The times of the burst's first and last enqueues. `first_at` is None after an attempt.
    first_at: float | None
    last_at: float
    delay: float
    max_delay: float | None

    @property
    def due_at(self) -> float:
        """The earliest start time."""
        if self.first_at is None or self.max_delay is None:
            return self.last_at + self.delay
        return min(self.last_at + self.delay, self.first_at + self.max_delay)


def merge_jobs(jobs: Sequence[DebouncedJob]) -> DebouncedJob:
    """Return the last of `jobs`, which are in order of commit, with the totals of all of them."""
    latest = jobs[-1]
    # The largest burst keeps its id, so that the fewest references are rewritten.
    largest = max(jobs, key=lambda job: job.enqueue_count)
    return DebouncedJob(
        latest.id,
        largest.burst_id,
        sum(job.enqueue_count for job in jobs),
        min((job.first_at for job in jobs if job.first_at is not None), default=None),
        max(job.last_at for job in jobs),
        latest.delay,
        latest.max_delay,
    )


def validate_debounce(attributes: JobAttributes) -> None:
    """Raise ConfigurationError if the debounce options conflict with each other or with others."""
    delay, max_delay = attributes.debounce_delay, attributes.debounce_max_delay
    if attributes.debounce_key is None:
        if delay is not None or max_delay is not None:
            raise ConfigurationError(
                "`debounce_delay` and `debounce_max_delay` require `debounce_key`: pass it too"
            )
        return
    for name, remedy in _INCOMPATIBLE_OPTIONS.items():
        if getattr(attributes, name) is not None:
            raise ConfigurationError(
                f"`debounce_key` and `{name}` are mutually exclusive: {remedy}"
            )
    if delay and max_delay is not None and max_delay < delay:
        raise ConfigurationError(
            f"debounce_max_delay={max_delay:g} is less than debounce_delay={delay:g}: "
            "increase it, or omit it"
        )
    if delay and attributes.expires_in is not None and attributes.expires_in <= delay:
        raise ConfigurationError(
            "the job would expire before it is due: `expires` is measured from the enqueue, "
            "so add debounce_delay to it"
        )
