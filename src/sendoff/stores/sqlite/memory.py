"""The store for memory://: the SQLite engine on a private in-memory database."""

import secrets
import sqlite3
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import override

from sendoff.core.admission import EnqueueResult
from sendoff.core.job import InsertBatch, InsertResult, JobAttributes
from sendoff.core.queue import QueueConfig
from sendoff.core.stats import DatabaseHealth
from sendoff.errors import StoreError
from sendoff.stores.schema import build_sqlite_script
from sendoff.stores.sqlite import enqueue
from sendoff.stores.sqlite.session import (
    DEFAULT_LOCK_POLICY,
    LockPolicy,
    Session,
    SessionProvider,
    run_in_transaction,
)
from sendoff.stores.sqlite.sql import SQL, fill_placeholders
from sendoff.stores.sqlite.store import SqliteStore

DEFAULT_CAPACITY = 10_000
# Buffered jobs are inserted with statements of these row counts, so that few are ever compiled.
FLUSH_ROW_COUNTS = (100, 10, 1)

# Every queue has a capacity, so that a backlog cannot exhaust the process's memory.
_DEFAULT_CAPACITY_TRIGGERS = f"""
CREATE TRIGGER sendoff_add_queue AFTER INSERT ON sendoff_task_queues
WHEN NOT EXISTS (SELECT 1 FROM sendoff_queues WHERE name = new.queue)
BEGIN
    INSERT INTO sendoff_queues (name, settings, declared_at) VALUES (new.queue, '{{}}', 0);
END;
CREATE TRIGGER sendoff_apply_default_capacity AFTER INSERT ON sendoff_queues
BEGIN
    UPDATE sendoff_queues SET settings = json_object('capacity', {DEFAULT_CAPACITY})
    WHERE name = new.name;
END;
"""


class _InsertBuffer:
    """Accepted jobs that are not in the database yet. They share `attributes` and have serial ids.

    The queue's depth cannot change meanwhile, since any other use of the connection flushes them.
    """

    def __init__(self, attributes: JobAttributes, first_id: int, depth: int, capacity: int) -> None:
        self.attributes = attributes
        self.next_id = self._first_id = first_id
        # The id at which the queue is full.
        self.stop_id = first_id + capacity - depth
        # Each job's payload, followed by its timestamp.
        self.values: list[str | float] = []
        self._initial_depth = depth

    def flush(self, session: Session) -> None:
        """Insert the jobs, and update the queue's depth once instead of by the per-row trigger."""
        job = self.attributes
        shared_values = (job.queue, job.task, job.priority, job.app)
        job_count, index = len(self.values) // 2, 0
        session.execute("set_depth", queue=job.queue, depth=None)
        for row_count in FLUSH_ROW_COUNTS:
            while job_count - index >= row_count:
                values = self.values[2 * index : 2 * (index + row_count)]
                parameters = (self._first_id + index, *shared_values, *values)
                session.connection.execute(_build_flush_statement(row_count), parameters)
                index += row_count
        session.execute("set_depth", queue=job.queue, depth=self._initial_depth + job_count)


class MemorySessionProvider(SessionProvider):
    """The in-memory database's only connection. It is closed when it is garbage collected."""

    def __init__(self, before_use: Callable[[], None] | None) -> None:
        self._before_use = before_use
        self._lock = threading.RLock()
        self._session: Session | None = None
        self._buffer: _InsertBuffer | None = None
        # Set while the last use of the connection was a fast-path insert with these attributes.
        self._last_attributes: JobAttributes | None = None

    @override
    def run[T](
        self, function: Callable[[Session], T], policy: LockPolicy = DEFAULT_LOCK_POLICY
    ) -> T:
        if self._before_use:
            self._before_use()
        with self._lock:
            try:
                session = self._session or self._open_session()
                if self._buffer and self._buffer.values:
                    run_in_transaction("BEGIN", self._buffer.flush, session)
                self._buffer = self._last_attributes = None
                return function(session)
            except sqlite3.Error as error:
                raise StoreError(f"cannot use memory:// ({error})") from error

    def insert_simple_job(self, batches: Sequence[InsertBatch], now: float) -> int | None:
        """Insert or buffer a job that qualifies for the fast path. Returns its id, or else None."""
        batch = batches[0]
        if len(batches) > 1 or len(batch.payloads) > 1:
            return None
        with self._lock:
            # No call separates the check from the append, so no signal handler can flush between.
            buffer = self._buffer
            if buffer and buffer.attributes == batch.attributes and buffer.next_id < buffer.stop_id:
                buffer.values += batch.payloads[0], now
                buffer.next_id += 1
                return buffer.next_id - 1
        if not (parameters := enqueue.build_fast_path_parameters(batches, now)):
            return None
        # Only a repeated insert opens a buffer, since that costs two more queries.
        is_repeated = self._last_attributes == batch.attributes and not self._before_use

        def insert_job(session: Session) -> int | None:
            if job_id := enqueue.insert_single_job((SQL["insert_simple_job"], parameters), session):
                self._last_attributes = batch.attributes
                if is_repeated:
                    depth = session.execute("get_depth", queue=batch.attributes.queue)
                    capacity = session.execute("get_capacity", queue=batch.attributes.queue)
                    self._buffer = _InsertBuffer(batch.attributes, job_id + 1, depth, capacity)
            return job_id

        return self.run(insert_job)

    def _open_session(self) -> Session:
        connection = sqlite3.connect(":memory:", autocommit=True, check_same_thread=False)
        # Daemon threads of a worker may still use the connection while the interpreter exits.
        weakref.finalize(self, connection.close).atexit = False
        connection.execute("PRAGMA temp_store = MEMORY")
        connection.executescript(build_sqlite_script(after=0) + _DEFAULT_CAPACITY_TRIGGERS)
        self._session = Session(connection)
        return self._session


class MemoryStore(SqliteStore):
    """Holds jobs in this process only, and takes no `tx`. `before_use` precedes each operation."""

    is_durable = False

    def __init__(self, before_use: Callable[[], None] | None = None) -> None:
        self._provider = MemorySessionProvider(before_use)
        super().__init__(Path(":memory:"), self._provider)
        self.display_name = "memory://"
        self._store_id = secrets.token_hex(16)

    @override
    def insert_jobs(self, batches: Sequence[InsertBatch]) -> EnqueueResult:
        if job_id := self._provider.insert_simple_job(batches, self.clock()):
            return [InsertResult([job_id])]
        return self._write_operation(enqueue.insert_jobs, batches, self.clock)

    @override
    def upsert_queue(self, queue: str, config: QueueConfig) -> None:
        if config.get("capacity", DEFAULT_CAPACITY) is None:
            config = config | {"capacity": DEFAULT_CAPACITY}
        super().upsert_queue(queue, config)

    @override
    def listen_for_jobs(self, wake: Callable[[], None], stopped: threading.Event) -> None:
        """Return at once, since no other process can add jobs."""

    @override
    def get_store_id(self) -> str:
        return self._store_id

    @override
    def get_instance_id(self) -> str:
        return self._store_id

    @override
    def is_instance(self, instance_id: str) -> bool:
        return instance_id == self._store_id

    @override
    def get_health(self) -> DatabaseHealth:
        return DatabaseHealth("memory")


@cache
def _build_flush_statement(row_count: int) -> str:
    rows = ", ".join(f"({index}, ?, ?)" for index in range(row_count))
    return fill_placeholders(SQL["insert_buffered_jobs"], {"rows": rows})
