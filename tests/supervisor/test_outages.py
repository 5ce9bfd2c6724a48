"""The database stops, dies, turns read-only, stays locked or runs out of disk."""

import os
import secrets
import time
from contextlib import closing
from itertools import count

import pytest

import sendoff
from tests.supervisor.cluster import SHORT_LEASE, is_alive
from tests.support.waiting import wait_until

FILL_THE_DISK = """
import os, resource, threading, time

def apply_limit():
    unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
    while not os.path.exists("disk-is-full"):
        time.sleep(0.01)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, unlimited[1]))
    print("the disk is full", flush=True)
    while os.path.exists("disk-is-full"):
        time.sleep(0.01)
    resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)

threading.Thread(target=apply_limit, daemon=True).start()
"""
ENQUEUE_UNTIL_REFUSED = """
import itertools, resource, sendoff, time

@sendoff.App().task(name="quick")
def quick(label: str): ...

def enqueue(label):
    quick.using(headers={"padding": "x" * 10_000}).enqueue(label)
    print("accepted", label, flush=True)

try:
    for number in itertools.count():
        enqueue(str(number))
except sendoff.StoreError as error:
    print("refused:", error, flush=True)
while resource.getrlimit(resource.RLIMIT_FSIZE)[0] == 500_000:
    time.sleep(0.01)
enqueue("afterwards")
"""


def occupy_two_workers(cluster):
    cluster.add_code('app.queue("default", concurrency=2)')
    cluster.enqueue("hold", *range(4))
    workers = [cluster.start_worker(), cluster.start_worker()]
    cluster.wait_for("start", count=4)
    return workers


def assert_no_job_was_lost(cluster, workers):
    cluster.wait_for_lease_expiry()
    cluster.release()
    cluster.enqueue("quick", 4)
    cluster.wait_until_empty()
    assert (
        sorted(cluster.list_labels("start")) == sorted(cluster.list_labels("end")) == list("01234")
    )
    assert all(is_alive(event.pid) for event in cluster.list_events("start"))
    assert all(worker.poll() is None for worker in workers)


@pytest.mark.parametrize("fault", ["stop", "kill"])
def test_workers_survive_an_outage_and_store_the_outcomes_they_held(
    own_cluster, own_postgres, fault
):
    workers = occupy_two_workers(own_cluster)
    getattr(own_postgres, fault)()
    for label in "012":
        own_cluster.release(label)
    own_cluster.wait_for("end", count=3)
    with pytest.raises(sendoff.StoreError):
        own_cluster.enqueue("quick", "refused")
    time.sleep(SHORT_LEASE + 1)  # The length of the outage.
    own_postgres.start()
    assert_no_job_was_lost(own_cluster, workers)


def test_child_that_dies_during_an_outage_is_replaced_afterwards(own_cluster, own_postgres):
    own_cluster.enqueue("hold")
    worker = own_cluster.start_worker()
    child = own_cluster.wait_for("start").pid
    own_postgres.kill()
    os.kill(child, 9)
    wait_until(lambda: worker.output.count("cannot connect") >= 3)
    own_postgres.start()
    own_cluster.release()
    own_cluster.wait_until_empty()
    assert [event.attempt for event in own_cluster.list_events("end")] == [1]


def test_without_its_server_a_worker_still_stops_and_a_new_one_fails(own_cluster, own_postgres):
    own_cluster.enqueue("hold")
    worker = own_cluster.start_worker("--grace", 0)
    own_cluster.wait_for("start")
    own_postgres.stop()
    worker.terminate()
    new_worker = own_cluster.start_worker()
    assert (worker.wait(30), new_worker.wait(30)) == (0, 1)
    assert "cannot connect" in new_worker.output


def test_work_resumes_when_a_read_only_server_takes_writes_again(own_cluster, own_postgres):
    def set_read_only(value):
        # A session keeps the setting that it started with, so only a new one can write.
        own_cluster.execute(
            "SET TRANSACTION READ WRITE; "
            f"ALTER DATABASE postgres SET default_transaction_read_only = {value}"
        )

    workers = occupy_two_workers(own_cluster)
    set_read_only("on")
    own_postgres.stop()
    own_postgres.start()
    own_cluster.release("0")
    with pytest.raises(sendoff.StoreError, match="read-only"):
        own_cluster.enqueue("quick", "refused")
    wait_until(lambda: own_postgres.log().count("in a read-only transaction") > 30)
    set_read_only("off")
    assert_no_job_was_lost(own_cluster, workers)


@pytest.mark.stores("sqlite")
def test_no_worker_is_declared_dead_while_the_application_holds_the_write_lock(cluster):
    workers = occupy_two_workers(cluster)
    with closing(cluster.connect()) as connection:
        connection.execute("BEGIN IMMEDIATE")
        cluster.release("0")
        time.sleep(2 * SHORT_LEASE)  # The length of the fault.
    assert_no_job_was_lost(cluster, workers)
    assert not any("database is locked" in worker.output for worker in workers)


@pytest.mark.stores("sqlite")
def test_full_disk_under_sqlite_refuses_new_jobs_and_loses_none(cluster):
    cluster.add_to_every_process(FILL_THE_DISK)
    cluster.enqueue("hold")
    worker = cluster.start_worker()
    cluster.wait_for("start")
    marker = cluster.project.write_file("disk-is-full", "")
    wait_until(lambda: worker.output.count("the disk is full") == 2)
    script = cluster.project.write_file("fill.py", ENQUEUE_UNTIL_REFUSED)
    producer = cluster.project.start_python(script)
    wait_until(lambda: "refused:" in producer.output)
    cluster.release()
    wait_until(lambda: "the store is unavailable" in worker.output)
    marker.unlink()
    assert producer.wait(30) == 0
    cluster.wait_until_empty()
    accepted = [line.split()[1] for line in producer.output.splitlines() if "accepted" in line]
    assert sorted(cluster.list_labels("end")) == sorted(["hold", *accepted])
    assert cluster.execute("PRAGMA integrity_check") == [("ok",)]


def test_full_disk_under_postgresql_refuses_new_jobs_and_loses_none(own_cluster, own_postgres):
    own_postgres.stop()
    # Just above a WAL segment, so that it is the jobs' table that cannot grow.
    own_postgres.start(max_file_bytes=17 * 2**20)
    own_cluster.enqueue("hold")
    own_cluster.start_worker()
    own_cluster.wait_for("start")
    own_cluster.app.pause("default")
    with pytest.raises(sendoff.StoreError, match="could not extend file"):
        for refused in count():
            own_cluster.enqueue(
                "quick", *[refused] * 50, headers={"padding": secrets.token_hex(8000)}
            )
    own_postgres.stop()
    own_postgres.start()
    own_cluster.release()
    own_cluster.app.resume("default")
    own_cluster.wait_until_empty()
    assert sorted(own_cluster.list_labels("end")) == sorted(
        ["hold", *map(str, [*range(refused)] * 50)]
    )
