"""An index of ready jobs by task and App, which exists only while a claim would benefit from it.

Without it, each claim reads past the jobs that its worker has no handler for. It would slow every
enqueue, so a worker creates it on meeting a backlog of such jobs, and maintenance drops it again.
"""

from collections.abc import Sequence
from functools import partial
from time import monotonic

from sendoff.core.claim import ClaimRequest
from sendoff.stores.sqlite.session import LockPolicy, Session, SessionProvider
from sendoff.stores.sqlite.sql import SQL, encode_json

MIN_BACKLOG = 1000
CHECK_INTERVAL = 1.0

# The planner chooses the index for EXISTS, but not for a query that must then sort. Each of those
# has a variant that names it.
_VARIANT_SUFFIX = "_by_task"
_CLAIM_FILTER = f"WHERE {SQL['is_claimable']}"
for _name in ("select_ready_jobs", "scan_partitions", "select_partition_jobs"):
    SQL[_name + _VARIANT_SUFFIX] = SQL[_name].replace(
        _CLAIM_FILTER, f"INDEXED BY sendoff_jobs_ready_by_task {_CLAIM_FILTER}"
    )


class TaskIndexManager:
    """Checks each claimed queue for a backlog of foreign jobs, at most once per CHECK_INTERVAL."""

    def __init__(self, writer: SessionProvider, policy: LockPolicy) -> None:
        self._writer = writer
        self._policy = policy
        self._checked_queues: set[str] = set()
        self._reset_at = 0.0

    def create_if_needed(self, requests: Sequence[ClaimRequest]) -> None:
        """Create the index if the queue of one of `requests` has such a backlog."""
        if (now := monotonic()) >= self._reset_at:
            self._checked_queues, self._reset_at = set(), now + CHECK_INTERVAL
        for request in requests:
            if request.queue not in self._checked_queues:
                self._checked_queues.add(request.queue)
                if self._writer.run(partial(_is_index_missing, request), self._policy):
                    self._writer.write(_create_index, self._policy)


def _is_index_missing(request: ClaimRequest, session: Session) -> bool:
    return not session.execute("has_task_index") and bool(
        session.execute(
            "has_foreign_backlog",
            queue=request.queue,
            tasks=encode_json(request.tasks),
            app=request.app,
            min_backlog=MIN_BACKLOG,
        )
    )


def _create_index(session: Session) -> None:
    session.execute("create_task_index")


def get_statement_suffix(session: Session) -> str:
    """Return the suffix for the names of the claim's statements, within the open transaction."""
    return _VARIANT_SUFFIX if session.execute("has_task_index") else ""


def drop_unused_index(session: Session) -> None:
    """Drop the index if the store has fewer than MIN_BACKLOG ready jobs."""
    if not session.execute("has_ready_backlog", min_backlog=MIN_BACKLOG):
        session.execute("drop_task_index")
