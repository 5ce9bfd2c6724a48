"""Stores progress and changes jobs on PostgreSQL, through lifecycle.sql."""

from collections.abc import Sequence
from typing import override

from msgspec import json

from sendoff.core.job import JobFilter
from sendoff.core.progress import ProgressUpdate
from sendoff.runtime.operations import Operation
from sendoff.stores.lifecycle import JobAction
from sendoff.stores.postgres.base import ADMIN_TIMEOUT, PostgresStoreBase
from sendoff.stores.transactions import TransactionAdapter


class PostgresLifecycle(PostgresStoreBase):
    """Implements `LifecycleStore`."""

    @override
    def write_progress(self, worker_id: int, updates: Sequence[ProgressUpdate]) -> None:
        self._call_function("write_progress", {"worker_id": worker_id, "updates": updates})

    @override
    def run_jobs_now(self, job_filter: JobFilter) -> list[int]:
        request = {"action": "run_now", "job_filter": job_filter}
        response = self._call_function("change_jobs", request, timeout=ADMIN_TIMEOUT)
        return json.decode(response, type=list[int])

    @override
    def change_jobs_in_transaction(
        self, transaction: TransactionAdapter, action: JobAction, job_filter: JobFilter
    ) -> Operation[list[int]]:
        request = {"action": action, "job_filter": job_filter}
        response = yield from self._call_in_transaction(transaction, "change_jobs", request)
        return json.decode(response, type=list[int])
