"""Checks of the database itself: long transactions, LISTEN, and copied stores."""

from collections.abc import Iterator

from sendoff.attachments.ownership import list_inherited_directories
from sendoff.monitoring.checks.finding import Finding
from sendoff.monitoring.formatting import format_count, format_duration
from sendoff.monitoring.snapshot import StoreSnapshot

MAX_TRANSACTION_AGE = 300.0
MAX_WAL_BYTES = 256 * 1024 * 1024


def check_database(snapshot: StoreSnapshot) -> Iterator[Finding]:
    """Run the checks of this module."""
    yield from _check_transactions(snapshot)
    yield from _check_listen(snapshot)
    yield from _check_attachment_directories(snapshot)


def _check_transactions(snapshot: StoreSnapshot) -> Iterator[Finding]:
    health = snapshot.health
    if health.snapshot_age > MAX_TRANSACTION_AGE:
        yield Finding(
            "old-transaction",
            "warning",
            f"A transaction of {health.snapshot_holder} has been open for "
            f"{format_duration(health.snapshot_age)}, so vacuum cannot remove finished jobs",
            "End it, and consider setting idle_in_transaction_session_timeout",
        )
    if health.wal_bytes > MAX_WAL_BYTES:
        yield Finding(
            "old-transaction",
            "warning",
            f"The write-ahead log has grown to {health.wal_bytes >> 20:,} MiB",
            "Find the connection that has a read transaction open, and end that transaction",
        )


def _check_listen(snapshot: StoreSnapshot) -> Iterator[Finding]:
    if not snapshot.health.notifies:
        return
    polling_workers = [worker for worker in snapshot.live_workers if not worker.profile.listening]
    if polling_workers:
        clients = (
            f"{format_count(len(polling_workers), 'worker')}, such as {polling_workers[0].name}"
        )
    elif snapshot.health.pooled and not snapshot.live_workers:
        clients = "this pooler's clients"
    else:
        return
    yield Finding(
        "listen",
        "warning",
        f"LISTEN does not work for {clients}, so a job may wait up to half a second for a poll",
        "Connect workers directly to PostgreSQL, or accept polling with "
        "`ALTER DATABASE name SET sendoff.notify = off`",
    )


def _check_attachment_directories(snapshot: StoreSnapshot) -> Iterator[Finding]:
    if paths := list_inherited_directories(snapshot.store):
        yield Finding(
            "inherited-attachments",
            "warning",
            "This store was copied, moved or promoted, so it does not delete the unused "
            f"attachments in {', '.join(paths)}",
            "Run `sendoff attachments --adopt` if the original is no longer in use, "
            "or `sendoff attachments --disown` if it is",
        )
