"""The PostgreSQL operations of a worker: claims, acknowledgements, heartbeats and maintenance."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import override

from msgspec import Struct, json, to_builtins

from sendoff.core.claim import (
    MAX_CLAIM_BYTES,
    AckAndClaimRequest,
    AckAndClaimResult,
    AckBatch,
    ClaimedJob,
    ClaimResult,
    Deregistration,
    DiscoveredQueues,
    MaintenanceResult,
    WorkerRecord,
)
from sendoff.core.job import MAX_FAILURE_COUNT
from sendoff.core.outcome import CRASHES_BEFORE_ISOLATION, EXPIRED_ERROR
from sendoff.core.partitions import MAX_SKIPPED_PARTITIONS, SCAN_RESUME_DELAY
from sendoff.runtime.operations import Operation
from sendoff.stores.postgres.base import HEARTBEAT_TIMEOUT, PostgresStoreBase
from sendoff.stores.postgres.connections import ConnectionSource
from sendoff.stores.postgres.cursors import ClaimCursor, ClaimCursorSet
from sendoff.stores.postgres.debounce import get_merge_limits
from sendoff.stores.postgres.key_runs import KeyRun, KeyRunCache
from sendoff.stores.postgres.large_payloads import extract_payloads, restore_payloads
from sendoff.stores.postgres.listener import run_listener
from sendoff.stores.protocol import MAINTENANCE_BATCH_SIZE
from sendoff.stores.transactions import TransactionAdapter


class _ClaimResponse(ClaimResult):
    """A `ClaimResult` with the positions that its scan reached, and the scan's duration."""

    cursors: list[ClaimCursor] = []  # noqa: RUF012
    scan_duration: float = 0
    # Whether it left heads of order keys ready. They keep their due times, so may precede a cursor.
    has_new_heads: bool = False
    # The leased jobs, which precede `jobs`, and the runs of ids that the server read for them.
    successors: list[ClaimedJob] = []  # noqa: RUF012
    runs: list[list[int]] = []  # noqa: RUF012


class _AckAndClaimResponse(Struct):
    """The decoded result of a call that acknowledges jobs and claims others."""

    claim_results: list[_ClaimResponse]
    stored_ids: list[int]
    locked_ids: list[int]
    has_pending_group_keys: bool
    has_debounce_wakeups: bool
    now: float


