"""Inserts and reads the children of workflow steps, whose ids are stored in chunks."""

from collections.abc import Sequence

from msgspec import json

from sendoff.core.job import InsertBatch, InsertResult
from sendoff.core.workflows import ChildOutcome, ChildPage
from sendoff.runtime.operations import run_operation
from sendoff.stores.sqlite import enqueue
from sendoff.stores.sqlite.session import Session
from sendoff.stores.sqlite.sql import encode_json


def insert_chunk(
    session: Session,
    batches: Sequence[InsertBatch],
    now: float,
    first_index: int = 0,
    task_runs: Sequence[tuple[str, int]] = (),
    replaced_indexes: Sequence[int] | None = None,
) -> list[InsertResult]:
    """Insert `batches` as the chunk at `first_index`, or in place of some of its children."""
    step_id = batches[0].attributes.workflow_step_id
    results = run_operation(enqueue.insert_jobs(session.adapter, batches, lambda: now))
    assert isinstance(results, list) and step_id, "capacity does not apply to children"
    job_ids = new_ids = [job_id for result in results for job_id in result.ids]
    if replaced_indexes and (chunk := _read_chunk(session, step_id, first_index)):
        job_ids, old_ids = chunk.job_ids, []
        for index, job_id in zip(replaced_indexes, new_ids, strict=True):
            old_ids.append(job_ids[index - first_index])
            job_ids[index - first_index] = job_id
        session.execute("delete_child_outcomes", step_id=step_id, ids=encode_json(old_ids))
    session.execute(
        "upsert_child_chunk",
        step_id=step_id,
        first_index=first_index,
        task_runs=encode_json(task_runs),
        job_ids=encode_json(job_ids),
    )
    session.execute(
        "count_inserted_children",
        step_id=step_id,
        job_count=len(new_ids),
        child_count=first_index + len(job_ids),
    )
    return results


def read_children(session: Session, step_id: int, start_index: int, limit: int) -> ChildPage | None:
    """Return up to `limit` children of the chunk that contains `start_index`."""
    if page := _read_chunk(session, step_id, start_index):
        page.job_ids = page.job_ids[start_index - page.first_index :][:limit]
        outcomes = session.execute(
            "read_child_outcomes", step_id=step_id, ids=encode_json(page.job_ids)
        )
        page.outcomes = json.decode(outcomes, type=list[ChildOutcome])
    return page


def _read_chunk(session: Session, step_id: int, start_index: int) -> ChildPage | None:
    response = session.execute("read_child_chunk", step_id=step_id, start_index=start_index)
    return json.decode(response, type=ChildPage) if response else None
