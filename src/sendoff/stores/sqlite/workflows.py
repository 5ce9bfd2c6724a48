"""The SQLite operations of workflows."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, override

from msgspec import json
from msgspec.structs import asdict

from sendoff.core.job import InsertBatch, InsertResult
from sendoff.core.workflows import (
    Checkpoint,
    CheckpointResponse,
    ChildInsert,
    ChildPage,
    SignalRecord,
    SignalTarget,
    WorkflowClaim,
    WorkflowSnapshot,
    WorkflowStatus,
)
from sendoff.runtime.operations import BlockingCall, Operation, run_operation
from sendoff.stores.sqlite import workflow_children, workflow_events
from sendoff.stores.sqlite.application_transactions import ApplicationTransactions
from sendoff.stores.sqlite.session import Session, SessionProvider
from sendoff.stores.sqlite.sql import SQL
from sendoff.stores.transactions import Query, TransactionAdapter
from sendoff.stores.workflows import WorkflowStore

_decode_snapshot = json.Decoder(WorkflowSnapshot).decode


class SqliteWorkflowStore(WorkflowStore):
    """Runs each operation on the store's `reader` or `writer`, or in one of `transactions`."""

    def __init__(
        self,
        reader: SessionProvider,
        writer: SessionProvider,
        transactions: ApplicationTransactions,
        clock: Callable[[], float],
    ) -> None:
        self.reader = reader
        self.writer = writer
        self.transactions = transactions
        self.clock = clock

    @override
    def write_checkpoints(
        self, starts: Sequence[WorkflowClaim], checkpoints: Sequence[Checkpoint]
    ) -> CheckpointResponse:
        def write(session: Session) -> CheckpointResponse:
            now = self.clock()
            rejected_indexes = [
                index
                for index, checkpoint in enumerate(checkpoints)
                if not run_operation(_store_checkpoint(session.adapter, checkpoint, now))
            ]
            snapshots = [_start_workflow(session, claim) for claim in starts]
            return CheckpointResponse(now, snapshots, rejected_indexes)

        return self.writer.write(write)

    @override
    def write_checkpoint_in_transaction(
        self, transaction: TransactionAdapter, checkpoint: Checkpoint
    ) -> Operation[bool]:
        write = _store_checkpoint(transaction, checkpoint, self.clock())
        return self.transactions.run_writes(transaction, write, self.clock)

    @override
    def is_step_done(self, workflow_id: int, key: str) -> bool:
        return bool(self._read_value("is_step_done", workflow_id=workflow_id, key=key))

    @override
    def insert_children(
        self, request: ChildInsert, batches: Sequence[InsertBatch]
    ) -> list[InsertResult] | None:
        def write(session: Session) -> list[InsertResult] | None:
            now = self.clock()
            if not run_operation(_store_checkpoint(session.adapter, request.checkpoint, now)):
                return None
            return workflow_children.insert_chunk(
                session,
                batches,
                now,
                request.first_index,
                request.task_runs,
                request.replaced_indexes,
            )

        return self.writer.write(write)

    @override
    def read_children(self, step_id: int, start_index: int, limit: int) -> ChildPage | None:
        return self.reader.read(
            lambda session: workflow_children.read_children(session, step_id, start_index, limit)
        )

    @override
    def find_signal_target(
        self, transaction: TransactionAdapter | None, workflow_id: int, name: str
    ) -> Operation[SignalTarget | None]:
        parameters = {"workflow_id": workflow_id, "name": name}
        if transaction is None:
            read = partial(self._read_value, "find_signal_target", **parameters)
            response = yield BlockingCall(read)
        else:
            read_locked = _read_with_write_lock(transaction, "find_signal_target", parameters)
            response = yield from self.transactions.run_writes(transaction, read_locked, self.clock)
        target: SignalTarget | None = json.decode(response, type=SignalTarget | None)
        return target

    @override
    def insert_signal(
        self, transaction: TransactionAdapter | None, workflow_id: int, name: str, value: str
    ) -> Operation[None]:
        def insert(adapter: TransactionAdapter) -> Operation[None]:
            signal = {"workflow_id": workflow_id, "name": name, "value": value}
            yield Query(adapter, SQL["insert_signal"], signal | {"now": self.clock()})

        if transaction is None:
            yield BlockingCall(
                lambda: self.writer.write(lambda session: run_operation(insert(session.adapter)))
            )
        else:
            yield from self.transactions.run_writes(transaction, insert(transaction), self.clock)

    @override
    def read_signal(self, workflow_id: int, name: str, after_id: int) -> SignalRecord | None:
        response = self._read_value(
            "read_signal", workflow_id=workflow_id, name=name, after_id=after_id
        )
        return json.decode(response, type=SignalRecord) if response else None

    @override
    def reject_signal(self, signal_id: int, error: str) -> None:
        self.writer.write(
            lambda session: session.execute("reject_signal", signal_id=signal_id, error=error)
        )

    @override
    def read_status(
        self, workflow_id: int, *, after: int = 0, limit: int, result_length: int
    ) -> WorkflowStatus | None:
        response = self._read_value(
            "read_workflow_status",
            workflow_id=workflow_id,
            after=after,
            limit=limit,
            result_length=result_length,
        )
        return json.decode(response, type=WorkflowStatus) if response else None

    @override
    def process_events(self) -> bool:
        return self.writer.write(
            lambda session: workflow_events.process_events(session, self.clock())
        )

    def _read_value(self, statement_name: str, /, **parameters: object) -> Any:
        return self.reader.run(lambda session: session.execute(statement_name, **parameters))


def _read_with_write_lock(
    adapter: TransactionAdapter, statement_name: str, parameters: dict[str, object]
) -> Operation[Any]:
    # A transaction that has read cannot wait for the write lock, which the signal's insert needs.
    yield Query(adapter, SQL["acquire_write_lock"], {})
    return (yield Query(adapter, SQL[statement_name], parameters))


def _store_checkpoint(
    adapter: TransactionAdapter, checkpoint: Checkpoint, now: float
) -> Operation[bool]:
    """Store `checkpoint`, or return False if it is rejected."""
    parameters = asdict(checkpoint)
    parameters["now"] = now
    if (yield Query(adapter, SQL["store_checkpoint"], parameters)) is None:
        return False
    if checkpoint.signal_id is not None:
        yield Query(adapter, SQL["delete_signal"], parameters)
    if checkpoint.kind == "compensation":
        yield Query(adapter, SQL["mark_workflow_compensable"], parameters)
    if checkpoint.resets_crashes:
        yield Query(adapter, SQL["reset_workflow_crashes"], parameters)
    return True


def _start_workflow(session: Session, claim: WorkflowClaim) -> WorkflowSnapshot | None:
    if session.execute("start_workflow", **asdict(claim)) is None:
        return None
    response = session.execute("read_workflow_snapshot", workflow_id=claim.workflow_id)
    snapshot = _decode_snapshot(response)
    if snapshot.steps:
        session.execute("clear_workflow_root", workflow_id=claim.workflow_id)
    return snapshot
