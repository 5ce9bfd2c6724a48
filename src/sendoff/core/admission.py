"""Admission control: decides which new jobs a queue accepts, sheds or refuses."""

from collections.abc import Mapping, Sequence
from math import ceil

from msgspec import Struct

from sendoff.core.job import InsertBatch, InsertResult, JobAttributes, qualify_name
from sendoff.core.queue import OverflowPolicy
from sendoff.errors import QueueFull

MAX_RETRY_AFTER = 60
# A store has a shorter path for one job that sets only these attributes.
SINGLE_INSERT_FIELDS = frozenset(
    {"task", "queue", "app", "priority", "order_key", "partition_key", "headers", "context"}
    | {"delay", "at", "expires_in", "expires_at"}
)


class CapacityExceeded(Struct, tag=True):
    """Nothing was stored, because `requested_count` more jobs exceed the capacity of `queue`."""

    queue: str
    capacity: int
    overflow: OverflowPolicy
    requested_count: int
    oldest_age: float

    @property
    def can_ever_fit(self) -> bool:
        """Whether the jobs would be accepted if the queue were empty."""
        return self.requested_count <= self.capacity

    def to_error(self) -> QueueFull:
        """Return the QueueFull error, with an estimate of when to retry."""
        # By Little's law, a full queue turns over once in the age of its oldest job.
        estimate = self.oldest_age * self.requested_count / self.capacity
        retry_after = min(max(1, ceil(estimate)), MAX_RETRY_AFTER)
        if not self.can_ever_fit:
            state = (
                f"holds {self.capacity:,} jobs, so {self.requested_count:,} can never fit at once"
            )
            remedy = "enqueue fewer at a time, or raise capacity"
        else:
            state = (
                f"is full ({self.capacity:,} of {self.capacity:,} jobs)"
                if self.requested_count == 1
                else f"cannot accept {self.requested_count:,} more jobs "
                f"(capacity {self.capacity:,})"
            )
            remedy = f"retry in about {retry_after} s, raise capacity, or add workers"
        return QueueFull(f'queue "{self.queue}" {state}: {remedy}', self.queue, retry_after)


class LockConflict(Struct, tag=True):
    """Nothing was stored, because an open transaction holds one of the idempotency keys."""

    deadlock: bool = False


type EnqueueResult = list[InsertResult] | CapacityExceeded | LockConflict


class QueueCapacity(Struct):
    """A queue's capacity and overflow policy, with its job count and its oldest job's age."""

    capacity: int
    overflow: OverflowPolicy
    depth: int
    oldest_age: float


def get_idempotency_entry(attributes: JobAttributes) -> tuple[str, str]:
    """Return the task and the stored form of the idempotency key in `attributes`."""
    return attributes.task, qualify_name(attributes.idempotency_key or "", attributes.app)


def list_idempotency_entries(attributes: JobAttributes) -> list[tuple[str, str]]:
    """Return the entry of the idempotency key, if any, under the task and each of its aliases."""
    if not attributes.idempotency_key:
        return []
    task, key = get_idempotency_entry(attributes)
    return [(name, key) for name in (task, *attributes.aliases)]


def admit_batches(
    batches: Sequence[InsertBatch],
    capacities: Mapping[str, QueueCapacity],
    job_ids_by_key: dict[tuple[str, str], int],
    next_id: int,
) -> list[InsertResult] | CapacityExceeded:
    """Assign ids from `next_id` to the accepted jobs, for a store with one writer at a time.

    `job_ids_by_key` maps a task and an idempotency key to a job id. New keys are added to it.
    """
    results = []
    added_counts: dict[str, int] = {}
    for batch in batches:
        attributes, job_count = batch.attributes, len(batch.payloads)
        keys = list_idempotency_entries(attributes)
        if keys and (
            existing_ids := [job_ids_by_key[key] for key in keys if key in job_ids_by_key]
        ):
            results.append(InsertResult(existing_ids[:1], duplicate=True))
            continue
        if (limit := capacities.get(queue := attributes.queue)) and not attributes.workflow_step_id:
            added_count = added_counts.get(queue, 0)
            free_count = max(0, limit.capacity - limit.depth - added_count)
            # Shedding a debounced job would let earlier arguments run instead.
            if job_count > free_count and (limit.overflow != "shed" or attributes.debounce_key):
                return CapacityExceeded(
                    queue, limit.capacity, limit.overflow, added_count + job_count, limit.oldest_age
                )
            job_count = min(job_count, free_count)
            added_counts[queue] = added_count + job_count
        if keys and job_count:
            job_ids_by_key.update(dict.fromkeys(keys, next_id))
        results.append(InsertResult(list(range(next_id, next_id + job_count))))
        next_id += job_count
    return results
