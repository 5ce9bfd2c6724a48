"""Inspecting and running jobs in a sandbox, on every store."""

import asyncio
import threading
from dataclasses import dataclass
from datetime import timedelta
from itertools import pairwise
from uuid import UUID, uuid4

import pytest

import sendoff
from sendoff.testing import Enqueued, Sandbox
from tests.support.clock import START

HOUR = timedelta(hours=1)


@dataclass
class Order:
    id: UUID


def test_enqueued_jobs_show_their_decoded_arguments_before_and_after_running(shop, sandbox):
    shipped, order = [], Order(uuid4())

    @shop.task(name="ship", queue="dock")
    def ship(order: Order, express: bool = False):
        shipped.append(order)

    options = {"priority": 3, "order_key": "a", "delay": HOUR, "headers": {"by": "ada"}}
    job = ship.using(**options).enqueue(order)
    shop.task(name="other")(lambda: None).enqueue()
    ship.enqueue(order, express=True).cancel()
    expected = [
        Enqueued(job.id, "ship", {"order": order}, "dock", 3, "a", START + HOUR, {"by": "ada"})
    ]
    assert sandbox.enqueued(ship) == expected
    assert (sandbox.run(), shipped) == (1, [])
    assert (sandbox.advance(HOUR), shipped) == (1, [order])
    assert sandbox.enqueued("ship") == expected
    assert [entry.task for entry in sandbox.enqueued()] == ["ship", "other"]


def test_advance_runs_each_retry_at_its_due_time(shop, sandbox):
    times = []

    @shop.task(retry=sendoff.Retry(attempts=9, base=10, cap=600))
    def call():
        times.append(sandbox.now)
        raise OSError(sendoff.current().attempt)

    call.enqueue()
    assert sandbox.advance(HOUR) == 9
    for number, (earlier, later) in enumerate(pairwise(times)):
        max_delay = min(15 * 2**number, 600)
        assert max_delay / 1.5 - 0.01 <= (later - earlier).total_seconds() <= max_delay + 0.01
    assert [error.args[0] for error in sandbox.errors] == [*range(1, 10)]
    assert ([job.attempts for job in sandbox.dead()], sandbox.now) == ([9], START + HOUR)


@pytest.mark.parametrize("missed", ["once", "skip"])
def test_advance_enqueues_each_cron_run_at_its_due_time(shop, sandbox, missed):
    runs = []
    report = shop.task(name="report")(lambda name: runs.append((name, sandbox.now - START)))
    shop.cron("0 */3 * * *", report.job("often"), missed=missed)
    shop.cron("30 2 * * *", report.job("nightly"), tz="Europe/Berlin", missed=missed)
    assert sandbox.advance(timedelta(days=1)) == 9
    assert runs == [("nightly", 1.5 * HOUR), *(("often", n * HOUR) for n in range(3, 25, 3))]


def test_keys_snoozes_and_rates_follow_the_clock(shop, sandbox):
    calls = []
    shop.queue("default", rate="1/min")

    @shop.task
    def step(name: str):
        if sandbox.now == START:
            raise sendoff.Snooze(600)
        calls.append(name)

    for name in "abc":
        step.using(order_key="key").enqueue(name)
    sandbox.advance(599)
    assert calls == []
    sandbox.advance(1)
    assert calls == ["a"]
    sandbox.advance(125)
    assert (calls, sandbox.errors) == (["a", "b", "c"], [])


def test_only_the_bad_item_of_a_batch_fails(shop, sandbox):
    batches = []

    @shop.batch(size=3, retry=sendoff.Retry(attempts=1))
    def record(hits: list[int]):
        batches.append(hits)
        assert 4 not in hits

    shop.enqueue_many(record.job(hit) for hit in range(5))
    assert (sandbox.run(), batches) == (5, [[0, 1, 2], [3, 4], [3], [4]])
    assert (len(sandbox.errors), len(sandbox.dead())) == (1, 1)
    assert sandbox.enqueued(record)[4].arguments == {"hits": 4}


def test_jobs_that_handlers_enqueue_run_too_and_results_are_kept(shop, sandbox):
    @shop.task(keep=60)
    async def count_down(number: int) -> int:
        if number:
            await count_down.aenqueue(number - 1)
        return number

    handle = count_down.enqueue(2)
    assert (sandbox.run(), handle.result(0)) == (3, 2)
    sandbox.advance(61)
    with pytest.raises(sendoff.NoResult):
        handle.result(0)


