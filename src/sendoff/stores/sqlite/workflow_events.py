"""Processes the events that resume and terminate workflows. Triggers insert those events."""

from msgspec import json

from sendoff.core.job import InsertBatch
from sendoff.core.workflows import EVENT_BATCH_SIZE
from sendoff.runtime.operations import run_operation
from sendoff.stores.sqlite import cancellation, transitions, workflow_children
from sendoff.stores.sqlite.session import Session
from sendoff.stores.sqlite.sql import encode_json


def has_events(session: Session) -> bool:
    """Return whether `process_events` has work to do. Needs no write lock."""
    return bool(session.execute("has_workflow_events"))


def process_events(session: Session, now: float) -> bool:
    """Consume the events of one batch of workflows. Returns whether there were any."""
    if not has_events(session):
        return False
    response = session.execute("list_workflows_with_events", limit=EVENT_BATCH_SIZE)
    workflows = json.decode(response, type=list[tuple[int, int]])
    session.execute("apply_workflow_events", max_id=workflows[-1][0])
    session.execute("delete_workflow_events", max_id=workflows[-1][0])
    for workflow_id, has_new_signal in workflows:
        _advance_workflow(session, workflow_id, bool(has_new_signal), now)
    return True


def _advance_workflow(session: Session, workflow_id: int, has_new_signal: bool, now: float) -> None:
    """Finish the steps whose children have all ended, and then act on the job's state."""
    session.execute("freeze_child_errors", workflow_id=workflow_id)
    session.execute("finish_child_steps", workflow_id=workflow_id, now=now)
    match json.decode(session.execute("get_workflow_job", workflow_id=workflow_id) or "null"):
        case None:
            if _terminate_workflow(session, workflow_id, now):
                # Without the steps, nothing would prevent a retry of undone or restarted work.
                if workflow_id < 0 or session.execute("was_compensated", workflow_id=workflow_id):
                    _purge_dead_descendants(session, workflow_id, now, heads_only=False)
                session.execute("delete_workflow_steps", workflow_id=workflow_id)
                session.execute("delete_workflow_signals", workflow_id=workflow_id)
        case [_, None]:
            # It has a signal before its start. The mark makes its deletion remove that signal.
            session.execute(
                "set_workflow_state", workflow_id=workflow_id, workflow_state="signalled"
            )
        case ["dead", workflow_state]:
            if _terminate_workflow(session, workflow_id, now) and workflow_state == "compensable":
                session.execute(
                    "set_workflow_state", workflow_id=workflow_id, workflow_state="compensated"
                )
        case ["scheduled", _]:
            session.execute(
                "resume_workflow", workflow_id=workflow_id, has_new_signal=has_new_signal, now=now
            )


def _terminate_workflow(session: Session, workflow_id: int, now: float) -> bool:
    """Cancel children, or else start the next compensation. Returns whether nothing remains."""
    if session.execute("has_pending_children", workflow_id=workflow_id):
        if chunk := session.execute("find_uncancelled_chunk", workflow_id=workflow_id):
            _cancel_chunk(session, *json.decode(chunk, type=tuple[int, list[int]]), now=now)
            session.execute("insert_workflow_event", workflow_id=workflow_id)
        return False
    if compensation := session.execute("find_due_compensation", workflow_id=workflow_id):
        # They can no longer be retried, and the compensation may need one of their keys.
        _purge_dead_descendants(session, workflow_id, now, heads_only=True)
        batch = json.decode(compensation, type=InsertBatch)
        workflow_children.insert_chunk(session, [batch], now)
        session.execute("start_compensation", step_id=batch.attributes.workflow_step_id, now=now)
        return False
    return True


def _purge_dead_descendants(
    session: Session, workflow_id: int, now: float, *, heads_only: bool
) -> None:
    """Purge a workflow's dead descendants, or with `heads_only`, those that hold an order key."""
    response = session.execute(
        "list_dead_descendants", workflow_id=workflow_id, heads_only=heads_only
    )
    job_ids = json.decode(response, type=list[int])
    run_operation(transitions.end_jobs(session.adapter, now, cancelled_ids=job_ids))


def _cancel_chunk(session: Session, step_id: int, job_ids: list[int], *, now: float) -> None:
    session.execute("advance_sweep", step_id=step_id, job_count=len(job_ids))
    response = session.execute("group_pending_children", ids=encode_json(job_ids))
    unclaimed_ids, claimed_ids = json.decode(response, type=tuple[list[int], list[int]])
    run_operation(transitions.end_jobs(session.adapter, now, cancelled_ids=unclaimed_ids))
    run_operation(cancellation.interrupt_jobs(session.adapter, claimed_ids, now))
