"""Measures the work of store calls without a clock: SQLite's steps, or PostgreSQL's buffer hits."""

import json

from tests.stores.database import transaction


def count_sqlite_steps(store, call):
    """Return the virtual machine instructions that `call()` runs on the store's writer."""
    ticks = []

    def set_handler(handler):
        store._writer.run(lambda session: session.connection.set_progress_handler(handler, 10))

    set_handler(lambda: ticks.append(None))
    try:
        call()
    finally:
        set_handler(None)
    return 10 * len(ticks)


def count_postgres_buffers(url, operation, request):
    """Return the buffers that a store operation accesses once its plans are cached."""
    statement = "EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) SELECT sendoff.dispatch_operation(%s, %s)"
    with transaction(url) as connection:
        for _ in range(2):
            [result] = connection.execute(statement, [operation, json.dumps(request)]).fetchone()
            connection.rollback()
    plan = result[0]["Plan"]
    return plan["Shared Hit Blocks"] + plan["Shared Read Blocks"]
