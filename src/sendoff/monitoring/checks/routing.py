"""Detects jobs that wait for their App's worker, for a removed subscriber or for a full queue."""

from collections.abc import Iterator
from shlex import quote

from sendoff.core.job import JobFilter, JobRecord
from sendoff.core.message import (
    KEYED_OVERFLOW_PREFIX,
    UNROUTABLE_TASK,
    decode_message,
    get_overflow_queue,
    is_message,
)
from sendoff.core.validation import RESERVED_PREFIX
from sendoff.monitoring.checks.finding import Finding
from sendoff.monitoring.formatting import format_count
from sendoff.monitoring.snapshot import StoreSnapshot
from sendoff.monitoring.worker_info import WorkerInfo

# Jobs that no worker claims become the oldest of their queue, so a small sample finds them.
SAMPLE_SIZE = 100


def list_app_workers(snapshot: StoreSnapshot, job: JobRecord) -> list[WorkerInfo]:
    """Return the live workers whose App may claim `job`."""
    return [worker for worker in snapshot.live_workers if job.app in (None, worker.profile.system)]


def is_subscriber_missing(snapshot: StoreSnapshot, job: JobRecord) -> bool:
    """Return whether `job` is a delivery whose subscriber has been renamed or removed."""
    if job.queue.startswith(RESERVED_PREFIX) or not is_message(job.payload):
        return False
    workers = list_app_workers(snapshot, job)
    if any(job.task in worker.profile.tasks for worker in workers):
        return False
    is_subscribed = any(
        subscription.destination.task == job.task and job.app in (None, subscription.system)
        for subscription in snapshot.subscriptions
    )
    return not is_subscribed or any(worker.profile.system == (job.app or "") for worker in workers)


def describe_subscriber_remedy(job: JobRecord) -> str:
    """Return the commands that unblock the deliveries of the subscriber of `job`."""
    task = quote(job.task)
    app_option = f" --app-name {job.app}" if job.app else ""
    return (
        f"if it was renamed, run `sendoff routes MODULE:APP --rename {task} NEW_NAME` "
        "(a message that arrived between the deploy and the rename "
        "may be handled under both names); "
        "if it was removed, run `sendoff routes MODULE:APP --prune` and "
        f"`sendoff cancel --task {task}{app_option}`"
    )


def describe_app_remedy(job: JobRecord) -> str:
    """Return the instruction to start a worker of the App that owns `job`."""
    return (
        f'start `sendoff worker MODULE:APP` for the App with name="{job.app}", '
        f'and include queue "{job.queue}" if it has --queues'
    )


def find_full_queue(snapshot: StoreSnapshot, overflow_queue: str) -> str | None:
    """Return the queue that the first delivery in `overflow_queue` waits for."""
    if not overflow_queue.startswith(KEYED_OVERFLOW_PREFIX):
        return next(
            (name for name in snapshot.queues if get_overflow_queue(name) == overflow_queue), None
        )
    jobs = snapshot.store.list_jobs(JobFilter(queue=overflow_queue, states=("waiting",), limit=1))
    destination = jobs and decode_message(jobs[0].payload).destination
    return destination.queue if destination else None


def list_orphaned_deliveries(snapshot: StoreSnapshot) -> list[JobRecord]:
    """Return one pending delivery for each queue and subscriber that no deployed code has."""
    unserved_tasks = {
        (count.queue, count.task)
        for count in snapshot.stats.counts
        if count.state in ("ready", "waiting")
        and not count.queue.startswith(RESERVED_PREFIX)
        and not snapshot.list_queue_workers(count.queue, count.task)
    }
    jobs = (
        snapshot.find_job(JobFilter(queue=queue, task=task, states=("ready", "waiting")))
        for queue, task in sorted(unserved_tasks)
    )
    return [job for job in jobs if job and is_subscriber_missing(snapshot, job)]


def check_routing(
    snapshot: StoreSnapshot, orphaned_deliveries: list[JobRecord]
) -> Iterator[Finding]:
    """Report `orphaned_deliveries`, Apps that have no worker, and full subscriber queues."""
    for job in orphaned_deliveries:
        yield Finding(
            "missing-subscriber",
            "critical",
            f'Queue "{job.queue}" has deliveries for {job.task}, such as job {job.id}, but no live '
            "worker has that subscriber. Later messages of their order keys wait",
            f"Start a worker that has it, or else: {describe_subscriber_remedy(job)}",
        )
    yield from _check_app_workers(snapshot)
    yield from _check_overflow_queues(snapshot)


def _check_app_workers(snapshot: StoreSnapshot) -> Iterator[Finding]:
    """Find jobs whose queue and task only another App's workers serve."""
    for name, queue in snapshot.queues.items():
        if not (queue.ready and snapshot.list_queue_workers(name)):
            continue
        job_filter = JobFilter(queue=name, states=("ready",), limit=SAMPLE_SIZE, preview_only=True)
        unserved_jobs = {
            job.app: job
            for job in reversed(snapshot.store.list_jobs(job_filter))
            if job.app
            and all(
                worker.profile.system != job.app for worker in snapshot.list_queue_workers(name)
            )
            and (
                snapshot.list_queue_workers(name, job.task)
                or not is_subscriber_missing(snapshot, job)
            )
        }
        for job in unserved_jobs.values():
            yield Finding(
                "unserved-app",
                "critical",
                f'Queue "{name}" has jobs of App "{job.app}", such as job {job.id}, '
                "but only other Apps' workers serve it",
                f"To run them, {describe_app_remedy(job)}",
            )


def _check_overflow_queues(snapshot: StoreSnapshot) -> Iterator[Finding]:
    for name, overflow_queue in snapshot.queues.items():
        if not (name.startswith(RESERVED_PREFIX) and overflow_queue.waiting):
            continue
        if full_queue := find_full_queue(snapshot, name):
            yield Finding(
                "subscriber-full",
                "warning",
                f'Queue "{full_queue}" is full, so "{name}" holds '
                + format_count(
                    overflow_queue.waiting, "message", estimated=overflow_queue.estimated
                ),
                "Add workers to that queue, or raise its capacity",
            )


def check_subscriptions(snapshot: StoreSnapshot) -> Iterator[Finding]:
    """Report subscriptions that no live worker serves, and messages that matched none."""
    destinations = [subscription.destination for subscription in snapshot.subscriptions]
    for task, queue in sorted({(target.task, target.queue) for target in destinations}):
        if not snapshot.list_queue_workers(queue, task):
            yield Finding(
                "unserved-subscription",
                "warning",
                f'{task} is subscribed, so its deliveries accumulate in queue "{queue}", '
                "but no live worker runs it",
                "Start its worker, or run `sendoff routes MODULE:APP --prune` if it was removed. "
                f"If it was renamed, pass `--rename {quote(task)} NEW_NAME` instead",
            )
    if (messages := snapshot.messages).unroutable:
        yield Finding(
            "unroutable",
            "warning",
            "No subscriber matched "
            + format_count(messages.unroutable, "message", estimated=messages.estimated),
            f"List them with `sendoff jobs --task {UNROUTABLE_TASK}`. Add the subscriber and run "
            '`sendoff routes --replay`, or set unroutable="drop" on the exchange',
        )
