import json

import pytest

import sendoff
from harness.ports import LOOPBACK, find_free_port
from sendoff.core.job import InsertBatch, JobAttributes
from tests.monitoring.helpers import running_worker, take_snapshot, wait_for_explanation
from tests.monitoring.simulated_worker import SimulatedWorker
from tests.stores.manual_worker import ManualWorker
from tests.support.waiting import wait_until

on_durable_stores = pytest.mark.stores("sqlite", "postgres")
# The explanation is built by the same code on every store.
on_sqlite = pytest.mark.stores("sqlite")


def test_unassigned_id_differs_from_a_finished_job(app, record_call):
    job = record_call.enqueue(1)
    app.drain()
    assert "finished" in wait_for_explanation(app, job, "done")
    unrecorded = app.task(lambda: None, name="unrecorded", history=False).enqueue()
    app.drain()
    assert "history=" in wait_for_explanation(app, unrecorded, "gone")
    assert "does not exist" in wait_for_explanation(app, unrecorded.id + 1, "unknown")


def test_retained_job_reports_its_finish_time(app, clock):
    job = app.task(lambda: None, name="kept", keep=3600).enqueue()
    clock.advance(500)
    app.drain()
    clock.advance(40)
    assert "finished 40 s ago" in wait_for_explanation(app, job, "done")


def test_dead_job_and_those_behind_it_name_the_error_and_the_remedy(app, failing_task, record_call):
    dead = failing_task.using(order_key="doc:7").enqueue(3)
    blocked_job = record_call.using(order_key="doc:7").enqueue(1)
    app.drain()
    assert wait_for_explanation(app, blocked_job, "behind-dead-job") == (
        "Job 2 waits behind dead job 1 on key doc:7 (ValueError: no such order 3): "
        "fix the cause and run `sendoff retry 1`, or delete it with `sendoff purge 1`."
    )
    assert (
        "after 1 attempt (ValueError: no such order 3), and holds key doc:7"
        in wait_for_explanation(app, dead, "dead")
    )


def test_retrying_job_and_the_job_it_blocks_report_the_next_attempt(app, clock, record_call):
    @app.task(retry=sendoff.Retry(attempts=8))
    def flaky():
        raise sendoff.RetryIn(100)

    app.queue("default", ordered=True)
    job, blocked_job = flaky.enqueue(), record_call.enqueue(1)
    app.drain()
    clock.advance(60)
    assert "attempt 2 of 8 due in 40 s after" in wait_for_explanation(app, job, "retrying")
    sentence = wait_for_explanation(app, blocked_job, "behind-job")
    assert 'behind job 1 on ordered queue "default", which will be retried' in sentence


def test_scheduled_job_also_reports_a_missing_worker(app, clock, record_call):
    job = record_call.using(delay=7200).enqueue(1)
    sentence = wait_for_explanation(app, job, "scheduled")
    assert "due in 2 h" in sentence
    assert "Once due, it waits because no live worker" in sentence
    with running_worker(app):
        assert "Once due" not in wait_for_explanation(app, job, "scheduled")


@on_sqlite
def test_job_past_its_expiry_will_not_start(app, clock, record_call):
    job = record_call.using(expires=10).enqueue(1)
    clock.advance(15)
    assert "expired 5 s ago" in wait_for_explanation(app, job, "expired")


@on_sqlite
def test_paused_queue_gives_a_command_that_can_be_pasted(app, record_call):
    job = record_call.using(queue="slow mail").enqueue(1)
    app.pause("slow mail")
    assert "`sendoff resume 'slow mail'`" in wait_for_explanation(app, job, "paused")


def test_queue_that_no_worker_serves(app, record_call):
    job = record_call.enqueue(1)
    assert "--queues" not in wait_for_explanation(app, job, "no-worker")
    with running_worker(app, queues=["other"]):
        assert "--queues" in wait_for_explanation(app, job, "no-worker")


@on_durable_stores
def test_task_that_no_worker_has_registered(app, other_app, record_call):
    job = other_app.task(lambda: None, name="newer").enqueue()
    with running_worker(app):
        assert "has registered task newer" in wait_for_explanation(app, job, "unknown-task")


def test_running_job_and_the_backlog_behind_it(app, latch, blocking_task):
    app.queue("default", concurrency=1)
    first, second = blocking_task.enqueue(), blocking_task.enqueue()
    with running_worker(app, latch):
        latch.wait_for(1)
        assert "running attempt 1 on worker" in wait_for_explanation(app, first, "running")
        assert "whose workers have 1 slot" in wait_for_explanation(app, second, "backlog")


