"""Handlers that wait for a result, or for capacity in a full queue."""

import asyncio

import pytest

import sendoff
from sendoff.app import waits
from sendoff.monitoring.doctor import diagnose
from sendoff.monitoring.snapshot import StoreSnapshot
from sendoff.testing import Sandbox
from tests.stores.database import transaction
from tests.support.waiting import wait_until

ONE_ATTEMPT = sendoff.Retry(attempts=1)


@pytest.fixture(autouse=True)
def short_check_interval(monkeypatch):
    monkeypatch.setattr(waits, "CHECK_INTERVAL", 0.3)


@pytest.fixture
def compute(app):
    @app.task(keep=60)
    def compute(value: int) -> int:
        return value

    return compute


def wait_for_error(app):
    return wait_until(lambda: app.jobs(state="dead"))[0].failures[-1].error


def has_deadlock_finding(app):
    findings = diagnose(StoreSnapshot(app._get_store())).findings
    return any(finding.check == "handler-deadlock" for finding in findings)


@pytest.mark.stores("sqlite", "postgres")
@pytest.mark.parametrize("limit", ["concurrency", "global_concurrency"])
def test_parents_that_hold_every_slot_get_an_error(app, compute, limit):
    app.queue("default", **{limit: 2})

    @app.task(retry=ONE_ATTEMPT)
    async def run_parent():
        await (await compute.aenqueue(1)).aresult()

    app.enqueue_many([run_parent.job()] * 2)
    with app.worker():
        assert 'every slot of queue "default" (2)' in wait_for_error(app)
        wait_until(lambda: has_deadlock_finding(app))


@pytest.mark.stores("sqlite", "postgres")
def test_parent_that_holds_the_only_slot_of_its_partition_gets_an_error(app, compute):
    app.queue("default", partition_concurrency=1)

    @app.task(retry=ONE_ATTEMPT)
    def run_parent():
        compute.using(partition_key="acme").enqueue(1).result()

    run_parent.using(partition_key="acme").enqueue()
    with app.worker():
        assert 'every slot of partition "acme" in queue "default" (1)' in wait_for_error(app)


@pytest.mark.stores("sqlite")
def test_cycle_across_queues_and_workers_gets_an_error(app, compute, latch):
    app.queue("first", concurrency=1)
    app.queue("second", concurrency=1)

    @app.task(retry=ONE_ATTEMPT)
    def run_parent(child_queue: str):
        latch.hold()
        compute.using(queue=child_queue).enqueue(1).result()

    run_parent.using(queue="first").enqueue("second")
    run_parent.using(queue="second").enqueue("first")
    with app.worker(queues=["first"]), app.worker(queues=["second"]):
        latch.wait_for(2)
        latch.open()
        assert "ResultDeadlock" in wait_for_error(app)


@pytest.mark.stores("memory", "postgres")
def test_waiting_for_a_job_behind_the_own_order_key_gets_an_error(app, compute):
    @app.task(retry=ONE_ATTEMPT)
    def run_parent():
        compute.using(order_key="doc:7").enqueue(1).result()

    handle = run_parent.using(order_key="doc:7").enqueue()
    with app.worker():
        assert f"order key is held by job {handle.id}" in wait_for_error(app)


@pytest.mark.stores("memory")
def test_waiting_in_a_sandbox_gets_an_error(app, compute):
    @app.task(retry=ONE_ATTEMPT, queue="parents")
    def run_parent():
        compute.enqueue(1).result()

    with Sandbox(app) as sandbox:
        run_parent.enqueue()
        sandbox.run()
        assert "one handler at a time" in str(sandbox.errors[0])


@pytest.mark.stores("memory")
def test_waiting_for_a_slow_queue_is_not_a_deadlock(app, calls):
    app.queue("parents", concurrency=3)
    app.queue("default", concurrency=1)

    @app.task(keep=60)
    async def compute_slowly(value: int) -> int:
        await asyncio.sleep(0.4)
        return value

    @app.task(retry=ONE_ATTEMPT, queue="parents")
    def run_parent(value: int):
        calls.append(compute_slowly.enqueue(value).result())

    app.enqueue_many(map(run_parent.job, range(3)))
    app.drain()
    assert (sorted(calls), has_deadlock_finding(app)) == ([0, 1, 2], False)


@pytest.mark.stores("sqlite", "postgres")
@pytest.mark.parametrize("has_transaction", [False, True])
def test_deadlocked_handlers_get_queue_full_without_exceeding_capacity(
    app, url, record_call, calls, has_transaction
):
    app.queue("default", capacity=2, concurrency=2)
    # A handler that waited for `block_for` would exceed the test's deadline.
    follow_up = record_call.using(block_for=3600)

    # The failed job stays in the queue, so its capacity is never released.
    @app.task(retry=sendoff.Retry(attempts=2, base=3600))
    def charge_order(index: int):
        if has_transaction:
            with transaction(url) as tx:
                follow_up.using(tx=tx).enqueue(index)
                tx.commit()
        else:
            follow_up.enqueue(index)

    app.enqueue_many(map(charge_order.job, range(2)))
    with app.worker():
        wait_until(lambda: len(app.jobs(state="scheduled")) == 2)
    errors = [job.failures[-1].error for job in app.jobs()]
    assert (len(errors), calls) == (2, [])
    for error in errors:
        assert 'QueueFull: a handler cannot enqueue into queue "default"' in error
        assert "enqueue follow-up jobs into a separate queue" in error


@pytest.mark.stores("sqlite", "postgres")
@pytest.mark.parametrize("overflow", ["block", "reject"])
def test_unbounded_fan_out_gets_an_error(app, record_call, calls, overflow):
    app.queue("default", capacity=3, concurrency=1, overflow=overflow)

    @app.task(retry=ONE_ATTEMPT)
    def fan_out():
        while True:
            record_call.enqueue(1)

    fan_out.enqueue()
    app.drain()
    assert 'a handler cannot enqueue into queue "default"' in wait_for_error(app)
    assert len(calls) == 2
    wait_until(lambda: has_deadlock_finding(app))