class PostgresConsumer(PostgresStoreBase):
    """Implements `JobConsumer`, `JobNotifier`, `WorkerRegistry` and `Maintenance`."""

    overlaps_round_trips = True

    def __init__(self, connections: ConnectionSource) -> None:
        super().__init__(connections)
        # By queue, and by whether the claims are for isolated jobs.
        self._cursors: defaultdict[tuple[str, bool], ClaimCursorSet] = defaultdict(ClaimCursorSet)
        # By worker id.
        self._key_runs: defaultdict[int, KeyRunCache] = defaultdict(KeyRunCache)

    @override
    def ack_and_claim(self, request: AckAndClaimRequest) -> AckAndClaimResult:
        now = time.monotonic()
        for ack_batch in request.ack_batches:
            if ack_batch.released_ids:
                self._cursors[ack_batch.queue, False].request_full_scan(now)
        fields = to_builtins(request)
        fields |= {"max_failure_count": MAX_FAILURE_COUNT, "max_claim_bytes": MAX_CLAIM_BYTES}
        fields |= get_merge_limits()
        claims = fields["claim_requests"]
        cursor_sets = [self._cursors[claim["queue"], claim["isolated"]] for claim in claims]
        for claim, cursor_set in zip(claims, cursor_sets, strict=True):
            claim["cursors"] = [] if request.full_scan else cursor_set.get_cursors(now)
            claim["max_skipped_partitions"] = None if request.full_scan else MAX_SKIPPED_PARTITIONS
            claim["scan_resume_delay"] = SCAN_RESUME_DELAY
        key_runs = self._key_runs[request.worker_id]
        advanced_runs: dict[int, KeyRun] = {}
        # An isolated claim could promote a freed key's next job before that key is leased.
        isolated_queues = {claim["queue"] for claim in claims if claim["isolated"]}
        leasable_queues = {claim["queue"] for claim in claims} - isolated_queues
        for ack_batch, batch_fields in zip(request.ack_batches, fields["ack_batches"], strict=True):
            successor_ids = key_runs.advance_runs(ack_batch, advanced_runs)
            if ack_batch.queue in leasable_queues:
                batch_fields["successor_ids"] = successor_ids

        rows = filter(None, (batch_fields["history"] for batch_fields in fields["ack_batches"]))
        history_lines = "\n".join([row.pop("records") for row in rows])
        text, payloads = extract_payloads(
            self._call_function("ack_and_claim", fields, history_lines)
        )
        response = json.decode(text, type=_AckAndClaimResponse)
        results = response.claim_results
        for claim, cursor_set, result in zip(claims, cursor_sets, results, strict=True):
            if not claim["skips_ready_jobs"]:
                if not claim["cursors"]:
                    cursor_set.record_full_scan(now, result.scan_duration)
                is_exhausted = not result.has_more or not result.jobs
                cursor_set.advance_cursors(result.cursors, is_exhausted=is_exhausted)
            if result.has_new_heads:
                cursor_set.request_full_scan(time.monotonic())
            if result.successors:
                key_runs.record_claim(
                    claim["claim_token"], result.successors, result.runs, advanced_runs
                )
                result.jobs, result.has_successors = result.successors + result.jobs, True
        restore_payloads((result.jobs for result in results), payloads)
        if response.has_pending_group_keys or response.has_debounce_wakeups:
            self.notify_listeners()
        return AckAndClaimResult(
            list(results), response.stored_ids, response.locked_ids, now=response.now
        )

    @override
    def complete_in_transaction(
        self, transaction: TransactionAdapter, worker_id: int, ack_batch: AckBatch
    ) -> Operation[bool]:
        request = {"worker_id": worker_id, "ack_batch": ack_batch}
        response = yield from self._call_in_transaction(transaction, "complete_jobs", request)
        return response == "true"

    @override
    def list_active_queues(self, due_within: float) -> list[str]:
        response = self._call_function("list_active_queues", {"due_within": due_within})
        return json.decode(response, type=list[str])

    @override
    def discover_queues(self, tasks: Sequence[str], app: str | None = None) -> DiscoveredQueues:
        response = self._call_function("discover_queues", {"tasks": tasks, "app": app})
        return json.decode(response, type=DiscoveredQueues)

    @override
    def listen_for_jobs(self, wake: Callable[[], None], stopped: threading.Event) -> None:
        run_listener(self.connections, wake, stopped, partial(setattr, self, "is_listening"))

    @override
    def register_worker(self, worker_id: int, name: str) -> None:
        self._call_function("register_worker", {"worker_id": worker_id, "name": name})

    @override
    def send_heartbeat(self, worker_ids: Sequence[int]) -> list[WorkerRecord]:
        response = self._call_function("send_heartbeat", worker_ids, timeout=HEARTBEAT_TIMEOUT)
        return json.decode(response, type=list[WorkerRecord])

    @override
    def list_workers(self) -> list[WorkerRecord]:
        return json.decode(self._call_function("list_workers"), type=list[WorkerRecord])

    @override
    def deregister_worker(self, deregistration: Deregistration) -> bool:
        self._key_runs.pop(deregistration.worker_id, None)
        request = to_builtins(deregistration)
        request["crashes_before_isolation"] = CRASHES_BEFORE_ISOLATION
        return self._call_function("deregister_worker", request) == b"true"

    @override
    def run_maintenance(self, *, full_scan: bool) -> MaintenanceResult:
        if full_scan:
            self._repair_sequences()
        request = {
            "full_scan": full_scan,
            "batch_size": MAINTENANCE_BATCH_SIZE,
            "crashes_before_isolation": CRASHES_BEFORE_ISOLATION,
            "expired_error": EXPIRED_ERROR,
            "max_failure_count": MAX_FAILURE_COUNT,
            **get_merge_limits(),
        }
        return json.decode(self._call_function("run_maintenance", request), type=MaintenanceResult)

    @override
    def find_unreferenced_prefixes(self, prefixes: Sequence[str]) -> list[str]:
        response = self._call_function("find_unreferenced_prefixes", prefixes)
        return json.decode(response, type=list[str])

    @override
    def pop_unreferenced_prefixes(self) -> list[str]:
        request = {"batch_size": MAINTENANCE_BATCH_SIZE}
        return json.decode(
            self._call_function("pop_unreferenced_prefixes", request), type=list[str]
        )
