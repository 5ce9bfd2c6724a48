"""`run_job`, `run_jobs` and `add_compensation`: the steps that are jobs of their own."""

import secrets
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import groupby, islice
from typing import Any, Literal

from msgspec import json
from msgspec.structs import replace

from sendoff.app.job_factory import BatchInserter, Job, submit_through
from sendoff.app.workflows.child_results import ChildResults, decode_child_result
from sendoff.app.workflows.run import WorkflowRun
from sendoff.core import workflows
from sendoff.core.job import InsertBatch, InsertResult, JobAttributes, JobFilter
from sendoff.core.retry import Permanent, Snooze
from sendoff.core.workflows import (
    SEPARATOR,
    ChildInsert,
    ParentLink,
    StepState,
    StoredStep,
    decode_parent_link,
)
from sendoff.errors import InvalidJob
from sendoff.runtime.operations import Operation

MAX_CHUNK_SIZE = 2000
MAX_CHUNK_BYTES = 8 * 1024 * 1024


def run_child(run: WorkflowRun, name: str, job: Job[Any]) -> Operation[Any]:
    """Enqueue `job` unless it is stored. Returns its result once it has ended."""
    step = yield from _wait_for_children(run, name, "job", [job])
    if step.result is not None and isinstance(job, Job):
        return decode_child_result(run, step, job._factory.name, step.result)
    results = ChildResults[Any](run, step)
    if step.failed_count:
        raise (yield from results.create_error())
    yield from results.read_page(0)
    return results[0]


def run_children(
    run: WorkflowRun,
    name: str,
    jobs: Iterable[Job[Any]],
    *,
    return_exceptions: bool,
    prefetches: bool = False,
) -> Operation[ChildResults[Any]]:
    """Like `run_child`, for any number of `jobs`. `prefetches` reads the first page of results."""
    step = yield from _wait_for_children(run, name, "jobs", jobs)
    results = ChildResults[Any](run, step)
    if step.failed_count and not return_exceptions:
        raise (yield from results.create_error())
    if step.child_count and prefetches:
        yield from results.read_page(0)
    return results


def add_compensation(run: WorkflowRun, name: str, job: Job[Any]) -> Operation[None]:
    """Store `job`, which is enqueued if the workflow is dead or cancelled."""
    name = run.reserve_name(name)
    step = run.get_step(f"{name}{SEPARATOR}compensation", "compensation")
    if step.state != "new":
        return
    # The sign identifies a compensation's job without a join.
    step.step_id = -_create_step_id()

    def store_batch(batches: list[InsertBatch]) -> Operation[list[InsertResult]]:
        step.result = json.encode(batches[0]).decode()
        run.add_result_bytes(step.result)
        yield from run.store_step(step, "registered")
        return [InsertResult([])]

    if isinstance(job, Job) and job._factory._attachments:
        raise Permanent(f'compensation "{name}" has attachments: pass it an id instead')
    yield from _submit_jobs(run, step, [job], store_batch)


def _wait_for_children(
    run: WorkflowRun, name: str, kind: Literal["job", "jobs"], jobs: Iterable[Job[Any]]
) -> Operation[StoredStep]:
    step = run.get_step(run.reserve_name(name), kind)
    if step.state in ("new", "enqueueing", "reopened"):
        yield from _enqueue_children(run, step, iter(jobs))
    if step.state == "pending":
        run.suspend(step)
    return step


def _enqueue_children(
    run: WorkflowRun, step: StoredStep, jobs: Iterator[Job[Any]]
) -> Operation[None]:
    """Insert `jobs` one chunk in each commit, continuing after the chunks of an earlier run."""
    step.step_id = step.step_id or _create_step_id()
    if step.state == "reopened":
        yield from _rerun_failed_children(run, step, jobs)
    else:
        next(islice(jobs, step.child_count, step.child_count), None)
    chunks = _split_into_chunks(jobs)
    chunk = next(chunks, None)
    if chunk is None:
        yield from run.store_step(step, "pending" if step.child_count else "done")
    while chunk:
        run.check_can_start_work()
        if step.child_count + len(chunk) > workflows.MAX_CHILD_COUNT:
            raise Permanent(
                f'step "{step.key}" exceeds the limit of {workflows.MAX_CHILD_COUNT:,} children: '
                "give each child several items"
            )
        next_chunk = next(chunks, None)
        state: StepState = "enqueueing" if next_chunk else "pending"
        insert = partial(_insert_chunk, run, step, state, step.child_count, None)
        yield from _submit_jobs(run, step, chunk, insert)
        step.state, step.child_count, chunk = state, step.child_count + len(chunk), next_chunk


