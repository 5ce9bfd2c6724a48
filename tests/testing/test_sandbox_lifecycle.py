"""Progress, interruption, run_now and failure callbacks in the sandbox."""

import asyncio
import sqlite3
from contextlib import closing

import pytest

import sendoff
from sendoff.testing import Sandbox


def test_callbacks_run_for_errors_and_expiry(shop, calls):
    @shop.task(retry=sendoff.Retry(attempts=2))
    def ship(order_id: int):
        sendoff.current().set_progress(order_id)
        raise ValueError

    @ship.on_failure(name="refund")
    def refund(failed):
        calls.append((failed.reason, failed.arguments["order_id"]))

    with Sandbox(shop) as sandbox:
        handle = ship.enqueue(1)
        ship.using(expires=0.1).enqueue(2)
        sandbox.advance(60)
        assert sorted(calls) == [("error", 1), ("expired", 2)]
        assert (len(sandbox.enqueued("refund")), handle.get_progress().completed) == (2, 1)


def test_sync_handler_sees_its_own_cancellation(shop, calls):
    @shop.task(keep=60)
    def export_rows():
        calls.append((handle.cancel(interrupt=True), sendoff.current().is_cancelled))

    with Sandbox(shop) as sandbox:
        handle = export_rows.enqueue()
        sandbox.run()
        assert (calls, handle.get_state(), sandbox.errors) == ([(True, True)], "cancelled", [])


def test_async_test_interrupts_a_running_handler(shop):
    started = asyncio.Event()

    @shop.task
    async def export_rows():
        started.set()
        await asyncio.Event().wait()

    async def run_test():
        with Sandbox(shop) as sandbox:
            handle = await export_rows.aenqueue()
            run = asyncio.create_task(sandbox.arun())
            await started.wait()
            assert await handle.acancel(interrupt=True)
            assert (await run, handle.get_state(), sandbox.errors) == (1, "cancelled", [])

    asyncio.run(run_test())


@pytest.mark.parametrize(
    ("ending", "expected"), [("commit", ["delayed"]), ("rollback", ["due"] * 2)]
)
def test_changes_follow_their_transaction(shop, calls, ending, expected):
    @shop.task
    def send_mail(label: str):
        calls.append(label)

    with Sandbox(shop) as sandbox, closing(sqlite3.connect(":memory:")) as connection:
        delayed, due = send_mail.using(delay=600).enqueue("delayed"), send_mail.enqueue("due")
        send_mail.using(partition_key="acme").enqueue("due")
        connection.execute("BEGIN")
        assert delayed.run_now(tx=connection)
        assert due.cancel(tx=connection)
        shop.configure_partition("default", "acme", paused=True, tx=connection)
        getattr(connection, ending)()
        sandbox.run()
    assert calls == expected
