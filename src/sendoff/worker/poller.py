"""Decides when to claim jobs for one queue's executor, and how many."""

from itertools import repeat
from math import ceil
from operator import attrgetter

from sendoff.core.backoff import Backoff
from sendoff.core.claim import ClaimRequest, ClaimResult
from sendoff.core.prefetch import KEYED_PREFETCH_DIVISOR, MAX_BUFFER_AGE, PrefetchController
from sendoff.worker.ack_buffer import MIN_OVERLAPPED_JOB_COUNT, Claim
from sendoff.worker.attempt import Attempt
from sendoff.worker.context import WorkerContext
from sendoff.worker.executor import QueueExecutor
from sendoff.worker.quarantine import Assignment

# An empty queue is polled with exponential backoff. Polling finds the jobs whose notification was
# coalesced, and every job if notifications do not arrive.
MIN_POLL_INTERVAL = 0.005
MAX_POLL_INTERVAL = 0.5
POLL_BACKOFF = Backoff(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL)
# Until one of its jobs ends or it holds this many, a worker delays each claim, so that a burst of
# slow jobs is distributed among all workers.
MAX_RAMP_UP_JOBS = 16
RAMP_UP_DELAY = 0.06
# Without notifications, two delays must exceed the other workers' MAX_POLL_INTERVAL.
POLLING_RAMP_UP_DELAY = 0.3
# A claim of this many jobs shows a backlog of fast jobs.
MIN_BACKLOG_CLAIM_SIZE = 100
# When limits let a worker claim every free slot of many partitions at once, its next claims take
# this fraction of them each. One group is then claimed while another runs and is acknowledged.
PARTITION_GROUP_FRACTION = 0.4