def _rerun_failed_children(
    run: WorkflowRun, step: StoredStep, jobs: Iterator[Job[Any]]
) -> Operation[None]:
    """Retry the dead children, and replace those that were cancelled or purged."""
    assert step.step_id
    store, start = run.context.store, 0
    while start < step.child_count:
        page = yield from run.call_store(
            run.store.read_children, step.step_id, start, MAX_CHUNK_SIZE
        )
        if page is None:
            run.stop(Snooze(0))
        page_jobs = list(islice(jobs, len(page.job_ids)))
        if failed_ids := [outcome.job_id for outcome in page.outcomes if outcome.error]:
            job_filter = JobFilter(ids=failed_ids, limit=len(failed_ids), preview_only=True)
            for mode in ("resume", "restart"):
                dead_filter = replace(job_filter, states=("dead",), rerun_mode=mode)
                yield from run.call_store(store.retry_jobs, dead_filter)
            stored_jobs = yield from run.call_store(store.list_jobs, job_filter)
            # A retried child may have succeeded since the page was read.
            page = yield from run.call_store(
                run.store.read_children, step.step_id, start, MAX_CHUNK_SIZE
            )
            assert page
            missing_ids = {outcome.job_id for outcome in page.outcomes if outcome.error}
            missing_ids &= {*failed_ids} - {job.id for job in stored_jobs}
            offsets = [
                offset for offset in range(len(page_jobs)) if page.job_ids[offset] in missing_ids
            ]
            if offsets:
                indexes = [start + offset for offset in offsets]
                insert = partial(_insert_chunk, run, step, "reopened", start, indexes)
                yield from _submit_jobs(run, step, [page_jobs[item] for item in offsets], insert)
        start += len(page.job_ids)


def _split_into_chunks(jobs: Iterator[Job[Any]]) -> Iterator[list[Job[Any]]]:
    chunk, byte_count = [], 0
    for job in jobs:
        chunk.append(job)
        byte_count += len(getattr(job, "_payload", ""))
        if len(chunk) == MAX_CHUNK_SIZE or byte_count > MAX_CHUNK_BYTES:
            yield chunk
            chunk, byte_count = [], 0
    if chunk:
        yield chunk


def _insert_chunk(
    run: WorkflowRun,
    step: StoredStep,
    state: StepState,
    first_index: int,
    replaced_indexes: list[int] | None,
    batches: list[InsertBatch],
) -> Operation[list[InsertResult]]:
    task_runs = [
        (task, sum(len(batch.payloads) for batch in task_batches))
        for task, task_batches in groupby(batches, lambda batch: batch.attributes.task)
    ]
    checkpoint = run.build_checkpoint(step, state)
    request = ChildInsert(checkpoint, first_index, task_runs, replaced_indexes)
    results = yield from run.call_store(run.store.insert_children, request, batches)
    if results is None:
        run.stop(Snooze(0))
    run.context.store.notify_listeners()
    return results


def _submit_jobs(
    run: WorkflowRun, step: StoredStep, jobs: list[Job[Any]], insert: BatchInserter
) -> Operation[None]:
    """Pass the batches of `jobs` to `insert`, with their trace context and their parent."""
    name = step.key.partition(SEPARATOR)[0]
    link = _build_link(run, name)

    def link_and_insert(batches: list[InsertBatch]) -> Operation[list[InsertResult]]:
        for batch in batches:
            batch.attributes = _link_attributes(run, step, link, batch.attributes)
        return insert(batches)

    try:
        yield from submit_through(run.app, jobs, link_and_insert)
    except InvalidJob as error:
        raise Permanent(f'step "{name}": {error}') from None


def _build_link(run: WorkflowRun, name: str) -> ParentLink:
    """Return the link of this workflow's children, with the keys that it or an ancestor holds."""
    job, queue = run.attempt.job, run.attempt.claim.queue
    parent = decode_parent_link(job.context)
    depth = parent.depth + 1 if parent else 1
    if depth > workflows.MAX_NESTING_DEPTH:
        raise Permanent(
            f'step "{name}" exceeds the limit of {workflows.MAX_NESTING_DEPTH} nested workflows: '
            "use a loop, or enqueue the next workflow in a step"
        )
    held_keys = {entry[:2]: entry[2] for entry in parent.held_keys} if parent else {}
    if run.sequence_key is not None:
        is_ordered = run.sequence_key == "" or (queue, "") in held_keys
        held_keys[queue, "" if is_ordered else job.order_key or ""] = f"{SEPARATOR}{job.id}"
    return ParentLink(job.id, name, depth, tuple((*key, value) for key, value in held_keys.items()))


def _link_attributes(
    run: WorkflowRun, step: StoredStep, link: ParentLink, attributes: JobAttributes
) -> JobAttributes:
    """Return the attributes of a child. It runs within the turn of an ancestor that has its key."""
    definition = run.app._state.registry.find_definition(attributes.task)
    if definition is None:
        raise InvalidJob("a message has no result: publish it in run_step instead")
    for option in ("idempotency_key", "debounce_key"):
        if getattr(attributes, option):
            raise InvalidJob(
                f"a child or a compensation is enqueued exactly once, and takes no `{option}`: "
                "remove it, or enqueue the job in run_step"
            )
    nested_keys = [
        nested_key
        for queue, key, nested_key in link.held_keys
        if queue == attributes.queue and key in ("", attributes.order_key)
    ]
    parent = link if definition.is_workflow else ParentLink(link.id, link.step)
    return replace(
        attributes,
        context=json.encode(json.decode(attributes.context or "{}") | {"parent": parent}).decode(),
        workflow_step_id=step.step_id,
        sequence_key=nested_keys[0] if nested_keys else None,
    )


def _create_step_id() -> int:
    return secrets.randbits(62) + 1
