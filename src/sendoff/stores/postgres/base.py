"""What the roles of the PostgreSQL store share: calling SQL functions, and checking a `tx`."""

import logging
from collections.abc import Sequence
from typing import override
from weakref import WeakSet

from msgspec import json

from sendoff.runtime.operations import BlockingCall, Operation
from sendoff.stores.postgres.connections import ConnectionSource, execute_with_retries
from sendoff.stores.protocol import Store
from sendoff.stores.transactions import Query, TransactionAdapter

log = logging.getLogger("sendoff")

# Seconds to wait for a response. A heartbeat must time out early enough to retry within its lease.
HEARTBEAT_TIMEOUT = 2.0
DEFAULT_TIMEOUT = 15.0
ADMIN_TIMEOUT = 600.0
MIN_BYTES_PER_SECOND = 1e6

_RUN_AND_COMMIT = b"CALL sendoff.run_operation($1, $2, $3, NULL)"
_RUN_IN_TRANSACTION = b"SELECT sendoff.dispatch_operation($1, $2, $3)"
_RUN_IN_CALLER_TRANSACTION = (
    "SELECT sendoff.dispatch_operation(CAST(:name AS text), CAST(CAST(:request AS text) AS json))"
)
# Identifies a database on a running server. It needs no privilege, and no Sendoff schema.
_GET_DATABASE_ID = (
    "SELECT current_database() || ' ' || extract(epoch FROM pg_postmaster_start_time())"
)


def compute_timeout(parameters: Sequence[bytes], timeout: float | None = None) -> float:
    """Return `timeout` or DEFAULT_TIMEOUT, plus the time allowed for sending `parameters`."""
    return (timeout or DEFAULT_TIMEOUT) + sum(map(len, parameters)) / MIN_BYTES_PER_SECOND


class PostgresStoreBase(Store):
    """Sends each operation to the SQL function of the same name, as JSON, in one round trip."""

    def __init__(self, connections: ConnectionSource) -> None:
        super().__init__(connections.display_name)
        self.connections = connections
        self._database_id = ""
        # The `cache_key` of each transaction adapter that is known to be on this database.
        self._verified_connections: WeakSet[object] = WeakSet()
        self._has_checked_sequences = False

    @override
    def check_schema(self, *, create: bool = True) -> None:
        super().check_schema(create=create)
        if not self._has_checked_sequences:
            self._repair_sequences()

    @override
    def close(self) -> None:
        self.connections.close()

    def check_transaction(self, transaction: TransactionAdapter) -> Operation[None]:
        """Prepare the store. Raises `TransactionError` if `transaction` is on another database."""
        if transaction.dialect != "postgresql":
            raise self.create_foreign_database_error(transaction.dialect)
        if not self.is_prepared:
            yield BlockingCall(self.prepare)
        if transaction.cache_key not in self._verified_connections:
            database_id = yield Query(transaction, _GET_DATABASE_ID, {})
            if database_id != self._database_id:
                yield BlockingCall(self._refresh_database_id)
            if database_id != self._database_id:
                raise self.create_foreign_database_error(
                    f"database {database_id.rpartition(' ')[0]!r} of its server"
                )
            self._verified_connections.add(transaction.cache_key)

    def _call_function(
        self, name: str, request: object = None, payloads: str = "", timeout: float | None = None
    ) -> bytes:
        """Call `sendoff.<name>` with `request` as JSON, and return its result as text."""
        parameters = [name.encode(), json.encode(request), payloads.encode()]
        timeout = compute_timeout(parameters, timeout)
        if self.connections.is_in_transaction:
            return self.connections.execute(_RUN_IN_TRANSACTION, parameters, timeout)
        return execute_with_retries(self.connections, _RUN_AND_COMMIT, parameters, timeout)

    def _call_in_transaction(
        self, transaction: TransactionAdapter, name: str, request: object
    ) -> Operation[str]:
        """Like `_call_function`, in the application's `transaction`."""
        yield from self.check_transaction(transaction)
        parameters = {"name": name, "request": json.encode(request).decode()}
        response: str = yield Query(transaction, _RUN_IN_CALLER_TRANSACTION, parameters)
        return response

    def _select_value(self, sql: str) -> str:
        return self.connections.execute(sql.encode(), None, DEFAULT_TIMEOUT).decode()

    def _repair_sequences(self) -> None:
        if self._call_function("repair_sequences") != b"0":
            log.warning(
                "An id sequence of %s was behind its table, and was advanced", self.display_name
            )
        self._has_checked_sequences = True

    def _refresh_database_id(self) -> None:
        if self._database_id:
            # The URL may now lead to a logical replica that was promoted.
            self._repair_sequences()
        self._database_id = self._select_value(_GET_DATABASE_ID)
