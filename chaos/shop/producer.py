"""Enqueues jobs at a constant rate, and records each call before it and its result after it."""

import sys
import threading
import time
from random import Random

import sendoff
from chaos.checker.events import read_events
from chaos.shop import partitions, tasks
from chaos.shop.database import UNAVAILABLE_ERRORS
from chaos.shop.debounce_producer import enqueue_revisions
from chaos.shop.lifecycle_producer import run_lifecycle_workload
from chaos.shop.tasks import DIRECTORY, app, database, record
from chaos.shop.workflows import start_workflows

TASK_WEIGHTS = {"plain": 45, "waiting": 30, "batched": 10, "effect": 9, "flaky": 5, "failing": 0.3}
# A poison job kills five processes, so only the first producer enqueues one per this many jobs.
POISON_INTERVAL = 5000
# The second producer enqueues one job of each hanging task, per this many jobs.
HANG_INTERVAL = 2000
HANGING_TASKS = ("hang_sync", "hang_thread", "hang_subprocess")
KEYED_FRACTION = 0.3
ACTIVE_KEY_COUNT = 16
CALLS_PER_KEY = 20

# A job's name, its task and its order key.
type Entry = tuple[str, str, str | None]


class Rollback(Exception):
    pass


def choose_jobs(call_id: str, call_index: int, rng: Random) -> list[Entry]:
    if rng.random() < partitions.PARTITIONED_CALL_FRACTION:
        return partitions.choose_partitioned_jobs(call_id, rng)
    if rng.random() < 0.2:
        return [(f"{call_id}.{index}", "bounded", None) for index in range(rng.randint(1, 25))]
    size = rng.choice([1, rng.randint(2, 100)])
    entries = []
    for index, task in enumerate(
        rng.choices(list(TASK_WEIGHTS), list(TASK_WEIGHTS.values()), k=size)
    ):
        # Producers share keys. Batch jobs get no key, since a batch can repeat several jobs of a
        # key.
        key = f"{call_index // CALLS_PER_KEY}:{rng.randrange(ACTIVE_KEY_COUNT)}"
        keyed = rng.random() < KEYED_FRACTION and task != "batched"
        queue = "effects" if task == "effect" else "default"
        entries.append((f"{call_id}.{index}", task, f"{queue}:{key}" if keyed else None))
    return entries


def list_hanging_jobs(call_id: str) -> list[Entry]:
    """Each hanging job has a successor on its key, and slow jobs that may share its process."""
    tasks_and_keys = []
    for task in HANGING_TASKS:
        key = f"default:{call_id}:{task}"
        tasks_and_keys += [("slow", None), (task, key), ("slow", None), ("plain", key)]
    return [(f"{call_id}.{index}", task, key) for index, (task, key) in enumerate(tasks_and_keys)]


def build_job(entry: Entry, rng: Random) -> sendoff.Job:
    name, task, key = entry
    # A delay would change a job's position within its key. A priority must not.
    delay = 0.5 if key is None and rng.random() < 0.05 else None
    options = {"order_key": key, "delay": delay, "priority": rng.choice([0, 0, 0, 1])}
    if task == "partitioned":
        options["partition_key"] = partitions.choose_partition_key(name)
    return getattr(tasks, task).using(**options).job(name)


def enqueue_directly(jobs: list[sendoff.Job]) -> str:
    try:
        app.enqueue_many(jobs)
    except sendoff.OutcomeUnknown:
        return "unknown"
    except sendoff.QueueFull, sendoff.StoreError:
        return "rejected"
    return "accepted"


def enqueue_in_transaction(
    call_id: str, jobs: list[sendoff.Job], *, commits: bool, delay: float = 0
) -> str:
    try:
        with database.transaction() as connection:
            try:
                app.enqueue_many(jobs, tx=connection)
            except sendoff.QueueFull:
                # Commit, to verify that the rejected call wrote nothing.
                return "rejected"
            database.insert(connection, "orders", call_id)
            time.sleep(delay)
            if not commits:
                raise Rollback
    except Rollback:
        return "rolled back"
    except (*UNAVAILABLE_ERRORS, sendoff.StoreError):
        # The checker resolves this by whether the order's row exists.
        return "unknown"
    return "accepted"


