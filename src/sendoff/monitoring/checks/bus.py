"""Checks of the bus connections, and of the messages that were dead-lettered in transit."""

from collections import Counter
from collections.abc import Iterator
from shlex import quote

from sendoff.bus.membership import find_in_transit, read_memberships
from sendoff.core.job import JobFilter
from sendoff.core.message import (
    ID_CONFLICT_TASK,
    UNROUTABLE_TASK,
    UNSENDABLE_TASK,
    get_bus_outbox,
    get_inbox_dead_letter_queue,
)
from sendoff.monitoring.checks.finding import Finding, Severity, describe_failed_job
from sendoff.monitoring.formatting import format_count
from sendoff.monitoring.snapshot import StoreSnapshot

_LINK_REMEDIES = {
    "down": "Check the bus and its URL. No messages are lost",
    "blocked": "Free the broker's disk or memory. Messages wait in the outbox meanwhile",
    "refused": "Remove the cause on the bus. The messages are retried",
    "unbound": "Grant the user read permission on that exchange, correct its type, or remove the "
    "subscriber and run `sendoff routes MODULE:APP --prune`. Other exchanges are not affected",
    "full": "Add workers to that queue, or raise its capacity. Messages wait on the bus",
}
# For each check, what happened to the messages and the remedy.
_DEAD_LETTER_TEXTS = {
    "bus-id-conflict": (
        "with the id of an earlier message and a different body",
        "Make the source use unique ids. Run `sendoff retry {options}` to deliver them",
    ),
    "bus-unsendable": (
        "that the bus cannot carry",
        "Remove the cause, such as the broker's frame_max or max_message_size, then run "
        "`sendoff retry {options}`",
    ),
    "bus-unreadable": (
        "from the bus that cannot be read",
        "Fix the source and have it send them again. `sendoff jobs {options}` lists them",
    ),
}


def check_bus(snapshot: StoreSnapshot) -> Iterator[Finding]:
    """Run the checks of this module."""
    yield from _check_links(snapshot)
    yield from _check_dead_letters(snapshot)
    yield from _check_memberships(snapshot)


def classify_dead_letter(queue: str, task: str) -> str | None:
    """Return the check of this module that reports the dead jobs of `task` in `queue`, if any."""
    if task == ID_CONFLICT_TASK:
        return "bus-id-conflict"
    if task == UNSENDABLE_TASK:
        return "bus-unsendable"
    is_unreadable = queue.startswith(get_inbox_dead_letter_queue("")) and task != UNROUTABLE_TASK
    return "bus-unreadable" if is_unreadable else None


def _check_links(snapshot: StoreSnapshot) -> Iterator[Finding]:
    for link in snapshot.messages.links:
        if remedy := _LINK_REMEDIES.get(link.state):
            severity: Severity = "warning" if link.state == "full" else "critical"
            yield Finding(f"bus-{link.state}", severity, link.summary, remedy)


def _check_dead_letters(snapshot: StoreSnapshot) -> Iterator[Finding]:
    totals: Counter[tuple[str, str, str]] = Counter()
    for count in snapshot.stats.counts:
        if count.state == "dead" and (check := classify_dead_letter(count.queue, count.task)):
            totals[check, count.queue, count.task] += count.job_count
    for (check, queue, task), total in sorted(totals.items()):
        description, remedy = _DEAD_LETTER_TEXTS[check]
        options = f"--queue {quote(queue)} --task {quote(task)}"
        messages = format_count(total, "dead message", estimated=snapshot.queues[queue].estimated)
        example = describe_failed_job(snapshot, JobFilter(queue=queue, task=task, states=("dead",)))
        yield Finding(
            check,
            "warning",
            f'Queue "{queue}" has {messages} {description}{example}',
            f"{remedy.format(options=options)}, or `sendoff purge {options}` to delete them",
        )


def _check_memberships(snapshot: StoreSnapshot) -> Iterator[Finding]:
    for system, is_member in sorted(read_memberships(snapshot.store).items()):
        if not is_member:
            yield Finding(
                "bus-left",
                "warning",
                f'App "{system}" has left the bus, where its queue can still receive messages',
                f'Restore bus=, or delete the queue "sendoff.{system}" on the broker (on a hub, '
                "its routes) and run `sendoff routes MODULE:APP --prune`",
            )
    connected = {link.system for link in snapshot.messages.links if link.state != "unattended"}
    for system in sorted({worker.profile.system for worker in snapshot.live_workers} - connected):
        outbox = snapshot.queues.get(get_bus_outbox(system))
        receivers = [receiver for _, receiver in find_in_transit(snapshot.store, system)]
        if (outbox and outbox.waiting) or system in receivers:
            yield Finding(
                "bus-stranded",
                "critical",
                f'App "{system}" has messages in its outbox or on the bus, but none of its live '
                "workers is connected to the bus",
                "Run `sendoff worker MODULE:APP --drain` with bus=, and give all of the App's "
                "processes the same bus=",
            )
