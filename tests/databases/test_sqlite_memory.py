"""memory:// buffers consecutive enqueues, which must be indistinguishable from stored ones."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import sendoff

pytestmark = pytest.mark.stores("memory")


def test_each_job_keeps_its_id_payload_priority_and_timestamp(app, record_call, clock):
    expected = []
    for index in range(125):
        clock.advance(0.25)
        handle = record_call.using(priority=3).enqueue(index)
        expected.append((handle.id, f'{{"value":{index}}}', 3, clock.now.timestamp()))
    jobs = app.jobs(limit=1000)
    assert [(job.id, job.payload, job.priority, job.created_at) for job in jobs] == expected


def test_capacity_is_exact_before_and_after_a_drain(app, record_call):
    app.queue("default", capacity=150, overflow="reject")
    for _ in range(2):
        for index in range(150):
            record_call.enqueue(index)
        with pytest.raises(sendoff.QueueFull):
            record_call.enqueue(150)
        app.drain()
        assert app.jobs() == []


def test_concurrent_producers_get_the_ids_of_their_own_jobs(app, record_call):
    def enqueue_job(index):
        task = record_call.using(order_key="key") if index % 50 == 0 else record_call
        return task.enqueue(index).id, f'{{"value":{index}}}'

    with ThreadPoolExecutor(4) as executor:
        expected = sorted(executor.map(enqueue_job, range(900)))
    assert [(job.id, job.payload) for job in app.jobs(limit=1000)] == expected
