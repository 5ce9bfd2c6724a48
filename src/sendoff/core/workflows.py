"""The stored form of a workflow, and the requests that read and change it.

A workflow is a job. While it waits, that job is scheduled for its earliest deadline. Each step is
a row with a key. The row with `ROOT_KEY` is not a step: its `result` lists the keys that the
suspended workflow awaits, its `error` lists the keys that a re-run resets, and its `attempts`
counts restarts.

Whatever may resume or terminate a workflow inserts an event in its own commit: a signal, the end
of a child, and the workflow's own suspension, death or deletion. Workers consume the events and
then examine the stored state, so the order of concurrent commits cannot lose a wakeup.
"""

from functools import lru_cache
from typing import Literal

from msgspec import Struct, json

type StepKind = Literal["step", "sleep", "signal", "job", "jobs", "compensation", "root"]
# "enqueueing" and "reopened" precede "pending" for children. "registered" and "due" precede it for
# a compensation. "new" is never stored.
type StepState = Literal[
    "new", "enqueueing", "reopened", "registered", "due", "pending", "done", "failed"
]

ROOT_KEY = ""
# Separates a name from the rest of its key, and starts a nested sequence key. SQL repeats it.
SEPARATOR = "\x1f"
DEFAULT_RESULT_RETENTION = 86400.0
MAX_STEP_COUNT = 100_000
MAX_TOTAL_RESULT_BYTES = 64 * 1024 * 1024
MAX_NESTING_DEPTH = 100
MAX_CHILD_COUNT = 10_000_000
# How many workflows have their events processed in one pass.
EVENT_BATCH_SIZE = 500
CANCELLED_ERROR = "Cancelled: the job was cancelled before it finished"


class WorkflowClaim(Struct, frozen=True, gc=False):
    """The claim of a running workflow. Every write of that workflow is conditional on it."""

    workflow_id: int
    worker_id: int
    claim_token: int


class Checkpoint(Struct, omit_defaults=True, gc=False):
    """A step's new state. It is rejected if the claim is lost, or the step is done or failed."""

    workflow_id: int
    worker_id: int
    claim_token: int
    key: str
    kind: StepKind
    state: StepState
    position: int
    attempts: int
    result: str | None = None
    error: str | None = None
    # Seconds since the step started, and until its deadline or its next attempt.
    elapsed: float | None = None
    wake_in: float | None = None
    # The id by which children and compensation jobs refer to their step.
    step_id: int | None = None
    # The signal that this checkpoint consumes.
    signal_id: int | None = None
    # Set once after a crash, so that only crashes without progress count towards the limit.
    resets_crashes: bool = False


class StoredStep(Struct, array_like=True, gc=False):
    """What a replay needs to know about a step."""

    key: str
    kind: StepKind
    state: StepState
    position: int
    attempts: int = 0
    result: str | None = None
    error: str | None = None
    wake_at: float | None = None
    step_id: int | None = None
    child_count: int = 0
    failed_count: int = 0


class WorkflowSnapshot(Struct):
    """The steps of a workflow that starts or resumes, and the sequence key that its job holds."""

    steps: list[StoredStep]
    sequence_key: str | None


class CheckpointResponse(Struct):
    """The store's time, a snapshot for each held claim, and the indexes of rejected checkpoints."""

    now: float
    snapshots: list[WorkflowSnapshot | None]
    rejected_indexes: list[int]


class ChildInsert(Struct):
    """Adds children to the step of `checkpoint`, from index `first_index`.

    With `replaced_indexes`, which are in one stored chunk, the jobs replace those children instead.
    """

    checkpoint: Checkpoint
    first_index: int
    # Each entry is a task and the number of its consecutive jobs.
    task_runs: list[tuple[str, int]]
    replaced_indexes: list[int] | None = None


class ChildOutcome(Struct, array_like=True, gc=False):
    """How a child ended. A child that returned None has no outcome.

    `final_error` is the value of `error` when the step ended, which a later retry does not change.
    """

    job_id: int
    result: str | None
    error: str | None
    final_error: str | None


class ChildPage(Struct):
    """Consecutive children of one chunk. `task_runs` starts at the chunk's `first_index`."""

    first_index: int
    task_runs: list[tuple[str, int]]
    job_ids: list[int]
    outcomes: list[ChildOutcome]


class SignalRecord(Struct):
    """A signal that its workflow has not consumed. `error` says why a wait rejected it."""

    id: int
    name: str
    # JSON text.
    value: str
    sent_at: float
    error: str | None = None


class SignalTarget(Struct):
    """The job that a signal is for. `type_name` is set if it waits for a signal of that name."""

    task: str
    app: str | None
    type_name: str | None


class StepRecord(Struct):
    """A step of a workflow. `result` is JSON text, and times are Unix timestamps.

    `wake_at` is a pending step's deadline or next attempt. `job_id` is its first child's id.
    """

    name: str
    kind: StepKind
    state: StepState
    position: int
    attempts: int
    started_at: float
    finished_at: float | None
    wake_at: float | None
    result: str | None
    error: str | None
    job_id: int | None
    child_count: int
    # Dead and cancelled children count in both.
    ended_count: int
    failed_count: int


class WorkflowStatus(Struct):
    """One page of a workflow's steps, and what it waits for.

    `awaited_steps`, `compensations` and `signals` have at most one page of entries each.
    """

    step_count: int
    steps: list[StepRecord]
    awaited_steps: list[StepRecord]
    compensations: list[StepRecord]
    signals: list[SignalRecord]
    # Totals over the steps of `run_jobs`.
    child_count: int
    ended_count: int
    # "compensable" if its death causes compensations that have not all ended. Before its start
    # it is None, or "signalled" once it has a signal.
    rerun_state: Literal["signalled", "resumable", "compensable", "compensated"] | None


class ParentLink(Struct, frozen=True, omit_defaults=True):
    """The `parent` entry in the context of a child or a compensation."""

    id: int
    step: str
    depth: int = 1
    # For a child workflow: (queue, key, nested key) for each key that an ancestor holds.
    held_keys: tuple[tuple[str, str, str], ...] = ()


class _ChildContext(Struct):
    """Decodes only the `parent` field of a job's context."""

    parent: ParentLink | None = None


@lru_cache(maxsize=256)
def decode_parent_link(context: str | None) -> ParentLink | None:
    """Return the workflow that enqueued the job with `context`, or None if none did."""
    return json.decode(context or "{}", type=_ChildContext).parent
