"""The interfaces that a store implements, one for each kind of consumer.

Annotate a parameter with the role that it needs. To require several, declare a protocol that
inherits them: `class RollupStore(MetadataStore, LeaseStore, Protocol)`. Every method is
thread-safe, makes one commit at most, and raises `StoreError` if the database is unavailable.
The roles for the history, progress, partitions, schedules and workflows have their own modules.
"""

import threading
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from sendoff.core.admission import EnqueueResult
from sendoff.core.cancellation import CancellationRequest, CancellationResponse
from sendoff.core.claim import (
    AckAndClaimRequest,
    AckAndClaimResult,
    AckBatch,
    Deregistration,
    DiscoveredQueues,
    MaintenanceResult,
    WorkerRecord,
)
from sendoff.core.debounce import DebounceGroup
from sendoff.core.history import HistoryRow
from sendoff.core.job import InsertBatch, JobFilter, JobRecord
from sendoff.core.message_move import (
    DeadLetter,
    FinalState,
    InsertMessagesRequest,
    LeaseRequest,
    MessageBatch,
    MetadataSection,
    MoveMessagesRequest,
    MoveResult,
    PeekRequest,
    SubscriptionPlanner,
    SubscriptionUpdate,
)
from sendoff.core.queue import QueueConfig, QueueStatus
from sendoff.core.stats import EXACT_COUNT_LIMIT, DatabaseHealth, StoreStats, UndecodableJobs
from sendoff.runtime.operations import Operation
from sendoff.stores.schema import SchemaVersion
from sendoff.stores.transactions import TransactionAdapter

# Sorts after every metadata key.
MAX_KEY = "\U0010ffff"


class SchemaManager(Protocol):
    """Reads and upgrades the schema, and identifies the database."""

    @abstractmethod
    def get_version(self) -> SchemaVersion | None:
        """Return the stored schema's version, or None if there is no schema. Creates nothing."""

    @abstractmethod
    def apply_migrations(self) -> None:
        """Create the schema, or upgrade it towards `SCHEMA_VERSION`."""

    @abstractmethod
    def get_store_id(self) -> str:
        """Return a permanent id that distinguishes this store from others on one file backend.

        It does not call `prepare`, so it is safe while the caller has a transaction open.
        """

    @abstractmethod
    def get_instance_id(self) -> str:
        """Return an id of the physical database. Unlike the store id, it differs in a copy."""

    def is_instance(self, instance_id: str) -> bool:
        """Return whether a stored `instance_id` identifies this physical database."""
        return instance_id == self.get_instance_id()


class StoreClock(Protocol):
    """Reads the clock by which the store schedules jobs and expires leases."""

    @abstractmethod
    def get_time(self) -> float:
        """Return the store's current time as a Unix timestamp."""


class JobNotifier(Protocol):
    """Wakes pollers when jobs are inserted. A notification can be lost, so they also poll."""

    @abstractmethod
    def notify_listeners(self) -> None:
        """Wake the pollers of this process."""

    @abstractmethod
    def listen_for_jobs(self, wake: Callable[[], None], stopped: threading.Event) -> None:
        """Call `wake` whenever another process may have inserted jobs, until `stopped` is set."""


class JobProducer(Protocol):
    """Inserts jobs."""

    @abstractmethod
    def insert_jobs(self, batches: Sequence[InsertBatch]) -> EnqueueResult:
        """Insert all of `batches` in one commit, or none. Never waits for capacity or a lock."""

    async def insert_jobs_on_loop(self, batches: Sequence[InsertBatch]) -> EnqueueResult | None:
        """Run `insert_jobs` on the event loop. Does nothing and returns None if it would block."""
        return None

    @abstractmethod
    def insert_jobs_in_transaction(
        self, transaction: TransactionAdapter, batches: Sequence[InsertBatch], lock_timeout: float
    ) -> Operation[EnqueueResult]:
        """Insert `batches` in the application's `transaction`, which a rejection leaves usable.

        It may wait `lock_timeout` seconds for a key's lock, so that a deadlock is detected.
        """


class JobConsumer(Protocol):
    """Claims jobs for a worker and records their outcomes."""

    @abstractmethod
    def ack_and_claim(self, request: AckAndClaimRequest) -> AckAndClaimResult:
        """Record the outcomes of finished jobs and claim new ones, in one round trip."""

    @abstractmethod
    def complete_in_transaction(
        self, transaction: TransactionAdapter, worker_id: int, ack_batch: AckBatch
    ) -> Operation[bool]:
        """Record `ack_batch` in the application's `transaction`.

        Returns False if `worker_id` no longer holds all of its jobs.
        """

    @abstractmethod
    def list_active_queues(self, due_within: float) -> list[str]:
        """Return every queue in which a claim may find a job within `due_within` seconds."""

    @abstractmethod
    def discover_queues(self, tasks: Sequence[str], app: str | None = None) -> DiscoveredQueues:
        """Return the queues that have been used for `tasks`, and the names of all other tasks."""


