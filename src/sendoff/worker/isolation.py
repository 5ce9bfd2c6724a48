"""Decides how many of the jobs that were held in repeated crashes run at once.

Most of them did not cause the crashes, so they first run concurrently. A job that is held in one
more crash runs alone, which identifies the cause.
"""

from collections import Counter
from typing import TYPE_CHECKING

from sendoff.core.claim import ClaimRequest, ClaimResult
from sendoff.core.outcome import CRASHES_BEFORE_RUNNING_ALONE
from sendoff.worker.ack_buffer import AckBuffer, Claim

if TYPE_CHECKING:
    from sendoff.worker.poller import QueuePoller

MAX_ISOLATED_JOBS = 20


class IsolationScheduler:
    """Admits isolated jobs to a worker, one in each round trip."""

    def __init__(self, ack_buffer: AckBuffer) -> None:
        self._ack_buffer = ack_buffer
        # Whether the last claimed job must run alone.
        self._is_exclusive = False

    def limit_claims(self, claim_sizes: dict[QueuePoller, int]) -> dict[QueuePoller, int]:
        """Return `claim_sizes` with one isolated poller at most, and none if no job may start."""
        held_counts = self._count_held_jobs()
        has_capacity = held_counts.total() < (1 if self._is_exclusive else MAX_ISOLATED_JOBS)
        candidates = [
            poller
            for poller in claim_sizes
            if has_capacity
            and poller.is_isolated
            and held_counts[poller.queue] < poller.executor.concurrency
        ]
        selected = min(candidates, key=lambda poller: poller.next_poll_at, default=None)
        return {
            poller: size
            for poller, size in claim_sizes.items()
            if not poller.is_isolated or poller is selected
        }

    def admit_jobs(self, request: ClaimRequest, result: ClaimResult, now: float) -> bool:
        """Return whether the job in `result`, if any, may start. Otherwise it is released."""
        if not result.jobs:
            return True
        job = result.jobs[0]
        self._is_exclusive = job.crashes >= CRASHES_BEFORE_RUNNING_ALONE
        if not self._is_exclusive or not self._count_held_jobs():
            return True
        claim = Claim(request.claim_token, request.queue, 1, True, now)
        claim.released_ids.append(job.id)
        self._ack_buffer.claims[claim.claim_token] = claim
        return False

    def _count_held_jobs(self) -> Counter[str]:
        claims = self._ack_buffer.claims.values()
        return Counter(claim.queue for claim in claims if claim.is_isolated and claim.open_count)
