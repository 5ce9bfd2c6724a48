"""Enqueues on Django's connection, so that jobs commit with `transaction.atomic()`."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, override

from asgiref.sync import sync_to_async

from sendoff.app.producer import Producer
from sendoff.contrib.django.database import DjangoConnectionProvider, is_test_run
from sendoff.core.job import InsertBatch, InsertResult
from sendoff.runtime.operations import Operation, run_operation
from sendoff.stores.borrowed import BorrowedStore, open_borrowed_store
from sendoff.stores.protocol import Store
from sendoff.stores.sqlite.memory import MemoryStore
from sendoff.stores.transactions import TransactionAdapter


class DjangoThreadCall(NamedTuple):
    """A Step that async callers run in the thread that has their Django connection."""

    function: Callable[[], Any]

    def run(self) -> Any:
        return self.function()

    def arun(self) -> Awaitable[Any]:
        return sync_to_async(self.function)()


class DjangoProducer(Producer):
    """A Producer whose default `tx` is the calling thread's Django connection."""

    store: BorrowedStore

    def __init__(self, database: DjangoConnectionProvider) -> None:
        self._database = database
        # Overflows are recorded from a timer thread, which must not open Django's connections.
        is_unreachable = is_test_run() or database.is_in_memory
        self._overflow_store = MemoryStore() if is_unreachable else database.store_url.open_store()
        super().__init__(open_borrowed_store(database), self._overflow_store)

    @override
    def submit(
        self, batches: list[InsertBatch], tx: object, block_for: float
    ) -> Operation[list[InsertResult]]:
        submit = super().submit

        def submit_on_django_connection() -> list[InsertResult]:
            self._prepare()
            return run_operation(submit(batches, self._database.connection, block_for))

        if tx is None:
            results: list[InsertResult] = yield DjangoThreadCall(submit_on_django_connection)
            return results
        yield DjangoThreadCall(self._prepare)
        return (yield from submit(batches, tx, block_for))

    @override
    def run_in_transaction[T](
        self, write: Callable[[TransactionAdapter | None], Operation[T]], tx: object
    ) -> Operation[T]:
        yield DjangoThreadCall(self._prepare)
        return (yield from _run_in_open_transaction(self, self._database, write, tx))

    @override
    def close(self) -> None:
        super().close()
        self._overflow_store.close()

    def _prepare(self) -> None:
        if not self.store.is_prepared:
            self.store.prepare_for_enqueue()


class SandboxProducer(Producer):
    """Gives a sandbox's in-memory store the enclosing `atomic()` block as the default `tx`."""

    def __init__(self, store: Store, database: DjangoConnectionProvider) -> None:
        super().__init__(store)
        self._database = database

    @override
    def submit(
        self, batches: list[InsertBatch], tx: object, block_for: float
    ) -> Operation[list[InsertResult]]:
        submit = super().submit

        def submit_in_atomic_block() -> list[InsertResult] | None:
            connection = self._database.connection
            return (
                run_operation(submit(batches, connection, block_for))
                if connection.in_atomic_block
                else None
            )

        results = (yield DjangoThreadCall(submit_in_atomic_block)) if tx is None else None
        return results or (yield from submit(batches, tx, block_for))

    @override
    def run_in_transaction[T](
        self, write: Callable[[TransactionAdapter | None], Operation[T]], tx: object
    ) -> Operation[T]:
        return _run_in_open_transaction(self, self._database, write, tx)


def _run_in_open_transaction[T](
    producer: Producer,
    database: DjangoConnectionProvider,
    write: Callable[[TransactionAdapter | None], Operation[T]],
    tx: object,
) -> Operation[T]:
    """Run `write` in `tx`, which defaults to Django's connection if that has a transaction open."""

    def write_in_django_thread() -> T:
        default_tx = database.connection if database.is_in_transaction else None
        return run_operation(Producer.run_in_transaction(producer, write, default_tx))

    if tx is not None:
        return (yield from Producer.run_in_transaction(producer, write, tx))
    result: T = yield DjangoThreadCall(write_in_django_thread)
    return result
