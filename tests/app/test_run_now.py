"""Making delayed and retrying jobs due."""

import asyncio

import pytest

import sendoff
from tests.stores.database import transaction


def test_delayed_job_runs_now(app, record_call, calls):
    first, _ = (record_call.using(delay=600).enqueue(index) for index in range(2))
    assert (first.run_now(), first.run_now()) == (True, False)
    app.drain()
    assert (calls, first.run_now()) == ([0], False)
    assert asyncio.run(app.arun_now(queue="default")) == 1


def test_retry_runs_now_with_its_attempt_count_and_before_its_key(app, calls):
    @app.task
    def send_mail(index: int):
        calls.append((index, sendoff.current().attempt))
        if calls == [(0, 1)]:
            raise sendoff.RetryIn(600)

    first, second = (send_mail.using(order_key="key").enqueue(index) for index in range(2))
    app.drain()
    assert (second.run_now(), first.run_now()) == (False, True)
    app.drain()
    assert calls == [(0, 1), (0, 2), (1, 1)]


def test_replaced_job_makes_its_replacement_due(app, record_call, calls):
    debounced = record_call.using(debounce_key="key", debounce_delay=600)
    first, _ = debounced.enqueue(1), debounced.enqueue(2)
    assert first.run_now() is True
    app.drain()
    assert calls == [2]


@pytest.mark.stores("memory")
def test_selection_must_be_explicit(app):
    with pytest.raises(sendoff.ConfigurationError, match="no jobs are selected"):
        app.run_now()
    with pytest.raises(sendoff.ConfigurationError, match="partition_key"):
        app.run_now(partition_key=None)


@pytest.mark.stores("sqlite", "postgres")
@pytest.mark.parametrize(("ending", "expected_calls"), [("commit", [1]), ("rollback", [2])])
def test_changes_follow_their_transaction(app, url, record_call, calls, ending, expected_calls):
    handle = record_call.using(delay=600).enqueue(1)
    record_call.using(partition_key="acme").enqueue(2)
    with transaction(url) as tx:
        assert handle.run_now(tx=tx) is True
        app.configure_partition("default", "acme", paused=True, tx=tx)
        getattr(tx, ending)()
    app.drain()
    assert calls == expected_calls
