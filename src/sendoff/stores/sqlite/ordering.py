"""Promotes scheduled and waiting jobs, so that the jobs of a sequence key run one at a time.

A job with a sequence key waits until it becomes that key's head. Triggers record the keys that may
need a new head in sendoff_pending_keys, and the next claim promotes them.
"""

from collections.abc import Sequence

from sendoff.core.message_move import Subscriber
from sendoff.runtime.operations import Operation
from sendoff.stores.sqlite.session import Session
from sendoff.stores.sqlite.sql import SQL, encode_json
from sendoff.stores.transactions import Query, TransactionAdapter


def promote_due_jobs(session: Session, queue: str, now: float) -> None:
    """Move one batch of the due jobs of `queue` from scheduled to ready or waiting."""
    session.execute("promote_due_jobs", queue=queue, now=now)


def promote_by_priority(session: Session, queue: str, now: float) -> None:
    """Make the most urgent due jobs of `queue` ready, ahead of the rest of a burst."""
    session.execute("promote_by_priority", queue=queue, now=now)


def promote_heads(session: Session, queue: str, now: float, *, is_ordered: bool) -> None:
    """For one batch of pending keys, make the first waiting job ready if the key has no head."""
    if is_ordered:
        session.execute("merge_sequences", queue=queue)
        session.execute("mark_merged_sequence_pending", queue=queue)
    else:
        session.execute("split_sequence", queue=queue)
    session.execute("promote_heads", queue=queue, is_ordered=is_ordered, now=now)
    session.execute("delete_pending_keys", queue=queue)


def forward_pending_group_keys(session: Session) -> bool:
    """Mark the keys of the deliveries that followed an ended job. Returns whether any were new."""
    if not session.execute("has_pending_group_keys"):
        return False
    session.execute("forward_pending_group_keys")
    key_count = session.execute("get_changed_row_count")
    session.execute("delete_pending_group_keys")
    return bool(key_count)


def regroup_deliveries(
    adapter: TransactionAdapter, subscribers: Sequence[Subscriber]
) -> Operation[None]:
    """Give the stored deliveries of `subscribers` their current task names and order groups."""
    parameters = {"subscribers": encode_json(subscribers)}
    for statement_name in ("copy_renamed_task_queues", "rename_deliveries", "assign_order_groups"):
        yield Query(adapter, SQL[statement_name], parameters)
    yield Query(adapter, SQL["mark_grouped_sequences_pending"], {})
