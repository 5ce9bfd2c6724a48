"""Workers and the sandbox apply partitions to jobs, batches and deliveries."""

import json
import signal
import threading
from collections import Counter

import pytest

import sendoff
from sendoff.core.cloudevents import InvalidEvent, build_attributes, decode_binary_event
from sendoff.testing import Sandbox
from tests.support.waiting import get_queue_status, wait_until

# A job holds one of its partition's lock files while it runs. A killed process releases its locks.
LOCKING_APP = """
import fcntl, os, time
import sendoff

app = sendoff.App()

def log_event(event):
    with open("events.log", "a") as log:
        log.write(f"{event}\\n")

@app.task(name="hold_slot")
def hold_slot() -> None:
    key = sendoff.current().partition_key
    for index in range(2):
        with open(f"{key}.{index}.lock", "w") as lock_file:
            try:
                fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            log_event(f"slot {index}")
            time.sleep(0.02)
            if sendoff.current().id % 70 == 0 and not os.path.exists(
                marker := f"{sendoff.current().id}.crashed"
            ):
                open(marker, "w").close()
                log_event("crash")
                os._exit(1)
            return
    log_event("exceeded")
"""


@pytest.mark.stores("sqlite", "postgres")
def test_concurrency_holds_with_several_workers_and_crashes(app, url, project):
    project.use_store(url)
    project.write_file("locking.py", LOCKING_APP)
    app.queue("default", partition_concurrency=2)
    task = app.task(lambda: None, name="hold_slot")
    app.enqueue_many(task.using(partition_key="abc"[index % 3]).job() for index in range(180))
    workers = [project.start_sendoff("worker", "locking:app") for _ in range(3)]
    wait_until(lambda: not app.jobs(), timeout=100)
    for worker in workers:
        worker.send_signal(signal.SIGTERM)
    events = Counter(project.read_lines("events.log"))
    assert events.keys() == {"slot 0", "slot 1", "crash"}


def test_worker_alternates_between_partitions(app, calls):
    @app.task
    def record_key() -> None:
        calls.append(sendoff.current().partition_key)

    app.queue("default", concurrency=1)
    for key in ("a", "b", None):
        app.enqueue_many(record_key.using(partition_key=key).job() for _ in range(200))
    app.drain()
    assert calls == [None, "a", "b"] * 200


def test_released_prefetched_jobs_keep_their_turn(app, calls):
    unblocked = threading.Event()

    @app.task
    def record_key(blocks: bool) -> None:
        calls.append(sendoff.current().partition_key)
        if blocks:
            unblocked.wait(30)

    app.queue("default", concurrency=1)
    keys = [f"{index:03}" for index in range(101)] * 3
    app.enqueue_many(
        record_key.using(partition_key=key).job(index == 150) for index, key in enumerate(keys)
    )
    with app.worker():
        wait_until(lambda: len(calls) == 151 and get_queue_status(app).running == 1)
        unblocked.set()
        wait_until(lambda: len(calls) == len(keys))
    assert calls == keys


def test_worker_resumes_claims_after_prefetching_up_to_the_concurrency(app, record_call, calls):
    app.queue("default", concurrency=1, partition_concurrency=2)
    app.enqueue_many(
        record_call.using(partition_key=str(index % 10)).job(index) for index in range(400)
    )
    with app.worker():
        wait_until(lambda: len(calls) == 400)
    for remainder in range(10):
        assert [index for index in calls if index % 10 == remainder] == [*range(remainder, 400, 10)]


def test_drain_waits_for_a_throttled_partition_but_not_for_a_paused_one(app, record_call, calls):
    app.queue("default", partition_rate="1/s")
    app.configure_partition("default", "fast", rate="50/s")
    app.configure_partition("default", "paused", paused=True)
    app.enqueue_many(
        record_call.using(partition_key=key).job(key) for key in ["fast", "paused"] * 5
    )
    app.drain()
    assert calls == ["fast"] * 5


def test_retrying_job_holds_no_slot(app, record_call, calls):
    @app.task(retry=sendoff.Retry(base=3600, cap=3600))
    def fail() -> None:
        raise OSError

    app.queue("default", partition_concurrency=1)
    fail.using(partition_key="a").enqueue()
    record_call.using(partition_key="a").enqueue(1)
    app.drain()
    assert calls == [1]


def test_batch_is_filled_round_robin_within_the_limits(app, calls):
    @app.batch(size=10)
    def record_batch(keys: list[str]) -> None:
        calls.append("".join(keys))

    app.queue("default", concurrency=1, partition_concurrency=2)
    app.enqueue_many(record_batch.using(partition_key=key).job(key) for key in "aaaabbbb")
    app.drain()
    assert calls == ["abab", "abab"]


def test_deliveries_inherit_the_partition_key(app, calls):
    orders = app.exchange("orders")

    @orders.subscribe("#")
    def record_key(number: int) -> None:
        calls.append((number, sendoff.current().partition_key))

    for number, key in enumerate(["a", "b", None]):
        orders.using(partition_key=key).publish("created", number)
    app.drain()
    assert sorted(calls) == [(0, "a"), (1, "b"), (2, None)]


def test_partition_key_has_its_own_bus_attribute():
    def decode_event(**attributes):
        attributes |= {"id": "1", "source": "shop"}
        return decode_binary_event(attributes, None, b"{}", "orders", "created", {})

    message = decode_event(sendoffpartition="acme", partitionkey="order:7")
    assert (message.partition_key, message.order_key) == ("acme", "order:7")
    assert message.attributes == {}
    assert build_attributes(message)["sendoffpartition"] == "acme"
    with pytest.raises(InvalidEvent, match="sendoffpartition"):
        decode_event(sendoffpartition="x" * 2000)


@pytest.mark.stores("sqlite")
def test_cli_accepts_the_partition_key(app, url, project):
    project.use_store(url)
    app.status()
    line = json.dumps({"task": "send", "arguments": {}, "partition_key": "b"})
    assert project.run_sendoff("enqueue", "send", "--partition-key", "a").returncode == 0
    assert project.run_sendoff("enqueue", "--file", "-", input=line).returncode == 0
    assert [job.partition_key for job in app.jobs()] == ["a", "b"]


def test_sandbox_applies_the_partition_rate(calls):
    app = sendoff.App("memory://")
    app.queue("default", partition_rate="10/s")

    @app.task
    def record_key() -> None:
        calls.append(sendoff.current().partition_key)

    with Sandbox(app) as sandbox:
        app.enqueue_many(record_key.using(partition_key=key).job() for key in "ab" * 100)
        assert sandbox.enqueued(record_key)[0].partition_key == "a"
        sandbox.advance(5)
    assert Counter(calls) == pytest.approx({"a": 50, "b": 50}, rel=0.05)