@on_sqlite
@pytest.mark.parametrize(
    ("settings", "reason", "expected_text"),
    [
        ({"global_concurrency": 1}, "concurrency-limited", "global_concurrency of 1"),
        ({"rate": "1/h"}, "rate-limited", "rate limited to 1/h"),
        ({"rate": "1000/s", "concurrency": 1}, "backlog", "add workers"),
    ],
)
def test_limit_that_delays_a_job_is_reported(
    app, latch, blocking_task, settings, reason, expected_text
):
    app.queue("default", **settings)
    _, job = blocking_task.enqueue(), blocking_task.enqueue()
    with running_worker(app, latch):
        latch.wait_for(1)
        assert expected_text in wait_for_explanation(app, job, reason)


@on_durable_stores
def test_job_of_a_worker_with_an_expired_lease(app, clock, record_call):
    job = record_call.enqueue(1)
    ManualWorker(app).claim()
    clock.advance(30)
    assert "worker manual, which has sent no heartbeat for 30 s" in wait_for_explanation(
        app, job, "worker-silent"
    )


@on_sqlite
@pytest.mark.parametrize(("crashes", "reason"), [(0, "ready"), (2, "isolated")])
def test_job_that_a_live_worker_has_yet_to_claim(app, record_call, crashes, reason):
    job = record_call.enqueue(1)
    for _ in range(crashes):
        (worker := ManualWorker(app)).claim()
        worker.crash()
    SimulatedWorker(app)
    assert wait_for_explanation(app, job, reason)


def test_message_waits_for_a_worker_and_is_then_unroutable(app):
    app.exchange("orders").publish("paid", 1)
    assert "waits in the outbox" in wait_for_explanation(app, 1, "no-worker")
    app.drain()
    [kept] = app.jobs()
    assert "matched no subscriber" in wait_for_explanation(app, kept, "unroutable")


@on_sqlite
def test_message_that_a_live_worker_has_yet_to_route(app):
    app.exchange("orders").publish("paid", 1)
    SimulatedWorker(app)
    assert "about to route" in wait_for_explanation(app, 1, "outbox")


@on_sqlite
def test_delivery_waits_for_capacity_in_its_subscribers_queue(app):
    orders = app.exchange("orders")
    orders.subscribe("#", name="bill", queue="bills")(lambda body: None)
    app.queue("bills", capacity=1)
    app.pause("bills")
    app.drain()
    orders.publish_many(orders.message("paid", number) for number in range(2))
    app.drain()
    [delivery] = [job for job in app.jobs() if job.queue != "bills"]
    assert 'queue "bills" is full' in wait_for_explanation(app, delivery, "subscriber-full")


@on_sqlite
def test_message_in_a_hub_queue_waits_for_its_receiver(app):
    attributes = JobAttributes("sendoff:publish:orders", "sendoff:hub:depot", order_key="")
    app._get_store().insert_jobs([InsertBatch(attributes, ["{}"])])
    assert 'system "depot" has yet to acknowledge' in wait_for_explanation(app, 1, "undelivered")


def test_message_waits_for_a_bus_that_is_down(tmp_path):
    bus = f"amqp://shop:secret@{LOOPBACK}:{find_free_port()}/"
    app = sendoff.App(f"sqlite:///{tmp_path}/jobs.db", name="shop", bus=bus)
    app.exchange("orders").publish("paid", 1)
    with running_worker(app):
        wait_until(lambda: any(link.state == "down" for link in take_snapshot(app).messages.links))
        sentence = wait_for_explanation(app, 1, "bus")
    app.close()
    assert "waits for the bus" in sentence
    assert "secret" not in sentence


@on_sqlite
def test_command_prints_the_sentence_as_text_and_fails_for_an_unknown_id(
    shop, run_cli, failing_task
):
    failing_task.using(order_key="\x1b[2J[bold]").enqueue(1)
    shop.drain()
    text = run_cli("why 1").text
    assert "[bold]" in text
    assert "\x1b" not in text
    assert run_cli("why 1 --json").json["reason"] == "dead"
    unknown = run_cli("why 2 --json")
    assert (unknown.status, json.loads(unknown.out)["reason"]) == (1, "unknown")
