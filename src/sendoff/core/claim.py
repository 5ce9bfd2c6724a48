"""The requests and results that a worker exchanges with its store.

One round trip stores the outcomes of earlier claims and makes new claims, in one commit. A claim
is identified by its worker and a token. Every write to a claimed job is conditional on both, so a
request can be repeated, and a worker that has lost a job cannot finish it.
"""

from typing import Literal

from msgspec import Struct

from sendoff.core.failure_callbacks import FailureCallback, FailureReason
from sendoff.core.failures import Failure
from sendoff.core.history import HistoryRow

# A claim stops at this many bytes of payload, though it always takes one job.
MAX_CLAIM_BYTES = 8 * 1024 * 1024


class ClaimedJob(Struct, array_like=True, gc=False):
    """A job that a worker has claimed. A store may omit the fields that have defaults."""

    id: int
    task: str
    payload: str
    created_at_microseconds: int
    attempts: int = 0
    crashes: int = 0
    timed_out: int = 0
    order_key: str | None = None
    headers: str | None = None
    expires_in: float | None = None
    context: str | None = None
    # Seconds since a worker first failed to decode its arguments.
    undecodable_for: float | None = None
    partition_key: str | None = None
    # Only for the history: the seconds from its enqueue to its due time, its priority, its debounce
    # key, and the first line of its last failure.
    details: tuple[float, int, str | None, Failure | None] | None = None


class Outcome(Struct):
    """A job's new state, unless it is deleted. `delay` is its retry delay or its retention."""

    id: int
    state: Literal["scheduled", "dead", "done"]
    attempts: int
    delay: float = 0
    error: str | None = None
    holds_key: bool = False
    result: str | None = None
    # If set, this replaces the payload of the retained job.
    payload: str | None = None
    # Whether the job waits for a worker that can decode its arguments.
    is_undecodable: bool = False
    # For a dead job: why it is dead, and the jobs to insert in the same commit.
    reason: FailureReason | None = None
    callbacks: tuple[FailureCallback, ...] | None = None


class AckBatch(Struct):
    """The results of one claim: jobs to delete, jobs to release, and other outcomes."""

    claim_token: int
    queue: str
    finished_ids: list[int] = []
    released_ids: list[int] = []
    outcomes: list[Outcome] = []
    closes_claim: bool = False
    # The records of the jobs that succeeded. The store keeps those of the jobs that it ends.
    history: HistoryRow | None = None
    # By job id, the results of those `finished_ids` that are children of workflows.
    child_results: dict[int, str] | None = None


class ClaimRequest(Struct):
    """A request for up to `limit` jobs. With `isolated`, only jobs that must run in isolation."""

    claim_token: int
    queue: str
    tasks: tuple[str, ...]
    limit: int
    isolated: bool = False
    # The worker's App. Jobs of Apps with other names are skipped.
    app: str | None = None
    # The round-robin starts at the first partition whose key is not less than this.
    partition_cursor: str = ""
    # Set while another claim from the queue is in flight. Only the jobs that follow acknowledged
    # ones in their order keys are then claimed.
    skips_ready_jobs: bool = False
    # A store whose round trips overlap may stop after this many partitions that can start a job.
    max_partitions: int | None = None


class ClaimResult(Struct):
    """The jobs that one `ClaimRequest` claimed, and when to poll again."""

    jobs: list[ClaimedJob] = []
    # Whether due jobs may remain, so that another claim is useful.
    has_more: bool = False
    # Seconds until the queue's rate allows another start, and until a scheduled job is due or a
    # skipped partition may start one.
    rate_delay: float = 0
    due_in: float | None = None
    # Whether the queue has a global concurrency or any rate, under which nothing is prefetched.
    is_limited: bool = False
    # The sum of the seconds for which `jobs` had been ready.
    total_wait: float = 0
    # Whether `jobs` follow, in their order keys, jobs that the same round trip has finished.
    has_successors: bool = False
    # The value for the next request, or None if it is unchanged.
    partition_cursor: str | None = None


class AckAndClaimRequest(Struct):
    """One round trip: the outcomes to store, and then the claims to make."""

    worker_id: int
    ack_batches: list[AckBatch]
    claim_requests: list[ClaimRequest]
    # If set, the worker's claims with any other token are released: their responses were lost.
    held_tokens: list[int] | None = None
    # Whether an empty result must prove that no job is due, at any cost.
    full_scan: bool = False


class AckAndClaimResult(Struct):
    """The response to an `AckAndClaimRequest`, with one result for each claim request."""

    claim_results: list[ClaimResult]
    # Outcomes that were stored, and those to send again because a transaction holds their job.
    stored_ids: list[int] = []
    locked_ids: list[int] = []
    # Whether a delivery or a debounced job in another queue may have been unblocked.
    has_group_wakeups: bool = False
    # The store's time at the claims.
    now: float = 0


class WorkerRecord(Struct):
    """A registered worker, with its heartbeat count and the queues whose jobs it holds."""

    id: int
    name: str
    heartbeat_count: int
    queues: list[str]


class Deregistration(Struct):
    """Removes a worker and releases its jobs, unless `heartbeat_count` is set and outdated."""

    worker_id: int
    crashed: bool = False
    timed_out_ids: list[int] = []
    heartbeat_count: int | None = None


class DiscoveredQueues(Struct):
    """The queues that have had a job of certain tasks, and those with a job to run in isolation."""

    queues: list[str]
    isolated_queues: list[str]
    # The other tasks that the store has had jobs of.
    unknown_tasks: list[str] = []


class MaintenanceResult(Struct):
    """The jobs that one batch of maintenance expired, and whether work remains."""

    expired_ids: list[int]
    has_more: bool
    expired_by_queue: dict[str, int] = {}