class QueuePoller:
    """Builds the claim requests for `queue`, and passes the claimed jobs to its executor."""

    def __init__(self, context: WorkerContext, queue: str, is_isolated: bool) -> None:
        self.executor = QueueExecutor(context, queue)
        self.queue = queue
        self.is_isolated = is_isolated
        self.next_poll_at = 0.0
        # Whether the last claim left due jobs in the queue.
        self.has_more = True
        # Whether the last claim was large, and no limit made it smaller.
        self.has_backlog = False
        self._context = context
        self._handlers = context.config.handlers
        self._prefetch_controller = PrefetchController(0)
        self._assignment = Assignment()
        self._ramp_up_until = 0.0
        self._poll_interval = MIN_POLL_INTERVAL
        self._can_prefetch = False
        # Whether the limits of partitions made the last claim smaller than requested.
        self._is_partition_throttled = False
        # Whether the last claimed job had an order key.
        self._is_keyed = False
        self._partition_cursor = ""
        # The partitions to visit in each claim, and the size of the last claim if it did so.
        self._max_partitions: int | None = None
        self._group_job_count = 0
        # The batch size of the last claimed job's handler.
        self._jobs_per_slot = context.config.get_max_batch_size(queue)

    def set_assignment(self, assignment: Assignment) -> None:
        """Serve the part of the queue's slots and tasks that `assignment` allows."""
        self._assignment = assignment
        concurrency = self._context.config.get_concurrency(self.queue)
        slot_count = assignment.get_slot_count(self.queue, concurrency)
        if slot_count > self.executor.concurrency:
            self.executor.increase_concurrency(slot_count)
            self._prefetch_controller = PrefetchController(slot_count)

    def reset_backoff(self) -> None:
        """Poll as soon as possible, because the queue may have new jobs."""
        self.next_poll_at, self._poll_interval = self._ramp_up_until, MIN_POLL_INTERVAL

    def get_claim_size(self, now: float, *, is_in_flight: bool) -> int:
        """Release stale prefetched jobs, and return the number of jobs to claim.

        `is_in_flight` means that a round trip for this queue has not ended.
        """
        executor, controller = self.executor, self._prefetch_controller
        if is_in_flight and not self.has_backlog:
            return 0
        # The jobs of a concurrent claim would overtake the released ones.
        if not is_in_flight and (released := executor.release_buffered_jobs(now - MAX_BUFFER_AGE)):
            self.has_backlog = False
            # The partitions of the released jobs have not had their turn.
            self._partition_cursor = released.job.partition_key or ""
        if executor in self._context.limiter.waiting:
            return 0
        if self.is_isolated:
            return 1
        controller.update_throughput(now, executor.finished_count, executor.busy_seconds)
        prefetch = controller.prefetch if self._can_prefetch else 0
        if self._is_keyed and self._context.lease.has_peers:
            prefetch //= KEYED_PREFETCH_DIVISOR
        executor.low_watermark = prefetch // 2
        if (
            self._is_partition_throttled
            and self._jobs_per_slot == 1
            and executor.buffered_count > self._group_job_count
        ):
            # Buffered jobs count toward partition_concurrency, so a claim would scan every
            # partition and find few jobs.
            executor.low_watermark = self._group_job_count
            return 0
        return controller.get_claim_size(
            executor.running_count, executor.buffered_count, self._jobs_per_slot, prefetch
        )

    def build_claim_request(
        self, claim_token: int, limit: int, *, skips_ready_jobs: bool
    ) -> ClaimRequest:
        """Return a request for up to `limit` jobs of the assigned tasks."""
        tasks = self._assignment.filter_tasks(self.queue, self._handlers)
        app_name = self._context.config.app_name
        return ClaimRequest(
            claim_token,
            self.queue,
            tasks,
            limit,
            self.is_isolated,
            app_name,
            self._partition_cursor,
            skips_ready_jobs,
            self._max_partitions,
        )

    def receive_claim(self, request: ClaimRequest, result: ClaimResult, now: float) -> Claim | None:
        """Buffer the jobs of `result`, and schedule the next poll. Returns None for no jobs."""
        jobs = result.jobs
        if not request.skips_ready_jobs:
            self._schedule_poll(request, result, now)
        elif result.has_more:
            self.has_more = True
            self.reset_backoff()
        if not jobs:
            return None
        claim = Claim(request.claim_token, self.queue, len(jobs), self.is_isolated, now)
        claim.buffer, claim.has_successors = self.executor.buffer, result.has_successors
        if self._jobs_per_slot > 1 and not any(self._handlers[job.task].batch_size for job in jobs):
            # The limit was computed for batches, but each of these jobs needs a whole slot.
            slot_count = max(1, request.limit // self._jobs_per_slot)
            claim.released_ids += [job.id for job in jobs[slot_count:]]
            if claim.released_ids:
                self._partition_cursor = jobs[slot_count].partition_key or ""
            jobs = jobs[:slot_count]
        handlers = map(self._handlers.__getitem__, map(attrgetter("task"), jobs))
        self.executor.buffer.extend(map(Attempt, repeat(claim), jobs, handlers))
        if not self.has_backlog:  # The dispatcher first sends the next request.
            self.executor.start_buffered_jobs()
        payload_bytes = sum(map(len, map(attrgetter("payload"), jobs)))
        self._prefetch_controller.record_claim(len(jobs), payload_bytes)
        self._is_keyed = jobs[-1].order_key is not None
        self._jobs_per_slot = self._handlers[jobs[-1].task].batch_size or 1
        return claim

    def _schedule_poll(self, request: ClaimRequest, result: ClaimResult, now: float) -> None:
        job_count = len(result.jobs)
        self.has_more, self._can_prefetch = result.has_more, not result.is_limited
        self._ramp_up_until = (delay := self._get_ramp_up_delay(result)) and now + delay
        self.next_poll_at = max(now + self._advance_backoff(result), self._ramp_up_until)
        self._is_partition_throttled = (
            result.partition_cursor is not None and result.has_more and job_count < request.limit
        )
        self._group_partitions(result)
        self.has_backlog = (
            job_count >= MIN_BACKLOG_CLAIM_SIZE
            and not result.is_limited
            and (not self._is_partition_throttled or self._group_job_count > 0)
        )
        if result.partition_cursor is not None:
            self._partition_cursor = result.partition_cursor

    def _group_partitions(self, result: ClaimResult) -> None:
        """Start, continue or stop claiming the partitions in groups, after `result`."""
        max_partitions, self._max_partitions, self._group_job_count = self._max_partitions, None, 0
        if (
            not self._is_partition_throttled
            or result.is_limited
            or not self._context.store.overlaps_round_trips
        ):
            return
        partition_count = len({job.partition_key for job in result.jobs})
        if max_partitions:
            if partition_count >= max_partitions:
                self._max_partitions, self._group_job_count = max_partitions, len(result.jobs)
        elif len(result.jobs) * PARTITION_GROUP_FRACTION >= MIN_OVERLAPPED_JOB_COUNT:
            self._max_partitions = ceil(partition_count * PARTITION_GROUP_FRACTION)

    def _get_ramp_up_delay(self, result: ClaimResult) -> float:
        job_count = len(result.jobs)
        if (
            result.has_more
            and job_count > self._jobs_per_slot
            and not self._prefetch_controller.recent_count
            and self._context.lease.has_peers
            and self.executor.running_count + job_count < MAX_RAMP_UP_JOBS
        ):
            return RAMP_UP_DELAY if self._context.store.is_listening else POLLING_RAMP_UP_DELAY
        return 0

    def _advance_backoff(self, result: ClaimResult) -> float:
        """Update the poll interval after `result`, and return the delay before the next poll."""
        if result.rate_delay:
            return min(result.rate_delay, MAX_POLL_INTERVAL)
        if result.jobs and result.has_more and self._prefetch_controller.recent_count:
            return 0
        self._poll_interval = POLL_BACKOFF.get_next_delay(0 if result.jobs else self._poll_interval)
        if result.due_in is None:
            return self._poll_interval
        return min(self._poll_interval, max(result.due_in, 0.001))
