"""Ends a process's claims at its limit of jobs or memory, and requests its replacement."""

import logging
import random
from collections.abc import Callable, Sequence
from math import inf
from time import monotonic
from typing import TYPE_CHECKING

from sendoff.core.claim import AckAndClaimRequest, ClaimResult
from sendoff.runtime.resources import get_resident_bytes
from sendoff.worker.ack_buffer import AckBuffer, Claim

if TYPE_CHECKING:
    from sendoff.worker.executor import QueueExecutor
    from sendoff.worker.poller import QueuePoller

log = logging.getLogger("sendoff")

# The supervisor bounds the number of processes, so earlier ones that still run long jobs can
# delay a replacement. After this many seconds the process claims again, so that no queue stalls.
REPLACEMENT_TIMEOUT = 10.0


class ProcessLimits:
    """Counts the claimed jobs and measures the memory. Only the dispatcher thread calls it."""

    def __init__(
        self,
        max_job_count: int | None,
        max_memory: int | None,
        request_replacement: Callable[[str], None],
    ) -> None:
        # Whether the limits allowed no claim in the last iteration.
        self.is_blocking = False
        self._max_job_count = max_job_count or inf
        self._max_memory = max_memory
        self._request_replacement = request_replacement
        self._job_count = 0
        self._allowance = inf
        self._requested_at: float | None = None
        self._has_timed_out = False

    def limit_claims(
        self, claim_sizes: dict[QueuePoller, int], executors: Sequence[QueueExecutor]
    ) -> dict[QueuePoller, int]:
        """Return `claim_sizes` reduced to the number of jobs that this process may still start."""
        self._allowance = self._max_job_count - self._job_count
        if self._requested_at is None:
            if self._allowance <= 0 and not any(item.buffered_count for item in executors):
                self._report(f"it has reached --max-jobs-per-process {self._max_job_count}")
            # Without a job, a limit below the application's own size would cause a restart loop.
            elif self._max_memory and any(item.finished_count for item in executors):
                self._check_memory(self._max_memory)
        if self._requested_at is not None:
            self._allowance = inf if self._check_timed_out(self._requested_at) else 0
        self.is_blocking = self._allowance <= 0
        if self.is_blocking:
            return {}
        return {poller: int(min(size, self._allowance)) for poller, size in claim_sizes.items()}

    def release_excess(
        self,
        request: AckAndClaimRequest,
        results: list[ClaimResult],
        ack_buffer: AckBuffer,
    ) -> set[int]:
        """Count the jobs of a round trip, and release the claims that together exceed the limit.

        Returns the tokens of those claims.
        """
        self._job_count -= sum(len(batch.released_ids) for batch in request.ack_batches)
        claims = list(zip(request.claim_requests, results, strict=True))
        # In a fixed order, the first queue would get every job of a process with a small limit.
        random.shuffle(claims)
        released_tokens = set()
        for claim_request, result in claims:
            self._job_count += len(result.jobs)
            if len(result.jobs) <= self._allowance:
                self._allowance -= len(result.jobs)
            else:
                token = claim_request.claim_token
                claim = Claim(token, claim_request.queue, len(result.jobs), False, monotonic())
                claim.released_ids += [job.id for job in result.jobs]
                ack_buffer.claims[token] = claim
                released_tokens.add(token)
        return released_tokens

    def _check_memory(self, max_memory: int) -> None:
        if (size := get_resident_bytes()) > max_memory:
            self._report(
                f"it uses {size / 2**20:,.0f} MiB, over --max-memory {max_memory / 2**20:,.0f} MiB"
            )

    def _report(self, reason: str) -> None:
        self._requested_at = monotonic()
        self._request_replacement(reason)

    def _check_timed_out(self, requested_at: float) -> bool:
        if not self._has_timed_out and monotonic() > requested_at + REPLACEMENT_TIMEOUT:
            self._has_timed_out = True
            log.warning(
                "this process keeps claiming jobs beyond its limit, because it cannot be replaced "
                "until an earlier process has finished its jobs"
            )
        return self._has_timed_out