@pytest.mark.parametrize("bus", [None, "amqp://127.0.0.1:1/"])
def test_messages_are_recorded_and_routed_locally_even_with_a_bus(sandbox_url, bus):
    app, order, received = sendoff.App("memory://", name="shop", bus=bus), Order(uuid4()), []
    orders = app.exchange("orders")

    @orders.subscribe("order.*")
    def ship(order: Order):
        received.append((sendoff.current().routing_key, sandbox.now))

    with Sandbox(app, sandbox_url, start=START) as sandbox:
        orders.using(order_key="a").publish("order.new", order)
        orders.using(delay=HOUR).publish("order.late", order)
        app.exchange("audit").publish("login", 7)
        before = sandbox.published(orders, type=Order)
        assert [(event.routing_key, event.body, event.order_key) for event in before] == [
            ("order.new", order, "a"),
            ("order.late", order, None),
        ]
        assert sandbox.advance(2 * HOUR) == 2
        assert received == [("order.new", START), ("order.late", START + HOUR)]
        assert sandbox.published("orders", type=Order) == before
        assert [event.exchange for event in sandbox.published()] == ["orders", "orders", "audit"]
        assert (sandbox.enqueued(), len(sandbox.dead())) == ([], 1)


def test_attachments_go_to_a_temporary_directory(sandbox_url, tmp_path):
    app = sendoff.App("memory://", files=tmp_path / "files")

    @app.task(keep=60)
    def read() -> bytes:
        return sendoff.current().attachments["note"].read()

    with Sandbox(app, sandbox_url) as sandbox:
        handle = read.using(attachments={"note": b"hello"}).enqueue()
        sandbox.run()
        assert handle.result(0) == b"hello"
    assert not list(tmp_path.glob("files/**/*"))


def test_queue_capacity_of_one_sandbox_does_not_affect_the_next(shop, sandbox_url):
    shop.queue("default", capacity=2, overflow="reject")
    task = shop.task(name="task")(lambda: None)
    for capacity in 1, 2:
        with Sandbox(shop, sandbox_url) as sandbox:
            if capacity == 1:
                sandbox.queue("default", capacity=1)
            for number in range(capacity):
                assert task.using(idempotency_key=str(number)).enqueue().admission == "accepted"
            with pytest.raises(sendoff.QueueFull):
                task.enqueue()


@pytest.mark.stores("memory")
class TestInMemory:
    def test_arguments_are_serialized(self, shop, sandbox):
        @shop.task
        def ship(order: Order): ...

        with pytest.raises(sendoff.InvalidJob, match='argument "order"'):
            ship.enqueue(object())

    def test_unknown_tx_counts_as_committed(self, shop, sandbox):
        task = shop.task(name="task")(lambda: sendoff.current().complete(tx=object()))
        task.using(tx=object()).enqueue()
        assert len(sandbox.enqueued()) == 1
        assert (sandbox.advance(HOUR), sandbox.errors, shop.jobs()) == (1, [], [])

    def test_async_test_runs_only_async_handlers_on_its_event_loop(self, shop, sandbox):
        contexts = []

        @shop.task
        async def on_loop():
            contexts.append(asyncio.get_running_loop())

        @shop.task
        def off_loop():
            contexts.append(asyncio.run(asyncio.sleep(0, sendoff.current().attempt)))

        async def test():
            await on_loop.aenqueue()
            await off_loop.using(delay=5).aenqueue()
            with pytest.raises(sendoff.Error, match=r"await sandbox\.arun"):
                sandbox.run()
            assert (await sandbox.arun(), await sandbox.aadvance(5)) == (1, 1)
            assert contexts == [asyncio.get_running_loop(), 1]

        asyncio.run(test())

    def test_embedded_worker_is_disabled_and_drain_runs_inline(self, shop, sandbox):
        threads = []
        task = shop.task(name="task")(lambda: threads.append(threading.current_thread()))
        initial_threads = set(threading.enumerate())
        with shop.worker(grace=1):
            assert set(threading.enumerate()) <= initial_threads
            task.enqueue()
            task.using(queue="other").enqueue()
        shop.drain(queues=["other"])
        assert (threads, len(sandbox.enqueued())) == ([threading.current_thread()], 2)

    def test_pytest_failure_in_a_handler_propagates_instead_of_retrying(self, shop, sandbox):
        shop.task(name="task")(lambda: pytest.fail("stop")).enqueue()
        with pytest.raises(pytest.fail.Exception):
            sandbox.run()

    def test_enqueued_rejects_a_plain_function(self, sandbox):
        with pytest.raises(sendoff.ConfigurationError, match="is not a task"):
            sandbox.enqueued(print)


def test_exit_restores_the_store_and_keeps_new_queue_declarations(shop):
    calls = []
    task = shop.task(name="task")(lambda name: calls.append(name))
    with Sandbox(shop):
        shop.queue("default", capacity=7)
        task.enqueue("in the sandbox")
    task.enqueue("outside")
    shop.drain()
    assert (calls, shop.status()[0].capacity) == (["outside"], 7)
