"""The PostgreSQL operations of debounce, through debounce.sql."""

from typing import override

from msgspec import json

from sendoff.core import debounce
from sendoff.core.debounce import DebounceGroup
from sendoff.stores.postgres.base import PostgresStoreBase


class PostgresDebounce(PostgresStoreBase):
    """Implements `DebounceStore`."""

    @override
    def merge_debounced_jobs(self) -> bool:
        return self._call_function("merge_debounced_jobs", get_merge_limits()) == b"true"

    @override
    def resolve_debounced_job(self, job_id: int) -> DebounceGroup:
        response = self._call_function("resolve_debounced_job", {"job_id": job_id})
        return json.decode(response, type=DebounceGroup)


def get_merge_limits() -> dict[str, int]:
    """Return the request fields that `sendoff.merge_debounced_jobs` reads."""
    return {
        "merge_batch_size": debounce.MERGE_BATCH_SIZE,
        "max_reference_count": debounce.MAX_REFERENCE_COUNT,
    }
