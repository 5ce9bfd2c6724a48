"""Encodes batches of new jobs as the arguments of `sendoff.insert_jobs`.

The server's cost for each batch is several times its cost for each job. Consecutive small batches
that differ only in `PER_JOB_FIELDS` are therefore sent as one, with an array for each such field.
"""

from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any

from msgspec import to_builtins

from sendoff.core.admission import SINGLE_INSERT_FIELDS
from sendoff.core.job import InsertBatch, InsertResult, JobAttributes

# The SQL type `job_columns` has an array for each of these.
PER_JOB_FIELDS = (
    "priority",
    "order_key",
    "partition_key",
    "delay",
    "at",
    "expires_in",
    "expires_at",
    "headers",
    "context",
)
# Repeating the fields of a larger batch for each job costs more than sending it separately.
MAX_COMBINED_BATCH_SIZE = 8

# The members of a request that `sendoff.insert_job_with_options` reads.
_SINGLE_JOB_MEMBERS = SINGLE_INSERT_FIELDS | {"job_count"}

_get_shared_fields = attrgetter(
    *(field for field in JobAttributes.__struct_fields__ if field not in PER_JOB_FIELDS)
)


class InsertRequest:
    """`batches` as values of the SQL type `insert_batch`, and their `payloads` with separators."""

    def __init__(self, batches: Sequence[InsertBatch]) -> None:
        self._groups = [list(group) for _, group in groupby(batches, _get_group_key)]
        self.batches = [_describe_group(group) for group in self._groups]
        self.payloads = "\x1d".join(
            [
                "\x1e".join(["\x1e".join(batch.payloads) for batch in group])
                for group in self._groups
            ]
        )

    @property
    def function_name(self) -> str:
        """The cheapest SQL function that accepts this request."""
        first, *others = self.batches
        if not others and first["job_count"] == 1 and first.keys() <= _SINGLE_JOB_MEMBERS:
            return "insert_job_with_options"
        return "insert_jobs"

    def split_results[T](self, response: list[InsertResult] | T) -> list[InsertResult] | T:
        """Return a result for each original batch, or `response` if it is a refusal."""
        if not isinstance(response, list):
            return response
        results = []
        for group, result in zip(self._groups, response, strict=True):
            if len(group) == 1:
                results.append(result)
                continue
            job_ids, stop = result.ids, 0
            for batch in group:
                start, stop = stop, stop + len(batch.payloads)
                results.append(InsertResult(job_ids[start:stop]))
        return results


def _get_group_key(batch: InsertBatch) -> object:
    if batch.attributes.idempotency_key or len(batch.payloads) > MAX_COMBINED_BATCH_SIZE:
        return object()
    return _get_shared_fields(batch.attributes)


def _describe_group(group: list[InsertBatch]) -> dict[str, Any]:
    description: dict[str, Any] = to_builtins(group[0].attributes)
    if len(group) == 1:
        description["job_count"] = len(group[0].payloads)
        return description
    job_attributes = [batch.attributes for batch in group for _ in batch.payloads]
    description |= {"job_count": len(job_attributes), "by_job": {}}
    for field in PER_JOB_FIELDS:
        values = list(map(attrgetter(field), job_attributes))
        if values.count(values[0]) < len(values):
            description.pop(field, None)
            description["by_job"][field] = values
    return description
