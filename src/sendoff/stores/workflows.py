"""The interface through which a store reads and writes workflows. See core/workflows.py."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from sendoff.core.job import InsertBatch, InsertResult
from sendoff.core.workflows import (
    Checkpoint,
    CheckpointResponse,
    ChildInsert,
    ChildPage,
    SignalRecord,
    SignalTarget,
    WorkflowClaim,
    WorkflowStatus,
)
from sendoff.runtime.operations import Operation
from sendoff.stores.transactions import TransactionAdapter


class WorkflowStore(ABC):
    """Stores the steps, children and signals of workflows. It is a store's `workflows`."""

    @abstractmethod
    def write_checkpoints(
        self, starts: Sequence[WorkflowClaim], checkpoints: Sequence[Checkpoint]
    ) -> CheckpointResponse:
        """Mark the workflows in `starts` as started, and store `checkpoints`, in one commit."""

    @abstractmethod
    def write_checkpoint_in_transaction(
        self, transaction: TransactionAdapter, checkpoint: Checkpoint
    ) -> Operation[bool]:
        """Store `checkpoint` in the application's `transaction`. Returns False if rejected."""

    @abstractmethod
    def is_step_done(self, workflow_id: int, key: str) -> bool:
        """Return whether a checkpoint that finishes the step has committed."""

    @abstractmethod
    def insert_children(
        self, request: ChildInsert, batches: Sequence[InsertBatch]
    ) -> list[InsertResult] | None:
        """Insert `batches` regardless of capacity. Returns None if the checkpoint is rejected."""

    @abstractmethod
    def read_children(self, step_id: int, start_index: int, limit: int) -> ChildPage | None:
        """Return from 1 to `limit` children from `start_index`, or None if the step is deleted."""

    @abstractmethod
    def find_signal_target(
        self, transaction: TransactionAdapter | None, workflow_id: int, name: str
    ) -> Operation[SignalTarget | None]:
        """Return the job `workflow_id`, or None if it is done or is not stored."""

    @abstractmethod
    def insert_signal(
        self, transaction: TransactionAdapter | None, workflow_id: int, name: str, value: str
    ) -> Operation[None]:
        """Store a signal, in `transaction` or else in its own commit."""

    @abstractmethod
    def read_signal(self, workflow_id: int, name: str, after_id: int) -> SignalRecord | None:
        """Return the oldest signal of `name` whose id is above `after_id`."""

    @abstractmethod
    def reject_signal(self, signal_id: int, error: str) -> None:
        """Record why a signal was not consumed. It stays stored, and causes no further wakeup."""

    @abstractmethod
    def read_status(
        self, workflow_id: int, *, after: int = 0, limit: int, result_length: int
    ) -> WorkflowStatus | None:
        """Return `limit` steps with positions above `after`, or None if the job is not stored.

        Results and signal values are truncated to `result_length` characters.
        """

    @abstractmethod
    def process_events(self) -> bool:
        """Process one batch of events, as claims and maintenance do. Returns if more remain."""
