"""What the end or the retry of a job changes in workflows, beyond the triggers of sendoff_jobs."""

from collections.abc import Sequence

from msgspec import json

from sendoff.core.workflows import CANCELLED_ERROR
from sendoff.runtime.operations import Operation
from sendoff.stores.sqlite.session import Session
from sendoff.stores.sqlite.sql import SQL, encode_json
from sendoff.stores.transactions import Query, TransactionAdapter


def record_cancellations(adapter: TransactionAdapter, job_ids: Sequence[int]) -> Operation[None]:
    """Precede the deletion of `job_ids`, whose trigger cannot tell it from a success."""
    parameters = {"ids": encode_json(job_ids)}
    yield Query(adapter, SQL["store_child_cancellations"], parameters | {"error": CANCELLED_ERROR})
    yield Query(adapter, SQL["mark_compensations_due"], parameters)


def reopen_workflows(session: Session, job_ids: Sequence[int], *, restarts: bool) -> None:
    """Make the retried workflows among `job_ids` resume at their failed steps, or restart."""
    response = session.execute("filter_started_workflow_ids", ids=encode_json(job_ids))
    for workflow_id in json.decode(response, type=list[int]):
        if not restarts:
            session.execute("reopen_failed_steps", workflow_id=workflow_id)
            continue
        # The old steps move to an id that no job has, and are cleaned up as a deleted workflow.
        detached_id = session.execute("get_unused_workflow_id")
        session.execute("detach_steps", workflow_id=workflow_id, detached_id=detached_id)
        session.execute("insert_workflow_event", workflow_id=detached_id)
        session.execute("insert_restarted_root", workflow_id=workflow_id, detached_id=detached_id)
        session.execute("set_workflow_state", workflow_id=workflow_id, workflow_state="resumable")
