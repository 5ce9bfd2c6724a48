"""The limit on a process's running sync handlers, and the selection of queues by pattern."""

import threading
import time

import pytest

import sendoff
from sendoff.worker.limiter import DEFAULT_MAX_CONCURRENCY
from tests.support.waiting import wait_until


def count_handler_threads():
    return sum(thread.name == "sendoff-job" for thread in threading.enumerate())


@pytest.fixture
def blocking_task(app, calls, latch):
    @app.task
    def block(label: str) -> None:
        calls.append(label)
        latch.hold()

    return block


def enqueue_in_queues(app, task, queues, job_count):
    app.enqueue_many(
        task.using(queue=queue).job(queue) for queue in queues for _ in range(job_count)
    )


@pytest.mark.stores("sqlite", "postgres")
def test_default_limit_bounds_the_threads_of_80_busy_queues(app, blocking_task, calls, latch):
    enqueue_in_queues(app, blocking_task, [f"tenant.{index}" for index in range(80)], 3)
    initial_count = count_handler_threads()
    with app.worker():
        wait_until(lambda: len(calls) >= DEFAULT_MAX_CONCURRENCY)
        assert len(set(calls)) == DEFAULT_MAX_CONCURRENCY
        latch.open()
        wait_until(lambda: not app.jobs())
        assert count_handler_threads() - initial_count <= DEFAULT_MAX_CONCURRENCY
    assert len(calls) == 240


@pytest.mark.stores("memory")
def test_default_limit_does_not_override_declared_concurrency(app, blocking_task, calls, latch):
    for queue in "ab":
        app.queue(queue, concurrency=70)
    enqueue_in_queues(app, blocking_task, "ab", 70)
    with app.worker():
        wait_until(lambda: len(calls) == 140)
        latch.open()


@pytest.mark.stores("memory")
def test_slow_queues_leave_threads_for_another_queue(app, blocking_task, record_call, calls, latch):
    enqueue_in_queues(app, blocking_task, "abcd", 30)
    with app.worker():
        wait_until(lambda: len(calls) >= 48)
        record_call.enqueue("quick")
        wait_until(lambda: "quick" in calls)
        latch.open()


def test_explicit_limit_holds_and_is_shared_among_queues(app, calls):
    app.queue("a", concurrency=50)
    running, running_counts = [], []

    @app.task
    def work(label: str) -> None:
        running.append(label)
        running_counts.append(len(running))
        calls.append(label)
        time.sleep(0.06)
        running.pop()

    enqueue_in_queues(app, work, "a", 200)
    enqueue_in_queues(app, work, "bcde", 2)
    with app.worker(max_concurrency=2):
        wait_until(lambda: len(calls) - calls.count("a") == 8)
    assert max(running_counts) == 2
    assert calls.count("a") < 100


@pytest.mark.stores("memory")
def test_async_handlers_are_not_limited(app, blocking_task, calls, latch):
    @app.task(queue="async")
    async def record_async() -> None:
        calls.append("async")

    blocking_task.enqueue("sync")
    with app.worker(max_concurrency=1):
        wait_until(lambda: calls)
        record_async.enqueue()
        wait_until(lambda: "async" in calls)
        latch.open()


@pytest.mark.stores("memory")
@pytest.mark.parametrize("child_queue", ["default", "children"])
def test_handler_that_waits_for_a_result_lends_its_permit(app, child_queue):
    @app.task(queue=child_queue, keep=60)
    def double(number: int) -> int:
        return 2 * number

    @app.task(keep=60)
    def delegate(number: int) -> int:
        return double.enqueue(number).result(timeout=30)

    handles = [delegate.enqueue(number) for number in range(3)]
    with app.worker(max_concurrency=1):
        assert [handle.result(timeout=30) for handle in handles] == [0, 2, 4]


@pytest.mark.stores("memory")
@pytest.mark.parametrize("value", [0, -1, 1.5, "4"])
def test_invalid_limit_is_refused(app, value):
    with pytest.raises(sendoff.ConfigurationError, match="max_concurrency"):
        app.worker(max_concurrency=value).__enter__()


def test_pattern_selects_existing_and_later_queues(app, record_call, calls):
    enqueue_in_queues(app, record_call, ["tenant.a", "tenants", "a[1]x", "a1x", "mail"], 1)
    with app.worker(queues=["tenant.*", "a[1]*", "mail"]):
        wait_until(lambda: len(calls) == 3)
        enqueue_in_queues(app, record_call, ["tenant.b"], 1)
        wait_until(lambda: len(calls) == 4)
    app.drain(queues="unused.*")
    assert sorted(calls) == ["a[1]x", "mail", "tenant.a", "tenant.b"]
