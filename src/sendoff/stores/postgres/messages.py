"""The PostgreSQL operations of the bus: messages, leases and metadata."""

from collections.abc import Callable, Mapping, Sequence
from typing import override

from msgspec import json, to_builtins
from msgspec.structs import asdict

from sendoff.core.claim import MAX_CLAIM_BYTES
from sendoff.core.history import HistoryRow
from sendoff.core.job import MAX_FAILURE_COUNT
from sendoff.core.message import OVERFLOW_PREFIX
from sendoff.core.message_move import (
    DeadLetter,
    FinalState,
    InsertMessagesRequest,
    LeaseRequest,
    MessageBatch,
    MetadataSection,
    MoveMessagesRequest,
    MoveResult,
    PeekRequest,
    SubscriptionUpdate,
)
from sendoff.stores.postgres.base import ADMIN_TIMEOUT, PostgresStoreBase
from sendoff.stores.postgres.insert_request import InsertRequest
from sendoff.stores.protocol import MAINTENANCE_BATCH_SIZE
from sendoff.stores.roles import MAX_KEY

_decode_move_result: Callable[[bytes], MoveResult] = json.Decoder(MoveResult).decode


class PostgresMessageStore(PostgresStoreBase):
    """Implements `MessageStore`, `LeaseStore` and `SubscriptionStore`."""

    @override
    def peek_messages(self, request: PeekRequest) -> MessageBatch:
        return self._read_messages("peek_messages", request)

    @override
    def lease_messages(self, request: LeaseRequest) -> MessageBatch:
        return self._read_messages("lease_messages", request)

    @override
    def count_delivery_attempt(self, job_id: int) -> int:
        return int(self._call_function("count_delivery_attempt", {"job_id": job_id}))

    @override
    def ack_messages(
        self,
        queue: str,
        deleted_ids: Sequence[int],
        final_states: Sequence[FinalState] = (),
        history: HistoryRow | None = None,
    ) -> None:
        request = {
            "queue": queue,
            "deleted_ids": deleted_ids,
            "final_states": final_states,
            "history": history,
            "max_failure_count": MAX_FAILURE_COUNT,
        }
        self._call_function("ack_messages", request)

    @override
    def move_messages(self, request: MoveMessagesRequest) -> MoveResult:
        return self._write_messages("move_messages", request, max_failure_count=MAX_FAILURE_COUNT)

    @override
    def insert_messages(self, request: InsertMessagesRequest) -> MoveResult:
        return self._write_messages(
            "insert_messages", request, prune_batch_size=MAINTENANCE_BATCH_SIZE
        )

    @override
    def dead_letter_message(self, request: DeadLetter) -> None:
        fields = to_builtins(request) | {"max_failure_count": MAX_FAILURE_COUNT}
        self._call_function("dead_letter_message", fields)

    @override
    def defer_messages(self, queue: str, order_keys: Mapping[int, str]) -> None:
        self._call_function("defer_messages", {"queue": queue, "order_keys": order_keys})

    @override
    def find_dedup_keys(self, scope: str, keys: Sequence[str]) -> set[str]:
        response = self._call_function("find_dedup_keys", {"scope": scope, "keys": keys})
        return json.decode(response, type=set[str])

    @override
    def acquire_lease(self, name: str, holder_id: int, duration: float) -> bool:
        request = {"name": name, "holder_id": holder_id, "duration": duration}
        return self._call_function("acquire_lease", request) == b"true"

    @override
    def release_lease(self, name: str, holder_id: int) -> None:
        self._call_function("release_lease", {"name": name, "holder_id": holder_id})

    @override
    def read_entries(self, section: str, start: str = "", stop: str = MAX_KEY) -> MetadataSection:
        request = {"section": section, "start": start, "stop": stop}
        return json.decode(self._call_function("read_entries", request), type=MetadataSection)

    @override
    def get_revision(self, section: str) -> int:
        return int(self._call_function("get_revision", {"section": section}))

    @override
    def write_entries(
        self, section: str, entries: Mapping[str, str | None], expected_revision: int | None = None
    ) -> bool:
        request = {"section": section, "entries": entries, "expected_revision": expected_revision}
        return self._call_function("write_entries", request) == b"true"

    @override
    def update_subscriptions(self, update: SubscriptionUpdate) -> None:
        self._call_function("update_subscriptions", update, timeout=ADMIN_TIMEOUT)

    def _read_messages(self, function: str, request: PeekRequest | LeaseRequest) -> MessageBatch:
        fields = to_builtins(request)
        fields |= {"max_bytes": MAX_CLAIM_BYTES, "overflow_prefix": OVERFLOW_PREFIX}
        return json.decode(self._call_function(function, fields), type=MessageBatch)

    def _write_messages(
        self, function: str, request: MoveMessagesRequest | InsertMessagesRequest, **limits: int
    ) -> MoveResult:
        insert = InsertRequest(request.batches)
        fields = asdict(request) | limits | {"batches": insert.batches or None}
        response = self._call_function(function, fields, insert.payloads)
        return insert.split_results(_decode_move_result(response))
