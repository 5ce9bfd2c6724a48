"""With `tx`, a job commits or rolls back with the application's rows, on every driver."""

import asyncio
import functools

import pytest

import sendoff
from tests.transactions.drivers import DRIVERS, resolve_awaitable

SPECIAL_CHARACTERS = 'it\'s 100% "$1" :name ? %s \\ \n \0 é 🚀'


@pytest.fixture(params=DRIVERS)
def driver(request):
    return DRIVERS[request.param]


@pytest.fixture
def url(driver, tmp_path, request):
    if driver.store == "postgres":
        return request.getfixturevalue("postgres_url")
    return f"sqlite:///{tmp_path}/jobs.db"


def run_in_event_loop(test):
    return functools.wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


@run_in_event_loop
async def test_job_commits_and_rolls_back_with_application_rows(
    driver, url, app, welcome, users, calls
):
    app.status()
    async with driver.connect(url) as tx:
        for end_transaction, user in [(tx.rollback, "rolled back"), (tx.commit, "committed")]:
            await tx.add_user(user)
            handles = [
                await tx.enqueue(welcome, user),
                await tx.enqueue(
                    welcome, user + SPECIAL_CHARACTERS, priority=-1, order_key="50% :key"
                ),
                *await tx.enqueue_many(
                    app, [welcome.job(user), welcome.job(user + SPECIAL_CHARACTERS)]
                ),
            ]
            assert app.jobs() == users() == []
            await end_transaction()
    assert [job.id for job in app.jobs()] == [handle.id for handle in handles]
    await app.adrain()
    assert (users(), sorted(calls)) == (
        ["committed"],
        ["committed"] * 2 + ["committed" + SPECIAL_CHARACTERS] * 2,
    )


@run_in_event_loop
async def test_enqueue_as_first_statement_begins_the_transaction(
    driver, url, app, welcome, users, calls
):
    async with driver.connect(url) as tx:
        # The first iteration finds an empty database, and the other_urls an existing store.
        for index, end_transaction in enumerate([tx.rollback, tx.commit, tx.rollback, tx.commit]):
            await tx.enqueue(welcome, str(index))
            await tx.add_user(index)
            await end_transaction()
            if index:
                await app.adrain()
    assert users() == calls == ["1", "3"]


@run_in_event_loop
async def test_rejected_enqueues_leave_the_transaction_usable(
    driver, url, app, welcome, users, calls
):
    for overflow in ("reject", "block", "shed"):
        app.queue(overflow, capacity=1, overflow=overflow)
    async with driver.connect(url) as tx:
        await tx.add_user("before")
        first = await tx.enqueue(welcome, "once", idempotency_key="key")
        duplicate = await tx.enqueue(welcome, "twice", idempotency_key="key")
        assert (duplicate.id, duplicate.admission) == (first.id, "duplicate")
        with pytest.raises(sendoff.InvalidJob):
            await tx.enqueue(welcome, "\ud800")
        for queue in ("reject", "block"):
            await tx.enqueue(welcome, queue, queue=queue)
            full_queue_task = welcome.using(queue=queue, block_for=0.01)
            with pytest.raises(sendoff.QueueFull):
                await tx.enqueue_many(app, [welcome.job("half"), full_queue_task.job("too many")])
        handles = [await tx.enqueue(welcome, "shed", queue="shed") for _ in range(2)]
        assert [handle.admission for handle in handles] == ["accepted", "shed"]
        await tx.add_user("after")
        await tx.commit()
    await app.adrain()
    assert (users(), sorted(calls)) == (["after", "before"], ["block", "once", "reject", "shed"])


@run_in_event_loop
async def test_incompatible_tx_is_rejected_and_stays_usable(
    driver, url, app, welcome, users, tmp_path, request
):
    other_urls = ["memory://", f"sqlite:///{tmp_path}/other.db"]
    if driver.store == "postgres":
        other_urls.append(request.getfixturevalue("other_database"))
    async with driver.connect(url) as tx:
        await tx.add_user("before")
        for other_url in other_urls:
            other_app = sendoff.App(other_url)
            with pytest.raises(sendoff.TransactionError, match=r"another database|memory"):
                await tx.enqueue(other_app.task(welcome.__wrapped__), "lost")
            assert other_app.jobs() == []
            other_app.close()
        if tx.is_async:
            with pytest.raises(sendoff.TransactionError, match="await aenqueue"):
                welcome.using(tx=tx.connection).enqueue("lost")
        await tx.add_user("after")
        await tx.commit()
    assert (users(), app.jobs()) == (["after", "before"], [])


@run_in_event_loop
async def test_signal_and_step_commit_and_roll_back_with_application_rows(driver, url, app, users):
    async def add_user(name: str) -> str:
        step = sendoff.current()
        async with driver.connect(url) as tx:
            await tx.add_user(f"attempt {step.attempt}")
            complete = step.acomplete if tx.is_async else step.complete
            await resolve_awaitable(complete(tx=tx.connection, result=name))
            await (tx.rollback if step.attempt == 1 else tx.commit)()

    @app.workflow(retry=sendoff.Retry(base=0))
    async def register(workflow):
        return await workflow.arun_step("add", add_user, await workflow.await_for_signal("name"))

    handle = await register.aenqueue()
    async with driver.connect(url) as tx:
        send_signal = handle.asend_signal if tx.is_async else handle.send_signal
        for end_transaction, name in [(tx.rollback, "lost"), (tx.commit, SPECIAL_CHARACTERS)]:
            await resolve_awaitable(send_signal("name", name, tx=tx.connection))
            await end_transaction()
    await app.adrain()
    assert (await handle.aresult(0), users()) == (SPECIAL_CHARACTERS, ["attempt 2"])