class WorkerRegistry(Protocol):
    """Tracks which workers are alive."""

    @abstractmethod
    def register_worker(self, worker_id: int, name: str) -> None:
        """Add a worker. For one that is already registered, this counts as a heartbeat."""

    @abstractmethod
    def send_heartbeat(self, worker_ids: Sequence[int]) -> list[WorkerRecord]:
        """Increment the heartbeat count of each of `worker_ids` that is still registered.

        Returns all workers as of that commit, from which the caller detects expired ones.
        """

    @abstractmethod
    def list_workers(self) -> list[WorkerRecord]:
        """Return all registered workers. Writes nothing."""

    @abstractmethod
    def deregister_worker(self, deregistration: Deregistration) -> bool:
        """Remove a worker, and release its jobs and leases.

        Does nothing and returns False if it has sent a heartbeat since the expected count.
        """


class Maintenance(Protocol):
    """Removes expired rows and finds attachments that can be deleted."""

    @abstractmethod
    def run_maintenance(self, *, full_scan: bool) -> MaintenanceResult:
        """Expire one batch of jobs and results, and release the jobs of deregistered workers.

        With `full_scan`, also do the less urgent work, such as pruning idempotency keys.
        """

    @abstractmethod
    def find_unreferenced_prefixes(self, prefixes: Sequence[str]) -> list[str]:
        """Return those attachment `prefixes` that no job references, even an uncommitted one."""

    @abstractmethod
    def pop_unreferenced_prefixes(self) -> list[str]:
        """Return a batch of deleted jobs' attachment directories that no other job references.

        The whole batch leaves the garbage collection queue, including the referenced ones.
        """


class MessageStore(Protocol):
    """Reads and moves the messages of a FIFO queue, such as an outbox, without claiming them."""

    @abstractmethod
    def peek_messages(self, request: PeekRequest) -> MessageBatch:
        """Return the first due messages of a queue, which stay in it."""

    @abstractmethod
    def lease_messages(self, request: LeaseRequest) -> MessageBatch:
        """Return the first due messages of a queue, and acquire its lease in the same commit.

        While the lease lasts, `delete_jobs` skips the queue's waiting messages. If the queue has
        no messages or another holder has the lease, none are returned and the lease is unchanged.
        """

    @abstractmethod
    def count_delivery_attempt(self, job_id: int) -> int:
        """Increment a message's attempt count. Returns the previous count, or 0 if it is gone."""

    @abstractmethod
    def ack_messages(
        self,
        queue: str,
        deleted_ids: Sequence[int],
        final_states: Sequence[FinalState] = (),
        history: HistoryRow | None = None,
    ) -> None:
        """Remove processed messages from `queue`. Those no longer waiting in it are skipped.

        `deleted_ids` are deleted, and `final_states` stay stored as done or dead jobs. `history`
        is inserted whole, since a skipped message has been sent too.
        """

    @abstractmethod
    def move_messages(self, request: MoveMessagesRequest) -> MoveResult:
        """Remove messages from a queue and insert their deliveries, in one commit or not at all."""

    @abstractmethod
    def insert_messages(self, request: InsertMessagesRequest) -> MoveResult:
        """Insert received messages with their deduplication keys, in one commit or not at all."""

    @abstractmethod
    def dead_letter_message(self, request: DeadLetter) -> None:
        """Dead-letter a waiting message. `MessageBatch.held_keys` then lists its order key."""

    @abstractmethod
    def defer_messages(self, queue: str, order_keys: Mapping[int, str]) -> None:
        """Hide waiting messages until the dead message that holds their order key is gone.

        `order_keys` maps job ids to keys. A message whose key is no longer held is skipped.
        Retrying or deleting the dead message restores the deferred ones in their original order.
        """

    @abstractmethod
    def find_dedup_keys(self, scope: str, keys: Sequence[str]) -> set[str]:
        """Return those of the deduplication `keys` that are stored in `scope`."""


class LeaseStore(Protocol):
    """Grants named, expiring, exclusive leases. A queue's lease has the queue's name."""

    @abstractmethod
    def acquire_lease(self, name: str, holder_id: int, duration: float) -> bool:
        """Acquire or renew a lease for `duration` seconds. Returns False if another holds it."""

    @abstractmethod
    def release_lease(self, name: str, holder_id: int) -> None:
        """Release a lease if `holder_id` holds it."""


