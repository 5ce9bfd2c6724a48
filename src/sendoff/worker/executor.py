"""Assigns one queue's claimed jobs to its concurrency slots."""

from collections import deque
from time import monotonic

from sendoff.worker.async_runner import AsyncRunner
from sendoff.worker.attempt import Attempt
from sendoff.worker.context import WorkerContext
from sendoff.worker.deadline_table import BATCH_JOB_ID
from sendoff.worker.propagation import have_equal_variables
from sendoff.worker.sync_runner import SyncRunner


class Slot:
    """Capacity for one running attempt."""

    __slots__ = ("attempt", "index", "is_awaiting")

    def __init__(self, index: int) -> None:
        # Its index in the deadline table.
        self.index = index
        self.attempt: Attempt | None = None
        # Whether its thread is waiting for an awaitable on the event loop.
        self.is_awaiting = False


class QueueExecutor:
    """Buffers one queue's claimed jobs, and passes them to its runners as slots become free.

    Threads share the deques and lists without a lock: each step is one atomic operation.
    """

    def __init__(self, context: WorkerContext, queue: str) -> None:
        self.queue = queue
        self.concurrency = 0
        self.slots: list[Slot] = []
        self.free_slots: list[Slot] = []
        self.buffer: deque[Attempt] = deque()
        # The jobs of failed batches, which run individually and before `buffer`.
        self.unbatched: deque[Attempt] = deque()
        # Each attempt that ends with at most this many jobs in `buffer` wakes the dispatcher.
        self.low_watermark = 0
        self.finished_count = 0
        self.busy_seconds = 0.0
        self._lease = context.lease
        self._wake_dispatcher = context.wakeup.set
        self._deadline_table = context.deadline_table
        self._deadlines = context.deadline_table.deadlines
        self._job_ids = context.deadline_table.job_ids
        self.async_runner = AsyncRunner(self, context)
        self.sync_runner = SyncRunner(self, context)

    @property
    def running_count(self) -> int:
        """The number of occupied slots."""
        return self.concurrency - len(self.free_slots)

    @property
    def buffered_count(self) -> int:
        """The number of claimed jobs that have not started."""
        return len(self.buffer) + len(self.unbatched)

    def increase_concurrency(self, concurrency: int) -> None:
        """Add slots until there are `concurrency`."""
        slot_count = concurrency - self.concurrency
        slots = [Slot(self._deadline_table.add_slot(self.queue)) for _ in range(slot_count)]
        self.slots += slots
        self.concurrency += len(slots)
        self.free_slots[:0] = slots[::-1]

    def start_buffered_jobs(self) -> None:
        """Wake the runner of the first buffered job, if a slot is free and the lease is valid."""
        try:
            first_attempt = (self.unbatched or self.buffer)[0]
        except IndexError:
            return
        if not self.free_slots or monotonic() > self._lease.valid_until:
            return
        if first_attempt.handler.is_async:
            self.async_runner.wake_loop()
        else:
            self.sync_runner.wake_thread()

    def release_buffered_jobs(self, claimed_before: float | None = None) -> Attempt | None:
        """Release unstarted jobs. With `claimed_before`, only if the first is older than that.

        Returns the released attempt that would have started first, if any.
        """
        released = None
        for attempts in (self.buffer,) if claimed_before else (self.buffer, self.unbatched):
            try:
                if not claimed_before or attempts[0].claim.claimed_at < claimed_before:
                    # From the back, so that any jobs that start concurrently are the oldest.
                    while True:
                        (released := attempts.pop()).release_job()
            except IndexError:
                continue
        return released

    def acquire_slot(self) -> Slot | None:
        """Remove a slot from `free_slots` and return it, or return None."""
        try:
            return self.free_slots.pop()
        except IndexError:
            return None

    def begin_attempt(self, slot: Slot, is_async: bool, now: float) -> Attempt | None:
        """Move the first buffered job to `slot` and set its deadline, if `is_async` matches it."""
        while now < self._lease.valid_until:
            attempts = self.unbatched or self.buffer
            try:
                attempt = attempts.popleft()
            except IndexError:
                return None
            job, handler = attempt.job, attempt.handler
            if handler.is_async is not is_async:
                attempts.appendleft(attempt)
                return None
            if (
                job.expires_in is not None or job.crashes or job.timed_out
            ) and not attempt.check_can_start(now):
                self._wake_dispatcher()
                continue
            if handler.batch_size and attempts is self.buffer:
                attempt.batch_members = self._pop_batch(attempt, handler.batch_size - 1, now)
            self._job_ids[slot.index] = BATCH_JOB_ID if attempt.batch_members else job.id
            slot.attempt, attempt.started_at = attempt, now
            self._deadlines[slot.index] = attempt.deadline = now + handler.policy.timeout
            return attempt
        return None

    def end_attempt(self, slot: Slot, attempt: Attempt, started_at: float) -> float:
        """Clear the deadline of `slot`, count `attempt` and return its end time."""
        now = attempt.finished_at or monotonic()
        self._deadlines[slot.index] = 0.0
        slot.attempt = None
        self.finished_count += 1 + len(attempt.batch_members)
        self.busy_seconds += now - started_at
        if len(self.buffer) <= self.low_watermark:
            self._wake_dispatcher()
        return now

    def _pop_batch(self, first_attempt: Attempt, limit: int, now: float) -> tuple[Attempt, ...]:
        """Remove up to `limit` buffered jobs that have the handler of `first_attempt`."""
        members: list[Attempt] = []
        skipped: list[Attempt] = []
        while len(members) < limit and len(skipped) < limit:
            try:
                attempt = self.buffer.popleft()
            except IndexError:
                break
            if attempt.handler is not first_attempt.handler or (
                attempt.handler.separates_contexts
                and not have_equal_variables(attempt.job, first_attempt.job)
            ):
                skipped.append(attempt)
            elif attempt.check_can_start(now):
                attempt.started_at = now
                members.append(attempt)
        self.buffer.extendleft(reversed(skipped))
        return tuple(members)
