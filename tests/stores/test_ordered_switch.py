"""A key keeps its order when its queue's `ordered` setting changes while it has pending jobs."""

import psycopg
import pytest

import sendoff

pytestmark = pytest.mark.parametrize("was_ordered", [False, True])


@pytest.fixture
def flaky_task(app, calls):
    """Records its argument. The job "first" fails once, and holds its key until it is retried."""
    errors = [sendoff.Permanent()]

    @app.task(name="flaky")
    def flaky_task(value: str) -> None:
        if value == "first" and errors:
            raise errors.pop()
        calls.append(value)

    return flaky_task.using(order_key="a")


def assert_second_job_waits(app, calls):
    app.drain()
    assert calls == []
    assert app.retry(task="flaky") == 1
    app.drain()
    assert calls == ["first", "second"]


def test_delayed_job_keeps_its_order(app, clock, flaky_task, calls, was_ordered):
    app.queue("default", ordered=was_ordered)
    flaky_task.using(delay=60).enqueue("first")
    app.queue("default", ordered=not was_ordered)
    clock.advance(61)
    flaky_task.enqueue("second")
    assert_second_job_waits(app, calls)


def test_dead_job_keeps_its_key(app, flaky_task, calls, was_ordered):
    app.queue("default", ordered=was_ordered)
    flaky_task.enqueue("first")
    app.drain()
    app.queue("default", ordered=not was_ordered)
    flaky_task.enqueue("second")
    assert_second_job_waits(app, calls)


@pytest.mark.stores("postgres")
def test_uncommitted_job_keeps_its_order(app, url, flaky_task, calls, was_ordered):
    app.queue("default", ordered=was_ordered)
    with psycopg.connect(url) as connection:
        flaky_task.using(tx=connection).enqueue("first")
        app.queue("default", ordered=not was_ordered)
        app.drain()
    flaky_task.enqueue("second")
    assert_second_job_waits(app, calls)
