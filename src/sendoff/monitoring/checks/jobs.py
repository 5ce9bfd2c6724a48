"""Checks for dead jobs, and for pending jobs that no worker can run."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from shlex import quote

from sendoff.core.hub_queues import BROKER_OUTBOX
from sendoff.core.job import JobFilter
from sendoff.core.liveness import LEASE_DURATION
from sendoff.core.message import OUTBOX, UNROUTABLE_TASK
from sendoff.core.outcome import MAX_UNDECODABLE_DELAY, UNDECODABLE_TIMEOUT
from sendoff.core.queue import QueueStatus
from sendoff.core.validation import RESERVED_PREFIX
from sendoff.monitoring.checks.bus import classify_dead_letter
from sendoff.monitoring.checks.finding import (
    Finding,
    describe_dead_letter_commands,
    describe_failed_job,
)
from sendoff.monitoring.checks.hub import has_hub_dead_letter_check
from sendoff.monitoring.dead_letters import HeldKey, list_held_keys
from sendoff.monitoring.deadlocks import list_deadlocks
from sendoff.monitoring.formatting import format_count, format_duration
from sendoff.monitoring.partitions import are_ready_jobs_paused
from sendoff.monitoring.snapshot import StoreSnapshot

# Seconds within which live workers discover a new queue.
QUEUE_DISCOVERY_TIMEOUT = 4.0
# How many held keys of a queue are compared, to name the one that blocks the most jobs.
HELD_KEY_SAMPLE_SIZE = 10

_START_WORKER = "Start `sendoff worker MODULE:APP`"


def check_dead_jobs(snapshot: StoreSnapshot) -> Iterator[Finding]:
    """Report each queue's dead jobs and held keys, unless a more specific check covers them."""
    dead_counts: Counter[str] = Counter()
    for count in snapshot.stats.counts:
        if count.state == "dead" and not _has_specific_check(count.queue, count.task):
            dead_counts[count.queue] += count.job_count
    for name, dead_count in dead_counts.most_common():
        queue = snapshot.queues[name]
        remedy = f"Fix the cause, {describe_dead_letter_commands(f'--queue {quote(name)}')}"
        # The counts of a large queue come from a sample, which can miss a held key.
        held_keys = list_held_keys(snapshot.store, HELD_KEY_SAMPLE_SIZE, queue=name)
        if held_keys:
            hint = '. With on_dead="continue" a dead job holds no key'
            yield Finding(
                "held-keys",
                "critical",
                _describe_held_keys(snapshot, queue, held_keys),
                remedy if name.startswith(RESERVED_PREFIX) else remedy + hint,
            )
        if dead_count > max(queue.held_keys, len(held_keys)):
            dead_jobs = format_count(dead_count, "dead job", estimated=queue.estimated)
            example = describe_failed_job(
                snapshot, JobFilter(queue=name, states=("dead",), newest_first=True)
            )
            evidence = f'Queue "{name}" has {dead_jobs}{example}'
            yield Finding("dead-letters", "warning", evidence, remedy)


def check_pending_jobs(
    snapshot: StoreSnapshot, ignored_tasks: set[tuple[str, str]]
) -> Iterator[Finding]:
    """Report jobs that make no progress. `ignored_tasks` holds (queue, task) pairs to skip."""
    due_counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for count in snapshot.stats.counts:
        is_new = snapshot.now - count.oldest_due_at < QUEUE_DISCOVERY_TIMEOUT
        is_ignored = (count.queue, count.task) in ignored_tasks
        if count.state in ("ready", "waiting") and not (
            is_ignored or (is_new and snapshot.live_workers)
        ):
            due_counts[count.queue][count.task] += count.job_count
    for name, task_counts in sorted(due_counts.items(), key=lambda item: -item[1].total()):
        yield from _check_due_jobs(snapshot, name, task_counts)
    yield from _check_abandoned_jobs(snapshot)
    yield from _check_undecodable_jobs(snapshot)
    yield from _check_deadlocks(snapshot)


def _describe_held_keys(
    snapshot: StoreSnapshot, queue: QueueStatus, held_keys: list[HeldKey]
) -> str:
    head = max(held_keys, key=lambda held_key: held_key.waiting_count).head
    key = f'key "{head.line}"' if head.line else "the first position"
    if len(held_keys) == HELD_KEY_SAMPLE_SIZE:
        key_count = max(queue.held_keys, len(held_keys))
        key = f"{format_count(key_count, 'key', estimated=queue.estimated)}, including {key},"
    elif len(held_keys) > 1:
        key = f"{len(held_keys)} keys, including {key},"
    waiting_jobs = format_count(queue.waiting, "job", estimated=queue.estimated)
    # Each message in an outbox has the state "waiting", whether or not its key is held.
    waiting = "" if queue.name.startswith(OUTBOX) else f", with {waiting_jobs} waiting behind keys"
    return f'Dead jobs hold {key} in queue "{queue.name}"{waiting}' + describe_failed_job(
        snapshot, JobFilter(head.id)
    )


