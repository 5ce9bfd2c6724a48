"""Cancelling prefetched jobs, and reusing the idempotency key of a deleted job."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import sendoff
from sendoff.app import cancellation
from sendoff.core.cancellation import CancellationResponse
from sendoff.worker import poller
from tests.stores.manual_worker import ManualWorker
from tests.support.waiting import get_queue_status, wait_until


@pytest.fixture
def prefetched_handles(app, latch, calls, monkeypatch):
    """The handles of jobs that a worker has claimed, and that wait behind one blocked job."""
    monkeypatch.setattr(poller, "MAX_BUFFER_AGE", 600)
    monkeypatch.setattr(poller.PrefetchController, "get_claim_size", lambda *_: 100)
    app.queue("default", concurrency=1, capacity=11)

    @app.task
    def send_mail(index: int):
        if index == 0:
            latch.hold()
        calls.append(index)

    handles = app.enqueue_many(map(send_mail.job, range(11)))
    with app.worker():
        latch.wait_for(1)
        assert get_queue_status(app).running == 11
        yield handles
        latch.open()


def test_pause_and_cancel_reach_prefetched_jobs(app, prefetched_handles, latch, calls, record_call):
    app.pause("default")
    assert app.cancel(queue="default") == 10
    app.enqueue_many(record_call.using(block_for=0, delay=600).job(index) for index in range(10))
    latch.open()
    wait_until(lambda: not get_queue_status(app).running)
    assert (calls, len(app.jobs())) == ([0], 10)


def test_handle_cancel_reports_whether_the_job_will_run(app, prefetched_handles, latch, calls):
    with ThreadPoolExecutor(4) as pool:
        handles = [prefetched_handles[index] for index in (0, 3, 3, 3)]
        started_result, *prefetched_results = pool.map(sendoff.Handle.cancel, handles)
    assert (started_result, sorted(prefetched_results)) == (False, [False, False, True])
    latch.open()
    wait_until(lambda: not app.jobs())
    assert calls == [0, 1, 2, 4, 5, 6, 7, 8, 9, 10]


@pytest.mark.stores("sqlite", "postgres")
def test_cancelled_count_is_exact_while_a_worker_runs(app, url, calls):
    @app.task
    def send_mail(index: int):
        calls.append(index)
        time.sleep(0.002)

    app.enqueue_many(map(send_mail.job, range(5000)))
    operator = sendoff.App(url)
    with app.worker():
        wait_until(lambda: len(calls) > 300)
        cancelled_count = operator.cancel(all=True)
    operator.close()
    assert (len(calls) + cancelled_count, app.jobs()) == (5000, [])


def test_job_of_unresponsive_worker_is_not_cancelled(app, record_call, monkeypatch, caplog):
    monkeypatch.setattr(cancellation, "RESPONSE_TIMEOUT", 0)
    handle = record_call.enqueue(1)
    ManualWorker(app).claim()
    assert handle.cancel() is False
    assert "did not respond" in caplog.text
    assert app._get_store().list_cancellation_requests() == []


def test_late_response_deletes_nothing(app, record_call):
    handle, store = record_call.enqueue(1), app._get_store()
    ManualWorker(app).claim()
    [job] = app.jobs()
    store.request_cancellation(7, [handle.id])
    requests = store.list_cancellation_requests(job.worker)
    assert (len(requests), store.close_cancellation(7)) == (1, 0)
    store.respond_to_cancellation(CancellationResponse(job.worker, requests, []))
    assert app.jobs() == [job]


@pytest.mark.parametrize("method", ["cancel", "purge"])
def test_deleting_a_job_frees_only_its_idempotency_key(app, calls, method):
    @app.task
    def send_reminder(revision: int):
        if revision == 1:
            raise sendoff.Permanent("invalid address")
        calls.append(revision)

    keyed, other = (send_reminder.using(idempotency_key=key) for key in ("user:7", "user:8"))
    other.enqueue(0)
    handle = keyed.enqueue(1)
    if method == "purge":
        app.drain()
    assert getattr(app, method)(handle.id) == 1
    assert [keyed.enqueue(2).admission, other.enqueue(3).admission] == ["accepted", "duplicate"]
    app.drain()
    assert sorted(calls) == [0, 2]


def test_purging_an_unroutable_message_frees_its_idempotency_key(app):
    orders = app.exchange("orders").using(idempotency_key="order:7")
    orders.publish("order.created", 7)
    app.drain()
    assert app.purge(task="sendoff:unroutable") == 1
    assert orders.publish("order.created", 7).admission == "accepted"
