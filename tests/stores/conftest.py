"""Store fixtures. A test that uses `enqueue` runs once for each enqueue mode."""

import asyncio

import pytest

import sendoff
from tests.stores.database import atransaction, execute, transaction

INSERT_ROW = "INSERT INTO app_rows VALUES (1)"


def pytest_collection_modifyitems(items):
    def is_supported(item):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        return parameters.get("store") != "memory" or parameters.get("enqueue") not in [
            *TRANSACTION_MODES
        ]

    items[:] = filter(is_supported, items)


def _enqueue_sync(app, url, jobs):
    return app.enqueue_many(jobs)


def _enqueue_async(app, url, jobs):
    return asyncio.run(app.aenqueue_many(jobs))


def _enqueue_sync_in_transaction(app, url, jobs):
    with transaction(url) as tx:
        try:
            return app.enqueue_many(jobs, tx=tx)
        finally:
            # The transaction must stay usable, and a rejected call must have written nothing.
            tx.execute(INSERT_ROW)
            tx.commit()


def _enqueue_async_in_transaction(app, url, jobs):
    async def enqueue():
        async with atransaction(url) as tx:
            try:
                return await app.aenqueue_many(jobs, tx=tx)
            finally:
                await tx.execute(INSERT_ROW)
                await tx.commit()

    return asyncio.run(enqueue())


TRANSACTION_MODES = {
    "sync_tx": _enqueue_sync_in_transaction,
    "async_tx": _enqueue_async_in_transaction,
}
ENQUEUE_MODES = {"sync": _enqueue_sync, "async": _enqueue_async, **TRANSACTION_MODES}


@pytest.fixture(params=ENQUEUE_MODES)
def enqueue(request, app, url):
    """A function that enqueues its arguments in one call and returns their handles."""
    if request.param in TRANSACTION_MODES:
        request.getfixturevalue("read_rows")
    return lambda *jobs: ENQUEUE_MODES[request.param](app, url, jobs)


@pytest.fixture
def read_rows(url):
    """Create an application table, and return a function that reads its values."""
    execute(url, "CREATE TABLE app_rows (number bigint)")
    return lambda: execute(url, "SELECT number FROM app_rows ORDER BY number")


@pytest.fixture
def other_app(url):
    """A second App on `url`, which simulates another process."""
    other = sendoff.App(url)
    yield other
    other.close()
