"""Decides how many jobs a worker prefetches, from its recent throughput."""

from collections import deque

# A worker prefetches the jobs that it will start within PREFETCH_HORIZON seconds, and releases
# those that have waited for MAX_BUFFER_AGE.
PREFETCH_HORIZON = 0.1
MAX_BUFFER_AGE = 0.3
# A prefetched job holds its order key, and so withholds the key's whole backlog from other workers.
# A worker that has peers divides its prefetch of such jobs by this.
KEYED_PREFETCH_DIVISOR = 4
# Larger claims gain nothing, and delay the outcomes that wait for the next round trip.
MAX_CLAIM_SIZE = 2500
MAX_PREFETCH_BYTES = 16 * 1024 * 1024


class PrefetchController:
    """Computes `prefetch` and the claim size for a queue with `concurrency` slots."""

    def __init__(self, concurrency: int) -> None:
        self._concurrency = concurrency
        self._samples = deque([(float("-inf"), 0, 0.0)])
        self._job_bytes = 1.0
        self.recent_count = 0
        self.prefetch = 0

    def record_claim(self, job_count: int, payload_bytes: int) -> None:
        """Update the mean payload size, which limits `prefetch`."""
        self._job_bytes = max(1, payload_bytes / job_count)

    def update_throughput(self, now: float, finished_count: int, busy_seconds: float) -> None:
        """Recompute `prefetch` from the executor's cumulative job count and handler time."""
        samples = self._samples
        if finished_count != samples[-1][1]:
            samples.append((now, finished_count, busy_seconds))
        while len(samples) > 1 and samples[1][0] < now - PREFETCH_HORIZON:
            samples.popleft()
        _, finished_before, busy_before = samples[0]
        self.recent_count = finished_count - finished_before
        # Slow jobs that happen to end together are no reason to prefetch, so duration counts too.
        mean_duration = max(busy_seconds - busy_before, 1e-9) / max(self.recent_count, 1)
        startable_count = PREFETCH_HORIZON * self._concurrency / mean_duration
        self.prefetch = int(
            min(self.recent_count, startable_count, MAX_PREFETCH_BYTES / self._job_bytes)
        )

    def get_claim_size(
        self, running_count: int, buffered_count: int, jobs_per_slot: int, prefetch: int
    ) -> int:
        """Return the number of jobs to claim, given that each free slot takes `jobs_per_slot`.

        A worker at most doubles its load with each claim. That leaves a share of a burst of slow
        jobs to the other workers.
        """
        free_slot_count = self._concurrency - running_count
        if buffered_count > free_slot_count * jobs_per_slot + prefetch // 2:
            return 0
        job_count = min(
            free_slot_count * jobs_per_slot + prefetch - buffered_count,
            max(1, running_count) * jobs_per_slot + self.recent_count,
        )
        return min(job_count, max(MAX_CLAIM_SIZE, jobs_per_slot)) // jobs_per_slot * jobs_per_slot
