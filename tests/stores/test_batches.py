import asyncio

import pytest

import sendoff


@pytest.fixture(params=["sync", "async"])
def make_batch(request, app, calls):
    """A batch task that adds each list to `calls`, and raises if the list contains `bad`."""

    def make(size, bad=None, **options):
        def record(numbers: list[int]) -> None:
            calls.append(numbers)
            if bad in numbers:
                raise ValueError(f"{bad} is bad")

        async def arecord(numbers: list[int]) -> None:
            await asyncio.sleep(0)
            record(numbers)

        handler = record if request.param == "sync" else arecord
        return app.batch(name="record", size=size, **options)(handler)

    return make


def test_items_are_handled_together_up_to_the_size(app, make_batch, calls):
    app.queue("default", concurrency=1)
    record = make_batch(size=4)
    for number in range(10):
        record.enqueue(number)
    app.drain()
    assert calls == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert app.jobs() == []


def test_only_the_failing_item_uses_attempts(app, make_batch, calls):
    record = make_batch(size=5, bad=3, keep=60, retry=sendoff.Retry(attempts=2, base=0))
    handles = app.enqueue_many(map(record.job, range(5)))
    app.drain()
    assert calls[0] == [0, 1, 2, 3, 4]
    assert sorted(calls[1:]) == [[0], [1], [2], [3], [3], [4]]
    assert [(job.state, len(job.failures)) for job in app.jobs()] == [
        ("dead", 2) if number == 3 else ("done", 0) for number in range(5)
    ]
    assert handles[0].result(0) is None


def test_failing_item_blocks_only_its_order_key(app, make_batch, calls):
    record = make_batch(size=10, bad=2, retry=sendoff.Retry(attempts=1))
    app.enqueue_many(record.using(order_key=f"{number % 2}").job(number) for number in range(8))
    app.drain()
    handled = [number for numbers in calls if 2 not in numbers for number in numbers]
    assert sorted(handled, key=lambda number: number % 2) == [0, 1, 3, 5, 7]
    assert [job.state for job in app.jobs()] == ["dead", "waiting", "waiting"]


def test_batch_contains_only_unexpired_items_of_its_task(app, clock, calls):
    record = app.batch(name="record", size=10)(lambda items: calls.extend(items))
    others = []
    other = app.batch(name="other", size=10)(lambda items: others.extend(items))
    for number in range(3):
        app.enqueue_many([record.job(number), other.job(-number), record.using(expires=1).job(99)])
    clock.advance(2)
    app.drain()
    assert (sorted(calls), sorted(others)) == ([0, 1, 2], [-2, -1, 0])
    assert [job.state for job in app.jobs()] == ["dead"] * 3


def test_batch_that_times_out_is_retried_individually(app, calls):
    @app.batch(name="record", size=3, timeout=0.05, retry=sendoff.Retry(attempts=1))
    async def record(numbers: list[int]) -> None:
        if 1 in numbers:
            await asyncio.Event().wait()
        calls.extend(numbers)

    app.enqueue_many(map(record.job, range(3)))
    app.drain()
    [dead] = app.jobs()
    assert sorted(calls) == [0, 2]
    assert "exceeded" in dead.failures[0].error
