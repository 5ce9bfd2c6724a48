"""Inserts jobs into PostgreSQL, through enqueue.sql."""

from collections.abc import Callable, Sequence
from typing import override

from msgspec import json

from sendoff.core.admission import EnqueueResult, LockConflict
from sendoff.core.job import InsertBatch, get_fast_path_fields
from sendoff.runtime.operations import Operation
from sendoff.stores.postgres.base import DEFAULT_TIMEOUT, PostgresStoreBase, compute_timeout
from sendoff.stores.postgres.connections import execute_with_retries
from sendoff.stores.postgres.insert_request import InsertRequest
from sendoff.stores.postgres.libpq import TransactionConflict, UniqueViolation
from sendoff.stores.transactions import Query, TransactionAdapter

# The parameters are `JobAttributes.encoded_fast_path_fields`, followed by the payload.
_INSERT_JOB = b"SELECT sendoff.insert_job($1, $2, $3, $5, $4, 0)"
_INSERT_JOBS = "SELECT sendoff.{}($1, $2, 0)"
_INSERT_JOB_IN_TRANSACTION = (
    "SELECT sendoff.insert_job(:task, :queue, CAST(:priority AS integer), :payload, :app, :timeout)"
)
_INSERT_JOBS_IN_TRANSACTION = (
    "SELECT sendoff.{}(CAST(CAST(:request AS text) AS json), :payloads, :timeout)"
)

_decode_result: Callable[[bytes | str], EnqueueResult] = json.Decoder(EnqueueResult).decode


class PostgresProducer(PostgresStoreBase):
    """Implements `JobProducer`."""

    @override
    def insert_jobs(self, batches: Sequence[InsertBatch]) -> EnqueueResult:
        sql, parameters, decode_result = _build_statement(batches)
        timeout = compute_timeout(parameters)
        try:
            return decode_result(self.connections.execute(sql, parameters, timeout))
        except TransactionConflict:
            return LockConflict()
        except UniqueViolation:
            self._repair_sequences()
            return decode_result(execute_with_retries(self.connections, sql, parameters, timeout))

    @override
    async def insert_jobs_on_loop(self, batches: Sequence[InsertBatch]) -> EnqueueResult | None:
        # A larger request would block, and `insert_jobs` would then encode it again.
        if len(batches) > 1 or len(batches[0].payloads) > 1:
            return None
        sql, parameters, decode_result = _build_statement(batches)
        try:
            response = await self.connections.try_execute_async(sql, parameters, DEFAULT_TIMEOUT)
        except TransactionConflict:
            return LockConflict()
        except UniqueViolation:
            return None  # `insert_jobs` repairs the id sequence.
        return None if response is None else decode_result(response)

    @override
    def insert_jobs_in_transaction(
        self, transaction: TransactionAdapter, batches: Sequence[InsertBatch], lock_timeout: float
    ) -> Operation[EnqueueResult]:
        yield from self.check_transaction(transaction)
        if parameters := get_fast_path_fields(batches):
            parameters["timeout"] = lock_timeout
            return _decode_result(
                (yield Query(transaction, _INSERT_JOB_IN_TRANSACTION, parameters))
            )
        request = InsertRequest(batches)
        parameters = {
            "request": json.encode(request.batches).decode(),
            "payloads": request.payloads,
            "timeout": lock_timeout,
        }
        sql = _INSERT_JOBS_IN_TRANSACTION.format(request.function_name)
        response = yield Query(transaction, sql, parameters)
        return request.split_results(_decode_result(response))


def _build_statement(
    batches: Sequence[InsertBatch],
) -> tuple[bytes, list[bytes], Callable[[bytes], EnqueueResult]]:
    """Return the SQL and the parameters that insert `batches`, and the response's decoder."""
    attributes, payloads = batches[0].attributes, batches[0].payloads
    if len(batches) == len(payloads) == 1 and (fields := attributes.encoded_fast_path_fields):
        return _INSERT_JOB, [*fields, payloads[0].encode()], _decode_result
    request = InsertRequest(batches)
    parameters = [json.encode(request.batches), request.payloads.encode()]
    sql = _INSERT_JOBS.format(request.function_name).encode()
    return sql, parameters, lambda result: request.split_results(_decode_result(result))
