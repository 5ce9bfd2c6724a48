"""Checks of a hub's store: dead letters, receiver backlogs and stalled forwarding."""

from collections.abc import Iterator
from shlex import quote

from sendoff.core.hub_queues import (
    BROKER_OUTBOX,
    HUB_DEAD_LETTERS,
    NO_HUB_ROUTE,
    RECEIVER_QUEUE_PREFIX,
)
from sendoff.core.job import JobFilter
from sendoff.core.message import ID_CONFLICT_TASK
from sendoff.monitoring.checks.finding import (
    Finding,
    describe_dead_letter_commands,
    describe_failed_job,
)
from sendoff.monitoring.formatting import format_count, format_duration
from sendoff.monitoring.snapshot import StoreSnapshot

# A receiver may poll infrequently, so a younger backlog is normal.
MAX_BACKLOG_AGE = 3600.0
# The hub's own queues are served within a second.
MAX_FORWARDING_DELAY = 30.0

# Each has the check's code, a description of its dead letters, and the remedy.
_NO_ROUTE = (
    "hub-no-route",
    "from a source that is unknown or has no route",
    "Register the source and add its route",
)
_UNDECODABLE = ("hub-undecodable", "that it cannot decode", "Correct the publisher")


def check_hub(snapshot: StoreSnapshot) -> Iterator[Finding]:
    """Run the checks of this module."""
    for name, queue in snapshot.queues.items():
        is_stalled = not queue.paused and (queue.oldest_age or 0) > MAX_FORWARDING_DELAY
        if name.startswith(RECEIVER_QUEUE_PREFIX):
            yield from _check_receiver_queue(snapshot, name)
        elif name in (BROKER_OUTBOX, HUB_DEAD_LETTERS) and is_stalled:
            command = "sendoff hub serve" + " --bus URL" * (name == BROKER_OUTBOX)
            yield Finding(
                "hub-stalled",
                "critical",
                f'"{name}" has {format_count(queue.waiting, "event")} that the hub has not '
                f"forwarded for {format_duration(queue.oldest_age or 0)}",
                f"Run `{command}`, or see its log if it is running",
            )
    yield from _check_dead_letters(snapshot)


def has_hub_dead_letter_check(queue: str) -> bool:
    """Return whether `check_hub` reports the dead jobs of `queue`."""
    return queue == HUB_DEAD_LETTERS or queue.startswith(RECEIVER_QUEUE_PREFIX)


def _check_receiver_queue(snapshot: StoreSnapshot, name: str) -> Iterator[Finding]:
    queue, receiver = snapshot.queues[name], name.removeprefix(RECEIVER_QUEUE_PREFIX)
    if queue.dead:
        held = f", holding {format_count(queue.held_keys, 'key')}" if queue.held_keys else ""
        yield Finding(
            "hub-unacknowledged",
            "critical" if queue.held_keys else "warning",
            f'The hub has {format_count(queue.dead, "dead letter")} for system "{receiver}"{held}'
            + describe_failed_job(snapshot, JobFilter(queue=name, states=("dead",))),
            f"Fix the receiver, {describe_dead_letter_commands(f'--queue {quote(name)}')}",
        )
    elif not queue.paused and (queue.oldest_age or 0) > MAX_BACKLOG_AGE:
        yield Finding(
            "hub-backlog",
            "warning",
            f'System "{receiver}" has {format_count(queue.waiting, "event")} to receive, '
            f"the oldest for {format_duration(queue.oldest_age or 0)}",
            "Start its receiver, or if it is retired run "
            f"`sendoff hub system remove {quote(receiver)} --discard`",
        )


def _check_dead_letters(snapshot: StoreSnapshot) -> Iterator[Finding]:
    """Report the hub's own dead letters, except for the id conflicts that `check_bus` reports."""
    for count in snapshot.stats.counts:
        if (count.queue, count.state) == (
            HUB_DEAD_LETTERS,
            "dead",
        ) and count.task != ID_CONFLICT_TASK:
            check, problem, remedy = _NO_ROUTE if count.task == NO_HUB_ROUTE else _UNDECODABLE
            yield Finding(
                check,
                "warning",
                f"The hub has dead-lettered {format_count(count.job_count, 'event')} {problem}"
                + describe_failed_job(
                    snapshot, JobFilter(queue=count.queue, task=count.task, states=("dead",))
                ),
                f"{remedy}, {describe_dead_letter_commands(f'--task {quote(count.task)}')}",
            )