def enqueue_idempotently(name: str) -> str:
    """Enqueue three times with one idempotency key, as a caller does after an unknown outcome."""
    result = "unknown"
    for _ in range(3):
        try:
            tasks.effect.using(idempotency_key=name).enqueue(name)
        except sendoff.StoreError, sendoff.TransactionError:
            continue
        result = "accepted"
    return result


def enqueue_and_record(
    producer: int, call_index: int, seed: int, *, poison: bool, hangs: bool
) -> int:
    """Make one enqueue call, record it, and return the number of accepted jobs."""
    call_id = f"p{producer}.{call_index}"
    rng = Random(f"{seed}:{call_id}")
    mode = rng.choices(["direct", "commit", "rollback", "repeat"], [45, 35, 10, 10])[0]
    if poison:
        mode, entries = (
            "direct",
            [(f"{call_id}.0", "poison", f"default:{call_index // CALLS_PER_KEY}:0")],
        )
    elif hangs:
        mode, entries = "direct", list_hanging_jobs(call_id)
    elif mode == "repeat":
        entries = [(f"{call_id}.0", "effect", None)]
    else:
        entries = choose_jobs(call_id, call_index, rng)
    jobs = [build_job(entry, rng) for entry in entries]
    record("enqueue", call=call_id, jobs=entries, transaction=mode in ("commit", "rollback"))
    match mode:
        case "direct":
            result = enqueue_directly(jobs)
        case "repeat":
            result = enqueue_idempotently(entries[0][0])
        case _:
            # A slow transaction's jobs become visible behind the workers' round-robin cursors.
            is_slow = entries[0][1] == "partitioned"
            delay = is_slow * rng.uniform(0, partitions.MAX_TRANSACTION_DELAY)
            result = enqueue_in_transaction(call_id, jobs, commits=mode == "commit", delay=delay)
    accepted = len(entries) if result == "accepted" else 0
    record("result", call=call_id, result=result, accepted=accepted, poison=poison, hangs=hangs)
    if result == "unknown" or (result == "rejected" and entries[0][1] != "bounded"):
        time.sleep(0.1)
    return accepted


def run_producer(
    producer: int, seed: int, job_count: int, started_at: float, seconds: float
) -> None:
    threading.Thread(target=enqueue_revisions, args=[producer, seed], daemon=True).start()
    threading.Thread(target=run_lifecycle_workload, args=[producer, seed], daemon=True).start()
    threading.Thread(target=start_workflows, args=[producer, seed], daemon=True).start()
    # A restarted producer resumes from its recorded events.
    previous_events = list(read_events(DIRECTORY, f"producer{producer}"))
    call_index = sum(event["event"] == "enqueue" for event in previous_events)
    accepted = sum(event.get("accepted", 0) for event in previous_events)
    poison_count = sum(event["accepted"] for event in previous_events if event.get("poison"))
    hang_count = sum(event["accepted"] > 0 for event in previous_events if event.get("hangs"))
    while accepted < job_count:
        time.sleep(max(0, started_at + seconds * accepted / job_count - time.monotonic()))
        poison = producer == 0 and poison_count <= accepted // POISON_INTERVAL
        hangs = producer == 1 and hang_count <= accepted // HANG_INTERVAL
        added = enqueue_and_record(producer, call_index, seed, poison=poison, hangs=hangs)
        hang_count += hangs and added > 0
        accepted += added
        poison_count += added if poison else 0
        call_index += 1


if __name__ == "__main__":
    run_producer(*map(int, sys.argv[1:4]), *map(float, sys.argv[4:]))
