"""Explains a job's state and the remedy, for `sendoff why` and the dashboard."""

from shlex import quote

from msgspec import Struct

from sendoff.core.hub_queues import BROKER_OUTBOX, HUB_DEAD_LETTERS, RECEIVER_QUEUE_PREFIX
from sendoff.core.job import UNSTARTED_STATES, JobRecord
from sendoff.core.liveness import LEASE_DURATION
from sendoff.core.message import OUTBOX, UNROUTABLE_TASK, build_message_record, is_message
from sendoff.core.outcome import CRASHES_BEFORE_ISOLATION, UNDECODABLE_TIMEOUT
from sendoff.core.text import get_first_line
from sendoff.core.validation import RESERVED_PREFIX
from sendoff.monitoring.checks.routing import (
    describe_app_remedy,
    describe_subscriber_remedy,
    find_full_queue,
    is_subscriber_missing,
    list_app_workers,
)
from sendoff.monitoring.debounce import describe_debounced_job, find_replacement_id
from sendoff.monitoring.formatting import format_count, format_duration
from sendoff.monitoring.partitions import (
    count_blocked_jobs,
    describe_limit,
    describe_ready_jobs,
    format_resume_command,
)
from sendoff.monitoring.search import find_ended_replacement_id, find_history_record
from sendoff.monitoring.snapshot import StoreSnapshot
from sendoff.monitoring.workflows import describe_suspension

_START_WORKER = "start `sendoff worker MODULE:APP`"


class Explanation(Struct):
    """The reason for a job's state, as a machine-readable code and as text."""

    reason: str
    # The predicate of a sentence whose subject is the job.
    text: str

    def format_sentence(self, job_id: int) -> str:
        """Return `text` as a complete sentence about `job_id`."""
        return f"Job {job_id} {self.text}."


def explain_job(snapshot: StoreSnapshot, job_id: int) -> Explanation:
    """Return why the job is in its current state, or why it is not stored."""
    job = snapshot.get_job(job_id)
    if (not job or job.debounce_key) and (replacement_id := find_replacement_id(snapshot, job_id)):
        return _explain_replaced(snapshot, replacement_id)
    job = job or find_history_record(snapshot.store, job_id)
    if not job:
        if replacement_id := find_ended_replacement_id(snapshot.store, job_id):
            return _explain_replaced(snapshot, replacement_id)
        if job_id > snapshot.stats.last_id:
            return Explanation("unknown", "does not exist: check the id and the store URL")
        return Explanation(
            "gone",
            "is neither stored nor in the history: it was purged, its transaction has not "
            "committed, or it ended before the period that App(history=) retains",
        )
    if (
        job.state in UNSTARTED_STATES
        and job.expires_at is not None
        and job.expires_at <= snapshot.now
    ):
        return Explanation(
            "expired",
            f"expired {format_duration(snapshot.now - job.expires_at)} ago and will not start: "
            "a worker will dead-letter it, and then it can be retried or purged",
        )
    match job.state:
        case "cancelled":
            attempt_note = (
                f", after {format_count(job.attempts, 'attempt')}" if job.attempts else ""
            )
            return Explanation(
                "cancelled", f"was cancelled {_describe_end(snapshot, job)}{attempt_note}"
            )
        case "done":
            message = build_message_record(job)
            outcome = f"was {message.passage}" if message else "finished"
            return Explanation(
                "done",
                f"{outcome} {_describe_end(snapshot, job)}: no action is needed",
            )
        case "dead":
            return _explain_dead(job)
        case "running":
            return _explain_running(snapshot, job)
        case "scheduled":
            return _explain_scheduled(snapshot, job)
    if paused := _explain_paused(snapshot, job):
        return paused
    # In a reserved queue, only a message that a dead one blocks has a sequence key.
    if job.queue.startswith(RESERVED_PREFIX) and not job.line:
        return _explain_message(snapshot, job)
    if job.debounce_key and job.state == "waiting" and job.line is None:
        description = describe_debounced_job(snapshot, job)
        return _explain_unserved(snapshot, job) or Explanation("debounced", description)
    if job.blocked_by and (blocker := snapshot.get_job(job.blocked_by)):
        return _explain_blocked(snapshot, job, blocker)
    if job.state == "waiting" and (head := snapshot.find_head_job(job)):
        return _explain_blocked(snapshot, job, head)
    return _explain_unserved(snapshot, job) or _explain_ready(snapshot, job)


def _explain_replaced(snapshot: StoreSnapshot, replacement_id: int) -> Explanation:
    text = explain_job(snapshot, replacement_id).text
    return Explanation("replaced", f"was replaced by job {replacement_id}, which {text}")


def _describe_end(snapshot: StoreSnapshot, job: JobRecord) -> str:
    return f"{format_duration(max(0, snapshot.now - (job.finished_at or 0)))} ago"


