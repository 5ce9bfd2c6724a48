"""Debounce follows the sandbox's clock and transactions."""

import sqlite3
from contextlib import closing

import pytest

import sendoff


@pytest.fixture
def save(shop, calls):
    task = shop.task(lambda value: calls.append(value), name="save")
    return task.using(debounce_key="key", debounce_delay=5, debounce_max_delay=12)


def test_continuous_enqueues_run_at_each_max_delay(sandbox, save, calls):
    for second in range(24):
        save.enqueue(second)
        sandbox.advance(1)
    assert calls == [11, 23]
    assert [job.debounce_key for job in sandbox.enqueued(save)] == ["key", "key"]


@pytest.mark.stores("memory")
def test_a_rolled_back_enqueue_replaces_nothing(sandbox, save, calls):
    save.enqueue("committed")
    with closing(sqlite3.connect(":memory:")) as tx:
        save.using(tx=tx).enqueue("rolled back")
        tx.rollback()
        sandbox.advance(5)
    assert calls == ["committed"]


@pytest.mark.stores("memory")
def test_a_handler_that_waits_for_its_own_key_gets_an_error(shop, sandbox):
    @shop.task(keep=60, retry=sendoff.Retry(attempts=1))
    def wait_for_successor(is_first: bool) -> None:
        if is_first:
            debounced.enqueue(False).result()

    debounced = wait_for_successor.using(debounce_key="key")
    debounced.enqueue(True)
    sandbox.run()
    [error] = sandbox.errors
    assert isinstance(error, sendoff.ResultDeadlock)
    assert "its debounce key is held by job" in str(error)
