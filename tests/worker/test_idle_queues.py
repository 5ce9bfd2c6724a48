"""Idle queues are not polled, and empty ones can be deleted."""

import asyncio

import pytest

import sendoff
from sendoff.worker.queue_activity import ALWAYS_POLLED_COUNT
from tests.stores.database import transaction
from tests.support.waiting import get_queue_status, wait_until


@pytest.fixture
def idle_queues(app, record_call):
    queues = [f"tenant.{index:03}" for index in range(200)]
    app.enqueue_many(record_call.using(queue=queue).job(0) for queue in queues)
    app.cancel(task=record_call.name)
    return queues


def list_queue_names(app):
    return [status.name for status in app.status()]


def test_only_queues_with_jobs_are_polled(app, record_call, calls, idle_queues, monkeypatch):
    store, polled_queues = app._state.store, set()
    ack_and_claim = store.ack_and_claim

    def record_request(request):
        polled_queues.update(claim.queue for claim in request.claim_requests)
        return ack_and_claim(request)

    monkeypatch.setattr(store, "ack_and_claim", record_request)
    record_call.using(queue="tenant.190", delay=3600).enqueue("distant")
    options = [{}, {"delay": 0.2}, {"order_key": "key"}, {"partition_key": "key"}]
    with app.worker():
        for index, job_options in enumerate(options * 2):
            record_call.using(queue=f"tenant.10{index % 4}", **job_options).enqueue(index)
            wait_until(lambda index=index: index in calls)
    assert len(polled_queues) == ALWAYS_POLLED_COUNT + len(options)


def test_drain_finds_the_jobs_that_handlers_add_to_idle_queues(app, calls, idle_queues):
    @app.task
    def forward(index: int) -> None:
        calls.append(index)
        if index < 105:
            forward.using(queue=idle_queues[index], order_key="key").enqueue(index + 1)

    forward.enqueue(100)
    app.drain()
    assert calls == [*range(100, 106)]


def test_deleted_queue_loses_its_settings_and_returns_with_a_new_job(app, record_call, calls):
    record_call.using(queue="acme").enqueue(1)
    app._producer.store.upsert_queue("acme", {"capacity": 1})
    app.drain()
    app.pause("acme")
    app.configure_partition("acme", "key", paused=True)
    asyncio.run(app.adelete_queue("acme"))
    assert "acme" not in list_queue_names(app)
    app.enqueue_many([record_call.using(queue="acme", partition_key="key").job(2)] * 2)
    app.drain()
    assert calls == [1, 2, 2]


@pytest.mark.parametrize("state", ["ready", "scheduled", "waiting", "dead", "done"])
def test_queue_with_a_job_is_not_deleted(app, state):
    @app.task(keep=60)
    def finish() -> None:
        if state == "dead":
            raise sendoff.Permanent("invalid input")

    options = {"scheduled": {"delay": 60}, "waiting": {"order_key": "key"}}.get(state, {})
    finish.using(**options).enqueue()
    if state in ("dead", "done"):
        app.drain()
    with pytest.raises(sendoff.QueueNotEmpty, match='queue "default" has jobs'):
        app.delete_queue("default")
    assert get_queue_status(app)


@pytest.mark.stores("memory")
def test_reserved_queue_is_not_deleted(app):
    with pytest.raises(sendoff.ConfigurationError, match="reserved"):
        app.delete_queue("sendoff:outbox")


@pytest.mark.stores("postgres")
def test_job_that_commits_after_its_queue_was_deleted_runs(app, url, record_call, calls):
    task = record_call.using(queue="acme")
    task.enqueue(1)
    app.drain()
    with transaction(url) as tx:
        task.using(tx=tx).enqueue(2)
        app.delete_queue("acme")
        app.drain()
        assert "acme" not in list_queue_names(app)
    app.drain()
    assert calls == [1, 2]


def test_deleted_queue_regains_its_declared_limits(app, record_call):
    app.queue("default", capacity=7, partition_concurrency=1)
    record_call.enqueue(1).cancel()
    app.delete_queue("default")
    record_call.enqueue(2)
    assert [queue.capacity for queue in app.status()] == [7]