def _explain_dead(job: JobRecord) -> Explanation:
    if job.task == UNROUTABLE_TASK:
        return Explanation(
            "unroutable",
            f"is a message that matched no subscriber: add one and run `sendoff retry {job.id}`",
        )
    key_note = f", and holds {_describe_key(job)}" if job.holds_key else ""
    attempt_note = f" after {format_count(job.attempts, 'attempt')}" if job.attempts else ""
    return Explanation(
        "dead",
        f"is dead{attempt_note} ({_describe_error(job)}){key_note}: "
        + _describe_dead_job_remedy(job),
    )


def _explain_running(snapshot: StoreSnapshot, job: JobRecord) -> Explanation:
    worker = next((worker for worker in snapshot.stats.workers if worker.id == job.worker), None)
    if worker and worker.heartbeat_age >= LEASE_DURATION:
        return Explanation(
            "worker-silent",
            f"is claimed by worker {worker.name}, which has sent no heartbeat for "
            f"{format_duration(worker.heartbeat_age)}: "
            f"any live worker releases it within 15 s, so {_START_WORKER} if there is none",
        )
    location = f" on worker {worker.name}" if worker else ""
    if job.is_cancelled:
        return Explanation(
            "cancelling",
            f"was cancelled and is still running{location}: it is deleted when its handler ends, "
            "or is stopped as at a timeout after the worker's grace period",
        )
    timeout_note = (
        f", which its timeout limits to {format_duration(task_info.timeout)}"
        if (task_info := snapshot.get_task_info(job))
        else ""
    )
    # Retiring and quarantine processes, which run the stuck attempts, report no queues.
    profiles = [peer.profile for peer in snapshot.workers if peer.id == job.worker]
    if any(not profile.queues for profile in profiles):
        timeout_note += (
            "; if it is past its timeout, it ends when the other jobs of that process have finished"
        )
    return Explanation(
        "running", f"is running attempt {job.attempts + 1}{location}: wait for it{timeout_note}"
    )


def _explain_scheduled(snapshot: StoreSnapshot, job: JobRecord) -> Explanation:
    due = f"due in {format_duration(job.due_at - snapshot.now)}"
    cancel_command = f"`sendoff cancel {job.id}`"
    if suspension := describe_suspension(snapshot.store, job, snapshot.now):
        explanation = Explanation("suspended", suspension)
    elif job.undecodable_since is not None and job.workflow_state:
        explanation = Explanation(
            "undecodable",
            f"waits for a worker that can resume it ({_describe_error(job)}), "
            f"or cancel it with {cancel_command}",
        )
    elif job.undecodable_since is not None:
        remaining = format_duration(
            max(0, job.undecodable_since + UNDECODABLE_TIMEOUT - snapshot.now)
        )
        explanation = Explanation(
            "undecodable",
            f"waits for a worker that can decode its arguments ({_describe_error(job)}), "
            "which does not count as an attempt, and is dead-lettered if none does within "
            f"{remaining}: deploy code that accepts them, or delete it with {cancel_command}",
        )
    elif job.attempts and job.failures:
        max_attempts = (
            f" of {task_info.attempts}" if (task_info := snapshot.get_task_info(job)) else ""
        )
        text = f"will be retried, with attempt {job.attempts + 1}{max_attempts} {due} after"
        explanation = Explanation(
            "retrying",
            f"{text} {_describe_error(job)}: fix the cause, or delete it with {cancel_command}",
        )
    elif job.debounce_key:
        explanation = Explanation("debounced", describe_debounced_job(snapshot, job))
    else:
        explanation = Explanation(
            "scheduled", f"is scheduled, and {due}: wait, or delete it with {cancel_command}"
        )
    if blocker := _explain_paused(snapshot, job) or (
        None if job.queue.startswith(RESERVED_PREFIX) else _explain_unserved(snapshot, job)
    ):
        explanation.text += f". Once due, it {blocker.text}"
    return explanation


def _explain_blocked(snapshot: StoreSnapshot, job: JobRecord, head: JobRecord) -> Explanation:
    key = _describe_key(job)
    if head.state == "dead":
        text = f"waits behind dead job {head.id} on {key} ({_describe_error(head)})"
        return Explanation("behind-dead-job", f"{text}: {_describe_dead_job_remedy(head)}")
    text = f"waits behind job {head.id} on {key}, which {explain_job(snapshot, head.id).text}"
    return Explanation("behind-job", text)


def _explain_paused(snapshot: StoreSnapshot, job: JobRecord) -> Explanation | None:
    if snapshot.queues[job.queue].paused:
        remedy = f"run `sendoff resume {quote(job.queue)}`"
        return Explanation("paused", f'waits because queue "{job.queue}" is paused: {remedy}')
    if (partition := snapshot.get_partition(job)) and partition.paused:
        return Explanation(
            "partition-paused",
            f'waits because partition "{partition.key}" of queue "{job.queue}" is paused: '
            f"run `{format_resume_command(partition)}`",
        )
    return None


