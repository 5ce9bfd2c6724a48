"""The base class of every store, which combines the interfaces of `sendoff.stores.roles`."""

import secrets
import threading
from abc import abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import override

from sendoff.core.history import POLICIES_SECTION
from sendoff.core.message_move import (
    SUBSCRIPTIONS,
    SubscriptionPlanner,
)
from sendoff.core.queue import QueueConfig
from sendoff.errors import SchemaError, TransactionError
from sendoff.runtime.operations import BlockingCall, Operation
from sendoff.stores.history import HistoryStore
from sendoff.stores.lifecycle import LifecycleStore
from sendoff.stores.partitions import PartitionStore
from sendoff.stores.roles import (
    CancellationStore,
    DebounceStore,
    JobAdmin,
    JobConsumer,
    JobNotifier,
    JobProducer,
    LeaseStore,
    Maintenance,
    MessageStore,
    SchemaManager,
    StoreClock,
    SubscriptionStore,
    WorkerRegistry,
)
from sendoff.stores.schedules import ScheduleStore
from sendoff.stores.schema import SCHEMA_VERSION, SchemaVersion
from sendoff.stores.transactions import TransactionAdapter, adapt_transaction
from sendoff.stores.workflows import WorkflowStore

MAINTENANCE_BATCH_SIZE = 2000


class Store(
    SchemaManager,
    StoreClock,
    JobNotifier,
    JobProducer,
    JobConsumer,
    WorkerRegistry,
    Maintenance,
    ScheduleStore,
    MessageStore,
    LeaseStore,
    SubscriptionStore,
    JobAdmin,
    DebounceStore,
    CancellationStore,
    LifecycleStore,
    PartitionStore,
    HistoryStore,
):
    """A database that implements every store role. The constructor does no I/O.

    Call `prepare` before any role method except `insert_jobs_in_transaction`, which calls it.
    """

    is_durable = True
    # Whether two calls of `ack_and_claim` finish sooner concurrently than one after the other.
    overlaps_round_trips = False
    workflows: WorkflowStore

    def __init__(self, display_name: str) -> None:
        # Appears in logs and errors, so it never contains credentials.
        self.display_name = display_name
        self.is_prepared = False
        self._is_schema_checked = False
        # Whether `check_schema` found no schema and created one.
        self.was_created = False
        self.pending_queue_configs: dict[str, QueueConfig] = {}
        self.pending_history_policies: dict[str, str] = {}
        # The callbacks of this process's pollers, which `notify_listeners` calls.
        self.listeners: list[Callable[[], None]] = []
        # Called after each cancellation request, for workers that have no thread to poll with.
        self.cancellation_listeners: list[Callable[[], None]] = []
        # Whether `listen_for_jobs` receives other processes' notifications.
        self.is_listening = True
        self._preparing = threading.Lock()

    def declare_queue(self, queue: str, config: QueueConfig) -> None:
        """Add `config` to the settings that the next call of `prepare` stores."""
        with self._preparing:
            self.pending_queue_configs[queue] = self.pending_queue_configs.get(queue, {}) | config
            self.is_prepared = False

    def declare_history_policies(self, entries: Mapping[str, str]) -> None:
        """Add `entries` to those of POLICIES_SECTION that the next call of `prepare` stores."""
        if entries:
            with self._preparing:
                self.pending_history_policies = {**self.pending_history_policies, **entries}
                self.is_prepared = False

    def check_schema(self, *, create: bool = True) -> None:
        """Create the schema or verify its version. Unlike `prepare`, stores no queue settings."""
        with self._preparing:
            if self._is_schema_checked:
                return
            version = self.get_version()
            if version is None and not create:
                raise SchemaError(
                    f"there is no Sendoff store at {self.display_name}: "
                    "check --url or SENDOFF_URL, or create it with `sendoff migrate`"
                )
            (version or self.migrate()).check_compatible(self.display_name)
            self._is_schema_checked, self.was_created = True, version is None

    def prepare(self, *, create: bool = True) -> None:
        """Check the schema and store the declared queue settings and history policies."""
        if self.is_prepared:
            return
        self.check_schema(create=create)
        with self._preparing:
            for queue, config in self.pending_queue_configs.items():
                self.upsert_queue(queue, config)
            if policies := self.pending_history_policies:
                self.write_entries(POLICIES_SECTION, policies)
            self.pending_queue_configs, self.pending_history_policies = {}, {}
            self.is_prepared = True

    def migrate(self) -> SchemaVersion:
        """Apply migrations until the schema is current, and return its version."""
        while (stored := self.get_version()) is None or stored.version < SCHEMA_VERSION:
            self.apply_migrations()
        return stored

    @property
    def is_in_caller_transaction(self) -> bool:
        """Whether this thread's writes stay invisible to workers until the application commits."""
        return False

    @cached_property
    def uid_namespace(self) -> str:
        """A random value that is created with the store, and that a backup preserves."""
        return self.read_entries("uid").entries["namespace"]

    def adapt_transaction(self, tx: object) -> TransactionAdapter:
        """Return the adapter for the connection or session that was passed as `tx`."""
        return adapt_transaction(tx)

    def create_foreign_database_error(self, database: str) -> TransactionError:
        """Return the error for a `tx` that is connected to another `database`."""
        return TransactionError(
            f"tx is on another database ({database}) than this app's store, {self.display_name}: "
            "pass a connection to the store's database, or point the App at this one"
        )

    @override
    def notify_listeners(self) -> None:
        for listener in self.listeners[:]:
            listener()

    @override
    def update_subscriptions_in_transaction(
        self, transaction: TransactionAdapter, plan: SubscriptionPlanner
    ) -> Operation[bool]:
        yield BlockingCall(lambda: self.apply_subscription_plan(plan))
        return True

    @override
    def apply_subscription_plan(self, plan: SubscriptionPlanner) -> None:
        self.prepare()
        if update := plan(self.read_entries(SUBSCRIPTIONS)):
            self.update_subscriptions(update)

    def reset_for_test(self) -> None:
        """Delete all data and create a new uid namespace, since the next test repeats job ids."""
        self.delete_all_rows()
        self.write_entries("uid", {"namespace": secrets.token_hex(16)})

    @abstractmethod
    def delete_all_rows(self) -> None:
        """Empty every table except the schema version. For tests only."""

    @abstractmethod
    def set_clock(self, now: float | None) -> None:
        """Freeze the store's clock at `now`, or restore real time if it is None. For tests only."""

    @abstractmethod
    def close(self) -> None:
        """Close the idle connections. Using the store again opens new ones."""
