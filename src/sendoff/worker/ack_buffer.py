"""Buffers the outcomes of a worker's claimed jobs until the store has acknowledged them."""

import logging
import threading
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from contextvars import Context
from itertools import count
from typing import TYPE_CHECKING, NamedTuple

from sendoff.core.claim import AckAndClaimResult, AckBatch, Outcome
from sendoff.core.counters import QueueCounters
from sendoff.core.history import HistoryEntry
from sendoff.core.text import get_first_line
from sendoff.worker.history import HistoryWriter
from sendoff.worker.metrics import WorkerMetrics

if TYPE_CHECKING:
    from sendoff.worker.attempt import Attempt

log = logging.getLogger("sendoff")

MAX_UNSTORED_RESULT_BYTES = 8 * 1024 * 1024
# Below this number of jobs, an extra round trip costs more than overlapping it saves.
MIN_OVERLAPPED_JOB_COUNT = 250


class PendingOutcome(NamedTuple):
    """An outcome that is not stored yet."""

    outcome: Outcome
    task: str
    # After complete(tx=...), the outcome applies only if that transaction rolled back.
    is_provisional: bool = False
    is_logged: bool = False
    # The context variables with which its failure is logged.
    log_context: Context | None = None


class Claim:
    """The jobs that one claim request returned, and their unstored outcomes.

    Any thread appends to `finished_ids`, `released_ids` or `outcomes`, once for each job.
    Only `AckBuffer` removes from them.
    """

    __slots__ = (
        "buffer",
        "child_results",
        "claim_token",
        "claimed_at",
        "entries",
        "finished_ids",
        "has_successors",
        "interrupted_ids",
        "is_isolated",
        "open_count",
        "outcomes",
        "queue",
        "released_ids",
        "result_bytes",
        "store_time",
    )

    def __init__(
        self, claim_token: int, queue: str, job_count: int, is_isolated: bool, claimed_at: float
    ) -> None:
        self.claim_token = claim_token
        self.queue = queue
        self.open_count = job_count
        self.is_isolated = is_isolated
        self.claimed_at = claimed_at
        # The store's time that corresponds to the monotonic `claimed_at`.
        self.store_time = 0.0
        # By job id, set before the job is added to `finished_ids` or `outcomes`.
        self.entries: dict[int, HistoryEntry] = {}
        # By job id, set before the child of a workflow is added to `finished_ids`.
        self.child_results: dict[int, str] = {}
        self.has_successors = False
        self.finished_ids: list[int] = []
        self.released_ids: list[int] = []
        self.outcomes: list[PendingOutcome] = []
        # The running jobs whose cancellation the worker has confirmed.
        self.interrupted_ids: tuple[int, ...] = ()
        # The prefetched jobs of the queue's executor.
        self.buffer: deque[Attempt] | None = None
        # The size of the results in `outcomes`.
        self.result_bytes = 0

    def pop_results(self, job_ids: list[int]) -> dict[int, str]:
        """Remove and return the `child_results` of `job_ids`, which are about to be stored."""
        results, self.result_bytes = self.child_results, 0
        return {job_id: results.pop(job_id) for job_id in job_ids if job_id in results}

    def add_result_bytes(self, byte_count: int) -> None:
        """Release the executor's prefetched jobs once the unstored results are too large.

        The executor then gets new jobs only from the round trip that stores those results.
        """
        self.result_bytes += byte_count
        if self.result_bytes > MAX_UNSTORED_RESULT_BYTES:
            # Another thread may take the last job between the test and the pop.
            with suppress(IndexError):
                while self.buffer:
                    self.buffer.pop().release_job()


