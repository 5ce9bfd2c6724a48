"""Only enqueueing and running a worker store an App's queue settings."""

import pytest

import sendoff
from tests.support.waiting import get_queue_status


@pytest.mark.stores("sqlite", "postgres")
def test_reading_does_not_overwrite_queue_settings(app, url, record_call):
    app.queue("default", capacity=10)
    record_call.enqueue(1)
    old_app = sendoff.App(url)
    old_app.queue("default", capacity=1000)

    old_app.status()
    old_app.jobs()
    old_app.messages()
    list(old_app.collector().collect())
    old_app.cancel(queue="other")
    assert get_queue_status(app).capacity == 10

    old_app.task(name="record_call")(lambda: None).enqueue()
    assert get_queue_status(app).capacity == 1000
    old_app.close()
