"""Declarations in a TaskRegistry, and the Apps that include it."""

import asyncio
from contextlib import closing

import pytest

import sendoff
from sendoff.testing import Sandbox


@pytest.fixture
def registry():
    return sendoff.TaskRegistry()


@pytest.fixture
def double(registry):
    @registry.task(name="double", keep=60)
    def double(value: int) -> int:
        return value * 2

    return double


def create_app(registry, url="memory://", **options):
    app = sendoff.App(url, **options)
    app.include_registry(registry)
    return app


def test_every_kind_of_declaration_reaches_the_app(url, registry, double, calls):
    registry.queue("hits", capacity=5)
    orders = registry.exchange("orders")
    urgent_double = double.using(priority=5)

    @registry.batch(size=10, queue="hits")
    def record_hits(hits: list[str]) -> None:
        calls.extend(hits)

    @orders.subscribe("order.*")
    def ship_order(order_id: int) -> None:
        calls.append(order_id)

    with closing(create_app(registry, url, name="shop")) as app:
        handles = [urgent_double.enqueue(1), asyncio.run(double.aenqueue(2))]
        handles += app.enqueue_many([double.job(3), record_hits.job("hit")])[:1]
        orders.using(order_key="a").publish("order.new", 7)
        assert app.jobs(handles[0].id)[0].priority == 5
        app.drain()
        assert [handle.result(0) for handle in handles] == [2, 4, 6]
        assert sorted(calls, key=str) == [7, "hit"]
        assert {status.name: status.capacity for status in app.status()}["hits"] == 5


def test_jobs_belong_to_the_named_app_that_includes_the_registry(tmp_path, registry, double):
    url = f"sqlite:///{tmp_path}/jobs.db"
    with closing(create_app(registry, url, name="shop")) as shop:
        double.enqueue(1)
        shop.enqueue_many([double.job(2)])
        with closing(create_app(registry, url, name="billing")) as billing:
            billing.drain()
        assert [job.state for job in shop.jobs()] == ["ready", "ready"]


def test_schedule_and_hook_run_in_the_sandbox(registry, double, calls):
    registry.cron("@hourly", double.job(1))

    @registry.around_job
    def record_task(job):
        calls.append(job.task)
        yield

    with Sandbox(create_app(registry)) as sandbox:
        sandbox.advance(7200)
    assert calls == ["double", "double"]


def test_app_that_is_created_inside_a_sandbox_does_not_bypass_it(registry, double):
    with Sandbox(create_app(registry)) as sandbox:
        later_app = create_app(registry)
        double.enqueue(1)
        assert (len(sandbox.enqueued(double)), later_app.jobs()) == (1, [])
    double.enqueue(2)
    assert len(later_app.jobs()) == 1


def test_declaration_after_the_inclusion_reaches_the_app(registry):
    app = create_app(registry)
    app.include_registry(registry)
    handle = registry.task(lambda: 7, name="late", keep=60).enqueue()
    app.drain()
    assert handle.result(0) == 7


def test_task_enqueues_through_the_latest_app_and_a_handler_through_its_own(registry, double):
    @registry.task
    def enqueue_child() -> None:
        double.enqueue(1)

    first_app = create_app(registry)
    enqueue_child.enqueue()
    first_handle = double.enqueue(2)
    second_app = create_app(registry)
    double.enqueue(3)
    first_app.drain()
    assert first_handle.result(0) == 4
    assert [job.state for job in first_app.jobs()] == ["done", "done"]
    assert [job.state for job in second_app.jobs()] == ["ready"]


def test_task_uses_the_payload_limit_of_the_app(registry):
    store_text = registry.task(lambda text: None, name="store_text")
    store_text.job("x" * 2000)
    create_app(registry, payload_limit=1024)
    with pytest.raises(sendoff.InvalidJob, match="1,024"):
        store_text.enqueue("x" * 2000)


def test_task_is_callable_but_cannot_enqueue_before_the_inclusion(registry, double):
    assert double(2) == 4
    with pytest.raises(sendoff.ConfigurationError, match=r"app\.include_registry"):
        double.enqueue(2)
    with pytest.raises(sendoff.InvalidJob, match=r"app\.include_registry"):
        sendoff.App("memory://").enqueue_many([double.job(2)])


def test_inclusion_refuses_a_duplicate_name_and_another_type(registry, double):
    app = sendoff.App("memory://")
    app.task(lambda: None, name="double")
    with pytest.raises(sendoff.ConfigurationError, match='two tasks are named "double"'):
        app.include_registry(registry)
    with pytest.raises(sendoff.ConfigurationError, match="is not a TaskRegistry"):
        app.include_registry(app)