class MetadataStore(Protocol):
    """Stores text values by section and key. Each write increments the section's revision."""

    @abstractmethod
    def read_entries(self, section: str, start: str = "", stop: str = MAX_KEY) -> MetadataSection:
        """Return the entries of `section` for which `start <= key < stop`."""

    @abstractmethod
    def get_revision(self, section: str) -> int:
        """Return the revision of `section`, which is 0 until its first write."""

    @abstractmethod
    def write_entries(
        self, section: str, entries: Mapping[str, str | None], expected_revision: int | None = None
    ) -> bool:
        """Set `entries` in `section`. A value of None deletes its key.

        Writes nothing and returns False if `expected_revision` is given and is not current.
        """


class SubscriptionStore(MetadataStore, Protocol):
    """Writes the metadata section that lists subscriptions."""

    @abstractmethod
    def update_subscriptions(self, update: SubscriptionUpdate) -> None:
        """Write the entries and regroup the subscribers' pending deliveries, in one commit."""

    @abstractmethod
    def apply_subscription_plan(self, plan: SubscriptionPlanner) -> None:
        """Call `plan` with the stored subscriptions, and apply the update that it returns."""

    @abstractmethod
    def update_subscriptions_in_transaction(
        self, transaction: TransactionAdapter, plan: SubscriptionPlanner
    ) -> Operation[bool]:
        """Apply `plan` while `transaction` is open. Returns whether the update is committed."""


class JobAdmin(Protocol):
    """Lists, counts, retries and deletes jobs, and configures queues."""

    @abstractmethod
    def upsert_queue(self, queue: str, config: QueueConfig) -> None:
        """Store the settings in `config`, and keep the queue's other settings."""

    @abstractmethod
    def delete_queue(self, queue: str) -> bool:
        """Delete the settings and counters of `queue`. Returns False instead if it has any job."""

    def list_queue_statuses(self) -> list[QueueStatus]:
        """Return each queue's job counts and settings."""
        return self.get_stats().build_queue_statuses()

    @abstractmethod
    def list_jobs(self, job_filter: JobFilter) -> list[JobRecord]:
        """Return the jobs that match `job_filter`."""

    @abstractmethod
    def get_stats(self, exact_up_to: int = EXACT_COUNT_LIMIT) -> StoreStats:
        """Return job counts by queue and state. Counts above `exact_up_to` may be estimates."""

    @abstractmethod
    def get_health(self) -> DatabaseHealth:
        """Return the measurements of the database that `sendoff doctor` checks."""

    @abstractmethod
    def retry_jobs(self, job_filter: JobFilter) -> list[int]:
        """Requeue the dead jobs that match `job_filter` with no attempts. Returns their ids."""

    @abstractmethod
    def delete_jobs(self, job_filter: JobFilter) -> list[int]:
        """Delete the jobs that match `job_filter`, and return their ids.

        Running jobs and the waiting messages of a leased queue are skipped.
        """

    @abstractmethod
    def count_undecodable_jobs(self, due_within: float) -> list[UndecodableJobs]:
        """Count the jobs that workers could not decode and that are due in `due_within` seconds."""


class DebounceStore(Protocol):
    """Merges debounced jobs, and finds the replacement of a replaced one."""

    @abstractmethod
    def merge_debounced_jobs(self) -> bool:
        """Merge one batch, as claims and maintenance also do. Returns whether more may remain."""

    @abstractmethod
    def resolve_debounced_job(self, job_id: int) -> DebounceGroup:
        """Return the stored jobs that `job_id` leads to. Takes no lock."""


class CancellationStore(Protocol):
    """Passes cancellation requests to the workers that have claimed the jobs."""

    @abstractmethod
    def request_cancellation(
        self, request_id: int, job_ids: Sequence[int], interrupts: bool = False
    ) -> None:
        """Store a request to cancel `job_ids`. With `interrupts`, it applies to running jobs."""

    @abstractmethod
    def list_cancellation_requests(self, worker_id: int | None = None) -> list[CancellationRequest]:
        """Return the requests that have no response: all, or those for the jobs of `worker_id`."""

    @abstractmethod
    def respond_to_cancellation(self, response: CancellationResponse) -> None:
        """Store `response`, and delete the jobs of the accepted requests that are still open."""

    @abstractmethod
    def close_cancellation(self, request_id: int) -> int:
        """Return how many jobs a request has deleted or will interrupt.

        Later responses are ignored: it is deleted, except for the jobs that it must still stop.
        """
