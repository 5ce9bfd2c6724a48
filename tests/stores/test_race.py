"""Concurrent producers and workers, with slow and rolled-back transactions.

The test checks the invariants on the event log that the processes write.
"""

import os
import signal
from collections import Counter, defaultdict
from itertools import accumulate, pairwise
from pathlib import Path

import pytest

import sendoff
from tests.stores.database import execute
from tests.support.waiting import wait_until

# A longer race: SENDOFF_TEST_RACE_JOBS=20000 pytest <this file>
JOB_COUNT = int(os.environ.get("SENDOFF_TEST_RACE_JOBS", 300))
TIMEOUT = max(100, JOB_COUNT / 10)
PRODUCER_COUNT, WORKER_COUNT = 4, 3
# Must match concurrent_producer.py.
CAPACITY, GLOBAL_CONCURRENCY = 25, 3


def check_invariants(event_log):
    enqueued, committed, finished, idempotency_keys = {}, {}, {}, {}
    running, sequences, names_by_sequence = {}, {}, defaultdict(list)
    for position, (event, *fields) in enumerate(map(str.split, event_log)):
        match event, fields:
            case "enqueue", [name, key]:
                enqueued[name], idempotency_keys[name] = position, key
            case "commit", names:
                committed |= dict.fromkeys(names, position)
            case "start", [name, queue, key]:
                assert name not in finished, f"{name} ran again"
                assert key == "None" or (queue, key) not in running.values(), f"{name} overlaps"
                running[name] = sequences[name] = (queue, key)
                assert (
                    sum(queue == "limited" for queue, _ in running.values()) <= GLOBAL_CONCURRENCY
                )
                if key != "None":
                    names_by_sequence[queue, key].append(name)
            case "fail" | "finish", [name]:
                del running[name]
                if event == "finish":
                    finished[name] = position

    assert finished.keys() == committed.keys()
    keys = Counter(idempotency_keys[name] for name in committed if idempotency_keys[name] != "None")
    assert set(keys.values()) == {1}

    for names in names_by_sequence.values():
        newest, in_commit = names[0], {}
        for previous, name in pairwise(names):
            assert name == previous or finished[previous] < finished[name], f"{name} overtook"
        for name in names:
            assert committed[name] > enqueued[newest], f"{newest} overtook {name}"
            assert in_commit.get(committed[name], 0) <= enqueued[name], f"{name} was overtaken"
            in_commit[committed[name]] = enqueued[name]
            newest = max(newest, name, key=enqueued.get)

    # A job is certainly pending from the report of its commit until its handler finishes.
    changes = Counter()
    for name, position in committed.items():
        if sequences[name][0] == "bounded" and position < finished[name]:
            changes[position] += 1
            changes[finished[name]] -= 1
    assert max(accumulate(changes[position] for position in sorted(changes))) <= CAPACITY


@pytest.mark.stores("sqlite", "postgres")
@pytest.mark.timeout(4 * TIMEOUT)
def test_concurrent_processes_preserve_the_invariants(app, url, store, project):
    project.use_store(url)
    event_log = project.write_file("events.log", "")
    project.environment["PYTHONPATH"] = str(Path(__file__).parents[2])

    def count_events(event):
        return event_log.read_bytes().count(event.encode())

    def get_queue_depth():
        [queue] = [queue for queue in app.status() if queue.name == "bounded"]
        return queue.ready + queue.scheduled + queue.waiting + queue.running

    def has_finished_enough():
        assert get_queue_depth() <= CAPACITY
        assert [program.poll() for program in producers + workers] == [None] * (
            PRODUCER_COUNT + WORKER_COUNT
        )
        return count_events("finish") >= JOB_COUNT

    producers = [
        project.start_python("-m", "tests.stores.concurrent_producer", index)
        for index in range(PRODUCER_COUNT)
    ]
    wait_until(lambda: count_events("full") and count_events("rollback"), TIMEOUT)
    workers = [
        project.start_sendoff("worker", "tests.stores.concurrent_producer:app")
        for _ in range(WORKER_COUNT)
    ]
    wait_until(has_finished_enough, TIMEOUT)
    project.write_file("stop", "")
    assert [producer.wait(TIMEOUT) for producer in producers] == [0] * PRODUCER_COUNT
    wait_until(lambda: not app.jobs(), TIMEOUT)
    for worker in workers:
        worker.send_signal(signal.SIGTERM)
    assert [worker.wait(TIMEOUT) for worker in workers] == [0] * WORKER_COUNT

    check_invariants(project.read_lines("events.log"))
    # The queue's free capacity is still exact.
    step = app.task(lambda: None, name="step").using(queue="bounded")
    app.enqueue_many(step.job() for _ in range(CAPACITY))
    with pytest.raises(sendoff.QueueFull):
        step.enqueue()
    if store == "postgres":
        deadlocks = "SELECT deadlocks FROM pg_stat_database WHERE datname = current_database()"
        assert execute(url, deadlocks) == [0]
