"""The data types of jobs: attributes to insert, insert results, filters and stored records."""

from collections.abc import Sequence
from functools import cached_property
from typing import Literal

from msgspec import Struct

from sendoff.core.failures import Failure, resolve_references
from sendoff.core.progress import Progress

type JobState = Literal["ready", "scheduled", "waiting", "running", "dead", "done"]
type RecordState = Literal["ready", "scheduled", "waiting", "running", "dead", "done", "cancelled"]
type Admission = Literal["accepted", "duplicate", "shed"]

JOB_STATES: tuple[JobState, ...] = ("ready", "scheduled", "waiting", "running", "dead", "done")
UNSTARTED_STATES: tuple[JobState, ...] = ("ready", "scheduled", "waiting")
MAX_JOB_ID = 2**63 - 1
DEFAULT_IDEMPOTENCY_WINDOW = 86400.0
# A job keeps its first failure and its latest ones.
MAX_FAILURE_COUNT = 50
PREVIEW_LENGTH = 300
# The stores' SQL repeats this value.
APP_SEPARATOR = "\x1fapp:"


class JobAttributes(Struct, frozen=True, omit_defaults=True, dict=True):
    """Everything but the payload that a store needs for a new job. Times are Unix timestamps."""

    task: str
    queue: str
    priority: int = 0
    order_key: str | None = None
    idempotency_key: str | None = None
    idempotency_window: float | None = None
    delay: float | None = None
    at: float | None = None
    expires_in: float | None = None
    expires_at: float | None = None
    headers: str | None = None
    context: str | None = None
    # The key prefix of the job's attachments in the file store.
    attachment_prefix: str | None = None
    # The name of the App that owns it. Any App's worker may claim a job that has none.
    app: str | None = None
    # For a keyed delivery: its key orders it among the jobs of `order_group`, in any queue.
    order_group: str | None = None
    # The key that it would have if its exchange were ordered. It keeps its order among those jobs.
    exchange_key: str | None = None
    # The key that orders the job within its queue, if that is not `order_key`.
    sequence_key: str | None = None
    partition_key: str | None = None
    debounce_key: str | None = None
    debounce_delay: float | None = None
    debounce_max_delay: float | None = None
    # The workflow step whose child it is. It is negative for a compensation. Capacity does not
    # apply to either.
    workflow_step_id: int | None = None
    # The task's earlier names, set only with a key. An idempotency key is stored under every name,
    # and a debounce key under the first alias.
    aliases: tuple[str, ...] = ()

    @cached_property
    def fast_path_fields(self) -> dict[str, object] | None:
        """The fields of a single-row insert, or None if any option except `priority` is set."""
        task, queue, priority = self.task, self.queue, self.priority
        if self != JobAttributes(task, queue, priority, app=self.app):
            return None
        return {"task": task, "queue": queue, "priority": priority, "app": self.app or ""}

    @cached_property
    def encoded_fast_path_fields(self) -> list[bytes]:
        """The values of `fast_path_fields` as UTF-8 text, or an empty list if it is None."""
        return [str(value).encode() for value in (self.fast_path_fields or {}).values()]

    def get_due_time(self, now: float) -> float:
        """Return the earliest start time of a job that is inserted at `now`."""
        return max(now, self.at or now + (self.delay or 0))

    def get_expiry_time(self, now: float) -> float | None:
        """Return the expiry time of a job that is inserted at `now`, or None if it has none."""
        return self.expires_at if self.expires_in is None else now + self.expires_in


class InsertBatch(Struct, gc=False):
    """Consecutive new jobs with equal attributes. A batch with an idempotency key has one job."""

    attributes: JobAttributes
    payloads: list[str]


def get_fast_path_fields(batches: Sequence[InsertBatch]) -> dict[str, object] | None:
    """Return the parameters of a store's single-row insert, or None if it does not apply.

    It applies if `batches` has one job, with no option except its priority.
    """
    batch = batches[0]
    if len(batches) > 1 or len(batch.payloads) > 1:
        return None
    fields = batch.attributes.fast_path_fields
    return fields and fields | {"payload": batch.payloads[0]}


def qualify_name(name: str, app: str | None) -> str:
    """Return the key under which App `app` stores an idempotency key or a task's metadata."""
    return f"{name}{APP_SEPARATOR}{app}" if app else name


class InsertResult(Struct, gc=False):
    """The ids of a batch's accepted jobs, in order. The remaining jobs were shed."""

    ids: list[int]
    duplicate: bool = False


class JobFilter(Struct, frozen=True):
    """Selects up to `limit` jobs with ids between `after` and `before`, in order of id.

    `newest_first` reverses the order. `retrying` selects jobs by whether an attempt has failed.
    `heads_only` selects only the jobs that hold an order key. `sequence_key` selects the first jobs
    of that key in `queue`. `app` excludes the jobs of Apps with other names. `app_tasks` also
    excludes jobs, but not messages, that have no App and a task that is not listed. With
    `preview_only`, a record has a truncated payload and the first line of its last failure.
    """

    id: int | None = None
    queue: str | None = None
    task: str | None = None
    states: tuple[JobState, ...] = JOB_STATES
    after: int = 0
    limit: int = 1000
    ids: list[int] | None = None
    heads_only: bool = False
    sequence_key: str | None = None
    preview_only: bool = False
    app: str | None = None
    app_tasks: list[str] | None = None
    partition_key: str | None = None
    before: int = MAX_JOB_ID
    newest_first: bool = False
    retrying: bool | None = None
    # Excludes the workflows whose compensations forbid this kind of re-run, and their descendants.
    rerun_mode: Literal["resume", "restart"] | None = None
    # Excludes the jobs that run a workflow's compensations.
    skips_compensations: bool = False


class JobRecord(Struct):
    """A stored job or a history record. `payload`, `headers`, `context` and `result` are JSON."""

    id: int
    queue: str
    task: str
    state: RecordState
    priority: int
    attempts: int
    crashes: int
    created_at: float
    due_at: float
    expires_at: float | None
    order_key: str | None
    holds_key: bool
    payload: str
    headers: str | None
    context: str | None
    result: str | None
    failures: list[Failure]
    # The key that orders the job within its queue: its order key, or "" in an ordered queue.
    line: str | None
    worker: int | None
    # Set while it waits for a worker that can decode its arguments.
    undecodable_since: float | None = None
    app: str | None = None
    # For a waiting delivery: the id of an earlier delivery of its key, perhaps in another queue.
    blocked_by: int | None = None
    debounce_key: str | None = None
    partition_key: str | None = None
    progress: Progress | None = None
    # Whether it is still running after cancel(interrupt=True).
    is_cancelled: bool = False
    # When the successful attempt started. Only the history records it.
    started_at: float | None = None
    # When it became done, dead or cancelled.
    finished_at: float | None = None
    # Whether only the history has it, with at most 1 KiB of `payload` and one line of `failures`.
    is_history: bool = False
    # Set for a workflow that has started or has a signal, like `WorkflowStatus.rerun_state`.
    workflow_state: str | None = None

    def __post_init__(self) -> None:
        resolve_references(self.failures)
        if self.finished_at is None and self.state in ("dead", "done"):
            self.finished_at = self.due_at