class AckBuffer:
    """A worker's open claims. It batches their outcomes, and adds stored ones to `metrics`."""

    def __init__(self, metrics: WorkerMetrics, history: HistoryWriter) -> None:
        # The jobs that were rescheduled without using an attempt.
        self.deferral_count = 0
        self._counters, self._task_metrics = metrics.counters, metrics.tasks
        self._history = history
        self.tokens: Iterator[int] = count(1)
        self.claims: dict[int, Claim] = {}
        # Whether `collect_batches` has left finished jobs for the next round trip.
        self.has_deferred_jobs = False
        # Kept until a response arrives, so that a failed round trip is repeated in full.
        self._unconfirmed_batches: list[AckBatch] = []
        self._unconfirmed_outcomes: list[tuple[Claim, PendingOutcome]] = []
        self._locked_outcomes: list[tuple[Claim, PendingOutcome]] = []
        # Held while outcomes move between lists, so that `list_unstored_batches` misses none.
        self._lock = threading.Lock()

    def collect_batches(self, excluded_tokens: Collection[int] = ()) -> list[AckBatch]:
        """Return the batches to send: new outcomes, and those that were not confirmed.

        The claims with `excluded_tokens` are left for a later call.
        """
        with self._lock:
            self._add_batches(excluded_tokens)
        return [
            batch for batch in self._unconfirmed_batches if batch.claim_token not in excluded_tokens
        ]

    def count_outcomes(self, excluded_tokens: Collection[int]) -> int:
        """Return the number of new outcomes in the claims that have none of `excluded_tokens`."""
        return sum(
            len(claim.finished_ids) + len(claim.outcomes)
            for token, claim in self.claims.items()
            if token not in excluded_tokens
        )

    def list_unstored_batches(self) -> list[AckBatch]:
        """Return every outcome that is not known to be stored, and remove none. Thread-safe."""
        with self._lock:
            batches = self._unconfirmed_batches.copy()
            for claim in self.claims.copy().values():
                locked = [pending for owner, pending in self._locked_outcomes if owner is claim]
                outcomes = [pending.outcome for pending in claim.outcomes + locked]
                if outcomes or claim.finished_ids:
                    finished_ids = claim.finished_ids.copy()
                    batch = AckBatch(
                        claim.claim_token, claim.queue, finished_ids, outcomes=outcomes
                    )
                    self._add_history(
                        batch, claim, list(map(claim.entries.__getitem__, finished_ids))
                    )
                    batch.child_results = claim.child_results.copy() or None
                    batches.append(batch)
            return batches

    def _add_batches(self, excluded_tokens: Collection[int]) -> None:
        # A key's next job is claimed only with the acknowledgement of the previous one. A round
        # trip therefore acknowledges half of the keys, so that the two halves overlap.
        tokens = {token for token, claim in self.claims.items() if claim.has_successors}
        successor_count = sum(self.claims[token].open_count for token in tokens) + sum(
            len(batch.finished_ids)
            for batch in self._unconfirmed_batches
            if batch.claim_token in tokens
        )
        successor_quota = max(MIN_OVERLAPPED_JOB_COUNT, (successor_count + 1) // 2)
        self.has_deferred_jobs = False
        for claim in self.claims.values():
            if claim.claim_token in excluded_tokens:
                continue
            if claim.finished_ids or claim.released_ids or claim.outcomes:
                if claim.has_successors:
                    self.has_deferred_jobs |= len(claim.finished_ids) >= successor_quota
                    if not successor_quota:
                        continue
                    finished_ids = _pop_all(claim.finished_ids, successor_quota)
                    successor_quota -= len(finished_ids)
                else:
                    finished_ids = _pop_all(claim.finished_ids)
                released_ids = _pop_all(claim.released_ids)
                pending_outcomes = _pop_all(claim.outcomes)
                for job_id in claim.interrupted_ids:
                    _convert_to_release(job_id, finished_ids, pending_outcomes, released_ids)
                claim.open_count -= len(finished_ids) + len(released_ids) + len(pending_outcomes)
                self._unconfirmed_outcomes += [(claim, pending) for pending in pending_outcomes]
                self._unconfirmed_batches.append(
                    AckBatch(
                        claim.claim_token,
                        claim.queue,
                        finished_ids,
                        released_ids,
                        [pending.outcome for pending in pending_outcomes],
                        not claim.open_count,
                    )
                )
                if claim.child_results:
                    self._unconfirmed_batches[-1].child_results = claim.pop_results(finished_ids)
                entries = list(map(claim.entries.pop, finished_ids))
                self._task_metrics.record_successes(claim.store_time, entries)
                self._add_history(self._unconfirmed_batches[-1], claim, entries)

    def _add_history(self, batch: AckBatch, claim: Claim, entries: list[HistoryEntry]) -> None:
        """Set the history of `batch`, given the `entries` of its `finished_ids`."""
        if batch.outcomes:
            entries += [claim.entries[item.id] for item in batch.outcomes if item.state == "done"]
        batch.history = self._history.pack_entries(claim.queue, claim.store_time, entries)

    def confirm_batches(
        self, result: AckAndClaimResult, batches: list[AckBatch] | None = None
    ) -> None:
        """Log and count the outcomes of `batches`, and remove the claims with no open job.

        `batches` defaults to every batch that was collected.
        """
        batches = self._unconfirmed_batches if batches is None else batches
        tokens = {batch.claim_token for batch in batches}
        stored_ids, locked_ids = set(result.stored_ids), set(result.locked_ids)
        other_outcomes = []
        for claim, pending in self._unconfirmed_outcomes:
            if claim.claim_token not in tokens:
                other_outcomes.append((claim, pending))
                continue
            claim.result_bytes = 0
            if pending.outcome.id in locked_ids:
                claim.open_count += 1
                self._locked_outcomes.append((claim, pending))
                continue
            entry = claim.entries.pop(pending.outcome.id)
            if pending.outcome.id in stored_ids or not pending.is_provisional:
                if not pending.is_logged:
                    log_failure(
                        pending.outcome, pending.task, claim.queue, None, pending.log_context
                    )
                self.deferral_count += _is_deferral(pending.outcome)
                _count_outcome(pending.outcome, self._counters[claim.queue])
                self._task_metrics.record_outcome(claim.store_time, entry, pending.outcome)
            else:
                self._counters[claim.queue].completions += 1
                self._task_metrics.record_outcome(claim.store_time, entry, None)
        for batch in batches:
            self._counters[batch.queue].completions += len(batch.finished_ids)
            if (acked_claim := self.claims.get(batch.claim_token)) and not acked_claim.open_count:
                del self.claims[batch.claim_token]
        self._unconfirmed_outcomes = other_outcomes
        self._unconfirmed_batches = [
            batch for batch in self._unconfirmed_batches if batch.claim_token not in tokens
        ]

    def retry_locked_outcomes(self) -> None:
        """Buffer again the outcomes whose job rows another transaction had locked."""
        with self._lock:
            for claim, pending in _pop_all(self._locked_outcomes):
                claim.outcomes.append(pending)

    @property
    def has_unstored_outcomes(self) -> bool:
        """Whether any outcome is waiting to be sent or confirmed."""
        return bool(self._unconfirmed_batches) or any(
            claim.finished_ids or claim.released_ids or claim.outcomes
            for claim in self.claims.values()
        )


def _pop_all[T](items: list[T], max_count: int | None = None) -> list[T]:
    # Other threads may append between these two lines.
    popped_items = items[:max_count]
    del items[: len(popped_items)]
    return popped_items


def _convert_to_release(
    job_id: int, finished_ids: list[int], outcomes: list[PendingOutcome], released_ids: list[int]
) -> None:
    """Release a job whose handler ended just as it was interrupted, so that it is cancelled."""
    outcome_ids = [pending.outcome.id for pending in outcomes]
    if job_id in finished_ids:
        finished_ids.remove(job_id)
    elif job_id in outcome_ids:
        del outcomes[outcome_ids.index(job_id)]
    else:
        return
    released_ids.append(job_id)


def _is_deferral(outcome: Outcome) -> bool:
    return outcome.state == "scheduled" and (outcome.error is None or outcome.is_undecodable)


def _count_outcome(outcome: Outcome, counters: QueueCounters) -> None:
    counters.completions += outcome.state == "done"
    counters.failures += outcome.error is not None
    counters.dead += outcome.state == "dead"


def log_failure(
    outcome: Outcome,
    task: str,
    queue: str,
    error: BaseException | None = None,
    context: Context | None = None,
) -> None:
    """Log `outcome` if it is a failure: an error for a dead job, and a warning for a retry."""
    if outcome.error is None:
        return
    if context is not None:
        context.run(log_failure, outcome, task, queue, error)
        return
    extra = {
        "job_id": outcome.id,
        "job_task": task,
        "job_queue": queue,
        "job_attempt": outcome.attempts,
    }
    if outcome.state == "dead":
        text = outcome.error if error is None else get_first_line(outcome.error)
        log.error("job %d (%s) is dead: %s", outcome.id, task, text, exc_info=error, extra=extra)
    else:
        log.warning(
            "job %d (%s) %s, and runs again in %.1f s: %s",
            outcome.id,
            task,
            "was not started" if outcome.is_undecodable else f"failed attempt {outcome.attempts}",
            outcome.delay,
            get_first_line(outcome.error),
            extra=extra,
        )