def _explain_unserved(snapshot: StoreSnapshot, job: JobRecord) -> Explanation | None:
    if is_subscriber_missing(snapshot, job):
        return Explanation(
            "missing-subscriber",
            f"waits because no live worker has subscriber {job.task}: start one that has it, "
            f"or else: {describe_subscriber_remedy(job)}",
        )
    workers = [
        worker for worker in list_app_workers(snapshot, job) if job.queue in worker.profile.queues
    ]
    if not workers:
        remedy = (
            f"{_START_WORKER}, and include the queue if it has --queues"
            if snapshot.live_workers
            else _START_WORKER
        )
        owner = f'of App "{job.app}" ' if job.app else ""
        remedy = describe_app_remedy(job) if job.app else remedy
        if is_message(job.payload):
            remedy += f". As for subscriber {job.task}: {describe_subscriber_remedy(job)}"
        return Explanation(
            "no-worker", f'waits because no live worker {owner}serves queue "{job.queue}": {remedy}'
        )
    if not any(job.task in worker.profile.tasks for worker in workers):
        return Explanation(
            "unknown-task",
            f"waits because no live worker of its queue has registered task {job.task}: "
            f"deploy code with a task of that name, or run `sendoff cancel {job.id}`",
        )
    return None


def _explain_ready(snapshot: StoreSnapshot, job: JobRecord) -> Explanation:
    queue = snapshot.queues[job.queue]
    name, ready = f'queue "{job.queue}"', f"{'about ' * queue.estimated}{queue.ready:,} ready"
    if job.crashes >= CRASHES_BEFORE_ISOLATION:
        return Explanation(
            "isolated",
            f"was claimed during {job.crashes} worker crashes, and waits to run in isolation: "
            "see the worker's log",
        )
    if (partition := snapshot.get_partition(job)) and partition.throttled_by:
        return Explanation(
            f"partition-{partition.throttled_by}-limited",
            f'waits because partition "{partition.key}" of {name} is at its '
            f"{describe_limit(partition)}, with {describe_ready_jobs(partition)}: "
            "wait, or raise that with `app.configure_partition`",
        )
    if queue.global_concurrency and queue.running >= queue.global_concurrency:
        return Explanation(
            "concurrency-limited",
            f"waits because {name} already runs its global_concurrency of "
            f"{queue.global_concurrency:,}, with {ready}: wait, or raise that",
        )
    slot_count = snapshot.count_slots(job.queue)
    if queue.rate and queue.running < slot_count:
        text = f"waits because {name} is rate limited to {queue.rate}, with {ready}"
        return Explanation("rate-limited", f"{text}: wait, or raise its rate")
    startable_count = queue.ready - count_blocked_jobs(snapshot, queue, slot_count)
    if queue.running >= slot_count or startable_count > slot_count:
        return Explanation(
            "backlog",
            f"is one of {ready} in {name}, whose workers have {format_count(slot_count, 'slot')}: "
            "add workers or raise its concurrency; `sendoff doctor` estimates the wait",
        )
    return Explanation("ready", "is ready, and a worker with a free slot is about to start it")


def _explain_message(snapshot: StoreSnapshot, job: JobRecord) -> Explanation:
    if full_queue := find_full_queue(snapshot, job.queue):
        text = f'is a delivery that waits because queue "{full_queue}" is full'
        return Explanation("subscriber-full", f"{text}: add workers there, or raise its capacity")
    if job.queue.startswith(RECEIVER_QUEUE_PREFIX):
        receiver = job.queue.removeprefix(RECEIVER_QUEUE_PREFIX)
        attempt_note = f", after {format_count(job.attempts, 'attempt')}" if job.attempts else ""
        text = f'is an event that system "{receiver}" has yet to acknowledge{attempt_note}'
        return Explanation("undelivered", f"{text}: check that its receiver is running")
    if job.queue in (BROKER_OUTBOX, HUB_DEAD_LETTERS):
        text = "is an event that the hub has yet to forward: run `sendoff doctor` if this persists"
        return Explanation("undelivered", text)
    if not job.queue.startswith(OUTBOX):
        return Explanation(
            "undelivered", f'is a message that waits in "{job.queue}" to be processed'
        )
    if not snapshot.live_workers:
        return Explanation("no-worker", f"is a message that waits in the outbox: {_START_WORKER}")
    for link in snapshot.messages.links:
        if (
            link.role == "sending"
            and job.queue == f"{OUTBOX}:{link.system}"
            and link.state != "connected"
        ):
            text = f"is a message that waits for the bus ({link.summary})"
            return Explanation("bus", f"{text}: it is sent automatically when the bus recovers")
    return Explanation("outbox", "is a message in the outbox, which a worker is about to route")


def _describe_dead_job_remedy(job: JobRecord) -> str:
    if job.workflow_state == "compensable":
        return f"its compensations have yet to finish, as `sendoff jobs {job.id}` shows"
    option = " --restart" if job.workflow_state == "compensated" else ""
    return (
        f"fix the cause and run `sendoff retry {job.id}{option}`, "
        f"or delete it with `sendoff purge {job.id}`"
    )


def _describe_key(job: JobRecord) -> str:
    return f"key {job.line}" if job.line else f'ordered queue "{job.queue}"'


def _describe_error(job: JobRecord) -> str:
    return get_first_line(job.failures[-1].error) if job.failures else "no error is recorded"
