"""Conformance tests, one module for each store role. Each test runs on every backend."""

import pytest

from sendoff.core.job import InsertBatch, JobAttributes
from sendoff.core.message import OUTBOX, WHOLE_QUEUE_KEY, get_publish_task


@pytest.fixture
def backend(app, clock):
    """The prepared store of `app`, which reads the time from `clock`."""
    return app._get_store()


@pytest.fixture
def insert_jobs(backend):
    """Inserts one job for each payload, and returns their ids."""

    def insert_jobs(*payloads, task="ship", queue="ship", **attributes):
        batch = InsertBatch(JobAttributes(task, queue, **attributes), list(payloads))
        [result] = backend.insert_jobs([batch])
        return list(result.ids)

    return insert_jobs


@pytest.fixture
def append_messages(insert_jobs):
    """Appends one message for each payload to a FIFO queue, and returns their ids."""

    def append_messages(*payloads, queue=OUTBOX, **attributes):
        task = get_publish_task("orders")
        return insert_jobs(
            *payloads, task=task, queue=queue, order_key=WHOLE_QUEUE_KEY, **attributes
        )

    return append_messages
