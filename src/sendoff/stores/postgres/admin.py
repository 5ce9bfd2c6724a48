"""The PostgreSQL operations of an operator: listing, counting, retrying and cancelling jobs."""

from collections.abc import Sequence
from contextlib import closing
from functools import cached_property
from typing import override

from msgspec import json, to_builtins

from sendoff.core.cancellation import REQUEST_RETENTION, CancellationRequest, CancellationResponse
from sendoff.core.job import PREVIEW_LENGTH, JobFilter, JobRecord
from sendoff.core.queue import QueueConfig
from sendoff.core.stats import EXACT_COUNT_LIMIT, DatabaseHealth, StoreStats, UndecodableJobs
from sendoff.stores.postgres.base import ADMIN_TIMEOUT, PostgresStoreBase
from sendoff.stores.postgres.listener import supports_listen


class PostgresAdmin(PostgresStoreBase):
    """Implements `JobAdmin` and `CancellationStore`."""

    @override
    def upsert_queue(self, queue: str, config: QueueConfig) -> None:
        self._call_admin_function("upsert_queue", {"name": queue, **config})

    @override
    def delete_queue(self, queue: str) -> bool:
        return self._call_admin_function("delete_queue", {"name": queue}) == b"true"

    @override
    def list_jobs(self, job_filter: JobFilter) -> list[JobRecord]:
        request = to_builtins(job_filter) | {"preview_length": PREVIEW_LENGTH}
        return json.decode(self._call_admin_function("list_jobs", request), type=list[JobRecord])

    @override
    def get_stats(self, exact_up_to: int = EXACT_COUNT_LIMIT) -> StoreStats:
        response = self._call_admin_function("get_stats", {"exact_up_to": exact_up_to})
        return json.decode(response, type=StoreStats)

    @override
    def get_health(self) -> DatabaseHealth:
        health = json.decode(self._call_admin_function("get_health", None), type=DatabaseHealth)
        health.pooled = self.connections.is_pooled and not self._is_pooler_in_session_mode
        return health

    @override
    def retry_jobs(self, job_filter: JobFilter) -> list[int]:
        return json.decode(self._call_admin_function("retry_jobs", job_filter), type=list[int])

    @override
    def delete_jobs(self, job_filter: JobFilter) -> list[int]:
        return json.decode(self._call_admin_function("delete_jobs", job_filter), type=list[int])

    @override
    def count_undecodable_jobs(self, due_within: float) -> list[UndecodableJobs]:
        response = self._call_admin_function("count_undecodable_jobs", {"due_within": due_within})
        return json.decode(response, type=list[UndecodableJobs])

    @override
    def request_cancellation(
        self, request_id: int, job_ids: Sequence[int], interrupts: bool = False
    ) -> None:
        request = {"request_id": request_id, "job_ids": job_ids, "retention": REQUEST_RETENTION}
        self._call_function("request_cancellation", request | {"interrupts": interrupts})

    @override
    def list_cancellation_requests(self, worker_id: int | None = None) -> list[CancellationRequest]:
        response = self._call_function("list_cancellation_requests", {"worker_id": worker_id})
        return json.decode(response, type=list[CancellationRequest])

    @override
    def respond_to_cancellation(self, response: CancellationResponse) -> None:
        self._call_function("respond_to_cancellation", response)

    @override
    def close_cancellation(self, request_id: int) -> int:
        return int(self._call_function("close_cancellation", {"request_id": request_id}))

    def _call_admin_function(self, name: str, request: object) -> bytes:
        return self._call_function(name, request, timeout=ADMIN_TIMEOUT)

    @cached_property
    def _is_pooler_in_session_mode(self) -> bool:
        with closing(self.connections.connect()) as connection:
            return supports_listen(connection, self.connections)
