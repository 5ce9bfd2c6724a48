"""The requests and results of `MessageStore`, `MetadataStore` and `SubscriptionStore`.

Messages are not claimed. A router reads the first messages of a queue, and then moves them in one
commit that fails if they or the subscriptions have changed. So any worker may route at any time,
and one that crashes or freezes blocks no other.
"""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from sendoff.core.admission import CapacityExceeded, LockConflict
from sendoff.core.job import InsertBatch, InsertResult

# The names of metadata sections.
DUPLICATES_SECTION = "duplicates"
SUBSCRIPTIONS = "subscriptions"


class PeekRequest(Struct):
    """Selects the first `limit` due messages of `queue` that are not in `skip_ids`."""

    queue: str
    limit: int
    skip_ids: list[int] = []


class LeaseRequest(Struct):
    """Selects messages like `PeekRequest`, and leases `queue` for `duration` seconds.

    Publishing is not transactional, so a sender must hold the queue's lease.
    """

    queue: str
    limit: int
    holder_id: int
    duration: float
    skip_ids: list[int] = []


class PendingMessage(Struct, array_like=True, gc=False):
    """The job row of a waiting message."""

    id: int
    payload: str
    created_at: float
    expires_at: float | None


class MessageBatch(Struct):
    """The first messages of a queue, and related state from the same snapshot."""

    now: float
    jobs: list[PendingMessage] = []
    # Whether the queue has messages that were withheld because another holder has its lease.
    is_leased_by_other: bool = False
    # The seconds until the next delayed message is due.
    due_in: float | None = None
    # All overflow queues of the store that are not empty.
    overflow_queues: list[str] = []
    # The order keys that dead messages of this queue hold.
    held_keys: list[str] = []


class DeadLetter(Struct):
    """A waiting message to dead-letter. It then holds its `order_key`, if it has one."""

    queue: str
    id: int
    order_key: str | None
    attempts: int
    error: str


class FinalState(Struct, gc=False):
    """A message that leaves its queue but stays stored: for `retention` seconds if it is done."""

    id: int
    state: Literal["dead", "done"]
    task: str
    error: str | None = None
    retention: float | None = None
    # Replaces the stored payload.
    payload: str | None = None


class RejectedMessage(Struct):
    """A received message that is inserted as a dead job."""

    task: str
    payload: str
    error: str
    attachment_prefix: str | None = None


class DedupKeys(Struct):
    """Deduplication keys to store, each with a fingerprint. Times are by the clock of `scope`.

    `duplicate_count` is added to the entry for `scope` in DUPLICATES_SECTION.
    """

    scope: str
    keys: dict[str, int | None]
    stored_at: float
    prune_before: float
    duplicate_count: int = 0


class MoveMessagesRequest(Struct):
    """Messages to remove from `queue` and `batches` to insert, if all are still waiting."""

    queue: str
    # These are deleted.
    finished_ids: list[int] = []
    final_states: list[FinalState] = []
    batches: list[InsertBatch] = []
    # A metadata section, and the revision that it must still have.
    expected_revision: tuple[str, int] | None = None

    @property
    def removed_ids(self) -> list[int]:
        """The ids of all messages that leave `queue`."""
        return self.finished_ids + [final_state.id for final_state in self.final_states]


class InsertMessagesRequest(Struct):
    """Received messages to insert, provided that none of `dedup_keys` is stored already."""

    # The queue of `rejected_messages`.
    dead_letter_queue: str
    batches: list[InsertBatch] = []
    rejected_messages: list[RejectedMessage] = []
    dedup_keys: DedupKeys | None = None
    # A metadata section, and the revision that it must still have.
    expected_revision: tuple[str, int] | None = None
    # The App that owns `rejected_messages`.
    app: str | None = None


class StaleRequest(Struct, tag=True):
    """Nothing was stored: the revision has changed, or another process moved the messages first."""

    is_revision_outdated: bool


class DuplicateKeys(Struct, tag=True):
    """Nothing was stored, because `keys` exist already, with these fingerprints."""

    keys: dict[str, int | None]


type MoveResult = (
    list[InsertResult] | CapacityExceeded | LockConflict | StaleRequest | DuplicateKeys
)


class MetadataSection(Struct):
    """Entries of one metadata section, with its revision and the store's time."""

    now: float
    revision: int
    entries: dict[str, str]


class Subscriber(Struct, frozen=True):
    """A subscriber's task, and the order group that its pending deliveries belong to."""

    app: str | None
    task: str
    order_group: str
    # The task's name before a rename. Deliveries stored under it are reassigned to `task`.
    previous_task: str | None = None


class SubscriptionUpdate(Struct):
    """Metadata entries to write, and the `subscribers` whose order group is new or has changed."""

    entries: dict[str, str]
    subscribers: list[Subscriber]
    section: str = SUBSCRIPTIONS


# Takes the stored subscriptions, and returns None if they are up to date.
type SubscriptionPlanner = Callable[[MetadataSection], SubscriptionUpdate | None]
