"""current().complete(tx=...): the job and the handler's rows commit together."""

import sqlite3
import threading
from contextlib import closing

import pytest

import sendoff
from sendoff.core.claim import Deregistration
from tests.stores.database import atransaction, connect, transaction
from tests.support.waiting import get_queue_status, wait_until

pytestmark = pytest.mark.stores("sqlite", "postgres")


@pytest.fixture(params=["sync", "async"])
def make_task(request, app, url, read_rows):
    """A task that writes a row and completes, calling the `before`, `inside` and `after` hooks."""

    def make(before=lambda: None, inside=lambda: None, after=lambda: None, **options):
        def write(number: int) -> int:
            before()
            with transaction(url) as tx:
                sendoff.current().complete(tx=tx, result=number * 2)
                tx.execute(f"INSERT INTO app_rows VALUES ({number})")
                inside()
            after()
            return -1

        async def awrite(number: int) -> int:
            before()
            async with atransaction(url) as tx:
                await tx.execute(f"INSERT INTO app_rows VALUES ({number})")
                await sendoff.current().acomplete(tx=tx, result=number * 2)
                inside()
            after()
            return -1

        handler = write if request.param == "sync" else awrite
        return app.task(handler, name="write", retry=sendoff.Retry(3, base=0), **options)

    return make


def fail_first_attempt():
    if sendoff.current().attempt == 1:
        raise OSError("lost")


def test_commit_finishes_the_job_and_frees_its_key_and_capacity(app, make_task, read_rows):
    app.queue("default", capacity=3, overflow="reject")
    write = make_task().using(order_key="key")
    for start in (0, 3):
        app.enqueue_many(map(write.job, range(start, start + 3)))
        app.drain()
    assert (read_rows(), app.jobs()) == (list(range(6)), [])


@pytest.mark.parametrize(("hook_name", "attempts"), [("inside", 2), ("after", 1)])
def test_failure_around_the_commit_leaves_one_effect(
    app, make_task, read_rows, hook_name, attempts
):
    handle = make_task(**{hook_name: fail_first_attempt}, keep=60).enqueue(21)
    app.drain()
    assert (read_rows(), handle.result(0)) == ([21], 42)
    assert app.jobs()[0].attempts == attempts


def test_lost_claim_raises_and_leaves_one_effect(app, make_task, read_rows, calls):
    def lose_the_first_claim():
        calls.append(sendoff.current().id)
        if len(calls) == 1:
            store = app._get_store()
            [holder] = store.list_workers()
            store.deregister_worker(Deregistration(holder.id, crashed=True))

    make_task(before=lose_the_first_claim).enqueue(1)
    with app.worker():
        wait_until(lambda: not app.jobs())
    assert (read_rows(), len(calls)) == ([1], 2)


def test_rollback_is_a_failed_attempt_even_if_the_handler_returns(app, url):
    @app.task(name="undo", retry=sendoff.Retry(attempts=1))
    def roll_back() -> None:
        with transaction(url) as tx:
            sendoff.current().complete(tx=tx)
            tx.rollback()

    roll_back.enqueue()
    app.drain()
    [job] = app.jobs(state="dead")
    assert "did not commit" in job.failures[0].error


def test_second_complete_raises(app, url, calls):
    @app.task(name="twice")
    def complete_twice() -> None:
        for _ in range(2):
            with transaction(url) as tx:
                try:
                    calls.append(sendoff.current().complete(tx=tx))
                except sendoff.ClaimLost as error:
                    calls.append(type(error))

    complete_twice.enqueue()
    app.drain()
    assert (calls, app.jobs()) == ([None, sendoff.ClaimLost], [])


def test_follow_up_job_takes_the_capacity_that_complete_frees(app, url, calls):
    app.queue("default", capacity=1, overflow="reject")

    @app.task(name="chain", retry=sendoff.Retry(attempts=1))
    def chain(remaining_count: int) -> None:
        calls.append(remaining_count)
        with transaction(url) as tx:
            sendoff.current().complete(tx=tx)
            if remaining_count:
                chain.using(tx=tx, order_key="key").enqueue(remaining_count - 1)

    chain.enqueue(3)
    app.drain()
    assert calls == [3, 2, 1, 0]


def test_batch_completes_all_of_its_jobs_and_is_not_repeated(app, url, read_rows, calls):
    @app.batch(name="write", size=5)
    def write(numbers: list[int]) -> None:
        calls.append(numbers)
        with transaction(url) as tx:
            for number in numbers:
                tx.execute(f"INSERT INTO app_rows VALUES ({number})")
            sendoff.current().complete(tx=tx)
        raise OSError("after the commit")

    app.enqueue_many(map(write.job, range(5)))
    app.drain()
    assert (read_rows(), app.jobs()) == (list(range(5)), [])
    assert calls == [list(range(5))]


@pytest.mark.stores("postgres")
@pytest.mark.parametrize("end_method", ["commit", "rollback"])
def test_transaction_that_outlives_its_handler_stalls_only_its_key(
    app, url, record_call, calls, end_method
):
    returned = threading.Event()

    @app.task(name="linger", retry=sendoff.Retry(attempts=1), on_dead="continue")
    def leave_transaction_open() -> None:
        sendoff.current().complete(tx=tx)
        returned.set()

    leave_transaction_open.using(order_key="key").enqueue()
    with closing(connect(url)) as tx, app.worker():
        assert returned.wait(60)
        record_call.using(order_key="key").enqueue("same key")
        record_call.using(order_key="other").enqueue("other key")
        assert wait_until(lambda: calls) == ["other key"]
        getattr(tx, end_method)()
        wait_until(lambda: len(calls) == 2)
    assert get_queue_status(app).dead == (end_method == "rollback")


@pytest.mark.stores("memory", "sqlite", "postgres")
def test_transaction_on_another_database_finishes_nothing(app):
    @app.task(name="stray", retry=sendoff.Retry(attempts=1))
    def complete_elsewhere() -> None:
        with closing(sqlite3.connect(":memory:")) as tx:
            sendoff.current().complete(tx=tx)

    complete_elsewhere.enqueue()
    app.drain()
    assert "another database" in app.jobs(state="dead")[0].failures[0].error
