"""Partition keys are stored with jobs, and partitions can be configured and listed."""

import asyncio

import pytest

import sendoff
from sendoff.stores import partitions


@pytest.fixture
def partition_store(app):
    store = app._producer.store
    store.prepare()
    return store


def test_partition_key_is_stored_with_the_job(app, record_call, enqueue):
    enqueue(record_call.using(partition_key="acme").job(1), record_call.job(2))
    assert [job.partition_key for job in app.jobs()] == ["acme", None]


def test_override_changes_only_the_given_options(app, partition_store):
    def get_settings():
        status = partition_store.get_partition("default", "acme")
        return status.concurrency, status.rate, status.paused, status.has_override

    app.queue("default", partition_concurrency=2, partition_rate="10/s")
    partition_store.prepare()
    app.configure_partition("default", "acme", rate="50/s")
    asyncio.run(app.aconfigure_partition("default", "acme", concurrency=10, paused=True))
    assert get_settings() == (10, "50/s", True, True)
    app.configure_partition("default", "acme", rate=None, paused=False)
    assert get_settings() == (10, "10/s", False, True)
    asyncio.run(app.areset_partition("default", "acme"))
    assert get_settings() == (2, "10/s", False, False)
    [status] = app.status()
    assert (status.partition_concurrency, status.partition_rate) == (2, "10/s")


@pytest.mark.parametrize(
    ("queue", "key", "options"),
    [
        ("default", "", {"paused": True}),
        ("default", 7, {"paused": True}),
        ("sendoff:outbox", "acme", {"paused": True}),
        ("default", "acme", {"concurrency": 0}),
        ("default", "acme", {"rate": "fast"}),
        ("default", "acme", {"capacity": 1}),
    ],
)
def test_invalid_override_is_rejected(queue, key, options):
    with pytest.raises(sendoff.ConfigurationError):
        sendoff.App("memory://").configure_partition(queue, key, **options)


def test_listing_finds_the_largest_and_the_paused(app, record_call, partition_store, monkeypatch):
    monkeypatch.setattr(partitions, "SAMPLE_SIZE", 20)
    monkeypatch.setattr(partitions, "EXACT_COUNT_LIMIT", 200)
    app.enqueue_many(record_call.using(partition_key=f"a{index}").job(0) for index in range(50))
    large = record_call.using(partition_key="z")
    app.enqueue_many(large.job(0) for _ in range(1000))
    app.configure_partition("default", "idle", paused=True)
    largest, paused = partition_store.list_partitions("default", limit=1)
    assert (largest.key, largest.estimated) == ("z", True)
    assert largest.ready == pytest.approx(1000, rel=0.15)
    assert (paused.key, paused.paused, paused.ready) == ("idle", True, 0)
    assert partition_store.list_partitions("other") == []
