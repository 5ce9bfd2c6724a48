"""The store role that records progress, and makes jobs due or cancels them on request."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Literal, Protocol

from sendoff.core.job import JobFilter
from sendoff.core.progress import ProgressUpdate
from sendoff.runtime.operations import Operation
from sendoff.stores.transactions import TransactionAdapter

type JobAction = Literal["run_now", "cancel"]


class LifecycleStore(Protocol):
    """Changes stored jobs on behalf of their handlers and of operators."""

    @abstractmethod
    def write_progress(self, worker_id: int, updates: Sequence[ProgressUpdate]) -> None:
        """Apply `updates`, except to jobs that `worker_id` has lost or that are locked."""

    @abstractmethod
    def run_jobs_now(self, job_filter: JobFilter) -> list[int]:
        """Make the scheduled jobs that match `job_filter` due, and return their ids."""

    @abstractmethod
    def change_jobs_in_transaction(
        self, transaction: TransactionAdapter, action: JobAction, job_filter: JobFilter
    ) -> Operation[list[int]]:
        """Apply `action` to the matching jobs in `transaction`, and return their ids.

        "cancel" deletes unclaimed jobs, requests the interruption of claimed ones, and skips the
        waiting messages of reserved queues, which may be being sent.
        """
