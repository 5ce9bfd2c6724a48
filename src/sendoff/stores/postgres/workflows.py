"""The PostgreSQL operations of workflows, through workflow_steps.sql and workflow_events.sql."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol, override

from msgspec import json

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
from sendoff.runtime.operations import BlockingCall, Operation
from sendoff.stores.postgres.insert_request import InsertRequest
from sendoff.stores.transactions import TransactionAdapter
from sendoff.stores.workflows import WorkflowStore

_decode_checkpoint_response = json.Decoder(CheckpointResponse).decode


class _FunctionCaller(Protocol):
    """Calls a SQL function in its own commit."""

    def __call__(self, name: str, request: object = None, payloads: str = "") -> bytes: ...


class PostgresWorkflowStore(WorkflowStore):
    """Sends each operation to the SQL function of the same name."""

    def __init__(
        self,
        call_function: _FunctionCaller,
        call_in_transaction: Callable[[TransactionAdapter, str, object], Operation[str]],
    ) -> None:
        self._call_function = call_function
        self._call_in_transaction = call_in_transaction

    @override
    def write_checkpoints(
        self, starts: Sequence[WorkflowClaim], checkpoints: Sequence[Checkpoint]
    ) -> CheckpointResponse:
        # Separate documents, so that the server parses the checkpoints only once.
        response = self._call_function(
            "write_checkpoints", checkpoints, json.encode(starts).decode()
        )
        return _decode_checkpoint_response(response)

    @override
    def write_checkpoint_in_transaction(
        self, transaction: TransactionAdapter, checkpoint: Checkpoint
    ) -> Operation[bool]:
        response = yield from self._call_in_transaction(
            transaction, "store_checkpoints", [checkpoint]
        )
        return not json.decode(response)

    @override
    def is_step_done(self, workflow_id: int, key: str) -> bool:
        request = {"workflow_id": workflow_id, "key": key}
        return self._call_function("is_step_done", request) == b"true"

    @override
    def insert_children(
        self, request: ChildInsert, batches: Sequence[InsertBatch]
    ) -> list[InsertResult] | None:
        jobs = InsertRequest(batches)
        fields = {"insert": request, "batches": jobs.batches}
        response = self._call_function("insert_children", fields, jobs.payloads)
        results: list[InsertResult] | None = json.decode(response, type=list[InsertResult] | None)
        return jobs.split_results(results)

    @override
    def read_children(self, step_id: int, start_index: int, limit: int) -> ChildPage | None:
        request = {"step_id": step_id, "start_index": start_index, "limit": limit}
        response = self._call_function("read_children", request)
        return None if response == b"null" else json.decode(response, type=ChildPage)

    @override
    def find_signal_target(
        self, transaction: TransactionAdapter | None, workflow_id: int, name: str
    ) -> Operation[SignalTarget | None]:
        request = {"workflow_id": workflow_id, "name": name}
        response = yield from self._call_in_optional_transaction(
            transaction, "find_signal_target", request
        )
        target: SignalTarget | None = json.decode(response, type=SignalTarget | None)
        return target

    @override
    def insert_signal(
        self, transaction: TransactionAdapter | None, workflow_id: int, name: str, value: str
    ) -> Operation[None]:
        request = {"workflow_id": workflow_id, "name": name, "value": value}
        yield from self._call_in_optional_transaction(transaction, "insert_signal", request)

    @override
    def read_signal(self, workflow_id: int, name: str, after_id: int) -> SignalRecord | None:
        request = {"workflow_id": workflow_id, "name": name, "after_id": after_id}
        response = self._call_function("read_signal", request)
        return None if response == b"null" else json.decode(response, type=SignalRecord)

    @override
    def reject_signal(self, signal_id: int, error: str) -> None:
        self._call_function("reject_signal", {"id": signal_id, "error": error})

    @override
    def read_status(
        self, workflow_id: int, *, after: int = 0, limit: int, result_length: int
    ) -> WorkflowStatus | None:
        request = {"id": workflow_id, "after": after, "limit": limit, "length": result_length}
        response = self._call_function("read_workflow_status", request)
        return None if response == b"null" else json.decode(response, type=WorkflowStatus)

    @override
    def process_events(self) -> bool:
        return self._call_function("run_workflow_maintenance") == b"true"

    def _call_in_optional_transaction(
        self, transaction: TransactionAdapter | None, name: str, request: object
    ) -> Operation[str | bytes]:
        """Call a SQL function in `transaction`, or in its own commit if that is None."""
        if transaction:
            return (yield from self._call_in_transaction(transaction, name, request))
        response: bytes = yield BlockingCall(partial(self._call_function, name, request))
        return response
