"""Buffers the progress that handlers report, so that a call costs no round trip."""

from collections.abc import Sequence
from time import monotonic
from typing import TYPE_CHECKING

from sendoff.core.claim import AckBatch
from sendoff.core.progress import ProgressUpdate, encode_progress
from sendoff.core.text import mask_secrets
from sendoff.stores.lifecycle import LifecycleStore

if TYPE_CHECKING:
    from sendoff.worker.attempt import Attempt

MIN_WRITE_INTERVAL = 0.25


class ProgressBuffer:
    """Each job's latest unstored progress. Any thread writes `reports`, and one thread flushes."""

    def __init__(self, store: LifecycleStore, worker_id: int) -> None:
        # By job id: its attempt, and the arguments of `set_progress`.
        self.reports: dict[int, tuple[Attempt, float, float | None, str | None]] = {}
        self._store = store
        self._worker_id = worker_id
        self._next_write_at = 0.0

    def flush(self, ack_batches: Sequence[AckBatch]) -> None:
        """Store the reports if they are due, or if `ack_batches` end a claim on a retained job."""
        for batch in ack_batches:
            for job_id in batch.finished_ids:
                self.reports.pop(job_id, None)
        is_due = monotonic() >= self._next_write_at
        if not is_due and not any(batch.outcomes or batch.released_ids for batch in ack_batches):
            return
        reports = {job_id: self.reports.pop(job_id) for job_id in self.reports.copy()}
        updates = [
            ProgressUpdate(
                member.job.id,
                member.claim.claim_token,
                encode_progress(
                    completed, total, message and mask_secrets(message, attempt.list_secrets())
                ),
                member.is_completed,
            )
            for attempt, completed, total, message in reports.values()
            for member in attempt.all_attempts
        ]
        if not updates:
            return
        try:
            self._store.write_progress(self._worker_id, updates)
        except BaseException:
            for job_id, report in reports.items():
                self.reports.setdefault(job_id, report)
            raise
        self._next_write_at = monotonic() + MIN_WRITE_INTERVAL