def _has_specific_check(queue: str, task: str) -> bool:
    return (
        task == UNROUTABLE_TASK
        or classify_dead_letter(queue, task) is not None
        or has_hub_dead_letter_check(queue)
    )


def _check_due_jobs(
    snapshot: StoreSnapshot, name: str, task_counts: Counter[str]
) -> Iterator[Finding]:
    queue = snapshot.queues[name]
    due_jobs = format_count(task_counts.total(), "job", estimated=queue.estimated)
    if queue.paused:
        evidence = f'Queue "{name}" is paused, with {due_jobs} due'
        remedy = f"Run `sendoff resume {quote(name)}` to let them start"
        yield Finding("paused-queue", "warning", evidence, remedy)
    elif name.startswith(RESERVED_PREFIX):
        if _is_unserved_outbox(snapshot, name):
            messages = format_count(task_counts.total(), "message", estimated=queue.estimated)
            evidence = f'No live worker serves the outbox "{name}", which has {messages}'
            yield Finding("unserved-queue", "critical", evidence, _START_WORKER)
    elif are_ready_jobs_paused(snapshot, queue):
        return  # `check_partitions` reports them.
    elif not snapshot.list_queue_workers(name):
        evidence = f'No live worker serves queue "{name}", which has {due_jobs} due'
        remedy = f"{_START_WORKER}, and include the queue if it has --queues"
        yield Finding("unserved-queue", "critical", evidence, remedy)
    else:
        yield from _check_unknown_tasks(snapshot, name, task_counts)


def _is_unserved_outbox(snapshot: StoreSnapshot, queue: str) -> bool:
    if not queue.startswith(OUTBOX) or queue == BROKER_OUTBOX:
        return False
    app_name = queue.removeprefix(f"{OUTBOX}:") if queue.startswith(f"{OUTBOX}:") else None
    return not any(app_name in (None, worker.profile.system) for worker in snapshot.live_workers)


def _check_unknown_tasks(
    snapshot: StoreSnapshot, queue: str, task_counts: Counter[str]
) -> Iterator[Finding]:
    for task, job_count in task_counts.items():
        if snapshot.list_queue_workers(queue, task):
            continue
        is_estimated = any(
            count.estimated or count.apportioned
            for count in snapshot.stats.counts
            if count.queue == queue
        )
        yield Finding(
            "unknown-task",
            "critical",
            f'No live worker of queue "{queue}" has registered task {task}, '
            f"which has {format_count(job_count, 'job', estimated=is_estimated)}",
            f"Deploy code with a task of that name, or run `sendoff cancel --task {quote(task)}`",
        )


def _check_abandoned_jobs(snapshot: StoreSnapshot) -> Iterator[Finding]:
    """Report running jobs if every worker's lease has expired. Any live worker releases them."""
    running_count = sum(queue.running for queue in snapshot.queues.values())
    heartbeat_age = min((worker.heartbeat_age for worker in snapshot.stats.workers), default=0)
    if running_count and heartbeat_age >= LEASE_DURATION:
        yield Finding(
            "abandoned-jobs",
            "critical",
            f"No worker has sent a heartbeat for {format_duration(heartbeat_age)}, "
            f"with {format_count(running_count, 'job')} still running",
            f"{_START_WORKER}, which releases them",
        )


def _check_undecodable_jobs(snapshot: StoreSnapshot) -> Iterator[Finding]:
    for group in snapshot.store.count_undecodable_jobs(due_within=MAX_UNDECODABLE_DELAY):
        job_filter = JobFilter(group.first_job_id)
        job = snapshot.find_job(job_filter)
        subject, exception = "arguments", ""
        if job and job.workflow_state:
            subject = "arguments or step results"
            exception = ", unless a step result is the cause and it has compensations"
        yield Finding(
            "undecodable",
            "warning",
            f"Workers cannot decode the {subject} of {format_count(group.job_count, 'job')} of "
            f'{group.task} in queue "{group.queue}"' + describe_failed_job(snapshot, job_filter),
            "Deploy code that accepts them, or cancel them. Each is dead-lettered after "
            f"{format_duration(UNDECODABLE_TIMEOUT)}{exception}",
        )


def _check_deadlocks(snapshot: StoreSnapshot) -> Iterator[Finding]:
    for queue, deadlock in sorted(list_deadlocks(snapshot).items()):
        yield Finding(
            "handler-deadlock",
            "warning",
            f'Job {deadlock.job_id} in queue "{queue}" got an error '
            f"{format_duration(snapshot.now - deadlock.detected_at)} ago: {deadlock.message}",
            "Use a separate queue for the jobs that handlers enqueue or wait for",
        )
