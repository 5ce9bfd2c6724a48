"""An App's configuration as a system on a bus: its name, transport and file store."""

import asyncio
import os
import weakref
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from msgspec import json

from sendoff.attachments import ownership
from sendoff.attachments.collector import AttachmentCollector, delete_orphaned_files
from sendoff.attachments.storage import FileStore
from sendoff.bus import health, membership, subscriptions
from sendoff.bus.url import BusUrl, parse_bus_url
from sendoff.core import validation
from sendoff.core.attachment_reference import BUS_PREFIX
from sendoff.core.message import Subscription
from sendoff.errors import AttachmentError, ConfigurationError
from sendoff.runtime.background_service import BackgroundService
from sendoff.stores.protocol import Store

SECTION = "file stores"
MAX_SYSTEM_NAME_LENGTH = 100
# Each sender reads the first messages of all shards, so more would gain nothing.
MAX_SENDERS = 16


class System:
    """An App's identity on a bus, with the transport and file store for its messages.

    It validates `name`, `bus` and `files`, and creates the services that depend on them.
    """

    def __init__(
        self,
        name: str | None,
        bus: BusUrl | None,
        files: str | os.PathLike[str] | None,
        max_senders: int = 1,
    ) -> None:
        self.name = (
            ""
            if name is None
            else validation.validate_identifier("name", name, MAX_SYSTEM_NAME_LENGTH)
        )
        if bus is not None and not self.name:
            raise ConfigurationError('a system on a bus needs a name: pass one like name="shop"')
        self.open_bus = None if bus is None else parse_bus_url(bus, self.name)
        self.max_senders = validation.validate_int("max_senders", max_senders, 1, MAX_SENDERS)
        self.needs_order_check = bool(self.name) and bus is None
        self.files = None if files is None else FileStore(files)
        self._temporary_stores: weakref.WeakSet[Store] = weakref.WeakSet()

    def create_services(
        self,
        declared: list[Subscription],
        exchanges: Mapping[str, bool],
        store: Store,
        worker_id: int,
        history_retention: float,
    ) -> list[BackgroundService]:
        """Store the `declared` subscriptions, and return the background services of a worker.

        `exchanges` has the `declare` option of each of the App's exchanges.
        """
        # Only workers need these, and they would slow `import sendoff`.
        from sendoff.bus.router import OutboxRouter
        from sendoff.bus.service import BusService

        if self.name and not self.open_bus:
            membership.leave_bus(store, self.name)
        if declared:
            subscriptions.store_subscriptions(store, declared)
        services: list[BackgroundService] = [
            OutboxRouter(store, expects_messages=bool(exchanges) and not self.open_bus)
        ]
        if self.open_bus:
            # A member that has pruned its last subscription can still have a backlog on the bus.
            is_member = self.name in membership.read_members(store)
            receives = is_member or bool(
                subscriptions.SubscriptionSet(store).list_exchange_bindings(self.name)
            )
            transport = self.open_bus(
                self.files,
                self.get_attachment_prefix(store, shared=False) if self.files else "",
                {name for name, declares in exchanges.items() if not declares},
            )
            services.append(
                BusService(
                    store,
                    transport,
                    self.name,
                    worker_id,
                    receives=receives,
                    files=self.files,
                    consumed_queues=sorted(_collect_consumed_queues(declared)),
                    max_senders=self.max_senders,
                    history_retention=history_retention,
                )
            )
        if self.files:
            store.write_entries(SECTION, {self.name: json.encode(self.files.display_name).decode()})
            services.append(
                AttachmentCollector(store, self.files, self.name, partial(_list_file_stores, store))
            )
        return services

    def prune(
        self, owner: subscriptions.Owner, declared: list[Subscription], store: Store
    ) -> list[Subscription]:
        """Remove and return the stored subscriptions of `owner` that are not in `declared`."""
        keys = {subscription.key for subscription in declared}
        owned = owner.select_owned(subscriptions.SubscriptionSet(store).subscriptions, declared)
        stale = [subscription for subscription in owned if subscription.key not in keys]
        # First, so that the stale subscribers' pending deliveries are in their order groups.
        subscriptions.store_subscriptions(store, declared)
        self.remove_subscriptions(stale, declared, store)
        if self.name and not self.open_bus:
            membership.prune_membership(store, self.name)
        return stale

    def check_local_order(self, store: Store) -> None:
        """Raise if a message published without a bus could overtake one that went through it."""
        if store.is_durable and (version := store.get_version()):
            version.check_compatible(store.display_name)
            membership.check_nothing_in_transit(store, self.name)
        self.needs_order_check = False

    def remove_subscriptions(
        self, stale: list[Subscription], declared: list[Subscription], store: Store
    ) -> None:
        """Delete the `stale` subscriptions, and unbind those whose binding is not in `declared`."""
        declared_bindings = [subscription.binding for subscription in declared]
        # The bus comes first, so that if it is down the subscriptions remain for another attempt.
        unused_bindings = [
            subscription.binding
            for subscription in stale
            if subscription.binding not in declared_bindings
            and not subscription.binding.consumed_queue
        ]
        if self.open_bus and unused_bindings:
            asyncio.run(self.open_bus().unbind(unused_bindings))
        unused_queues = _collect_consumed_queues(stale) - _collect_consumed_queues(declared)
        health.delete_queue_reports(store, self.name, unused_queues)
        subscriptions.delete_subscriptions(store, stale)

    def get_attachment_prefix(self, store: Store, *, shared: bool) -> str:
        """Return the directory for new attachments: the bus's if `shared`, or else the store's."""
        if shared:
            return f"{BUS_PREFIX}/{self.name}"
        directory = ownership.get_current_directory(store)
        if self.files and not store.is_durable and store not in self._temporary_stores:
            # Its jobs end with it, and no other store will delete their attachments.
            self._temporary_stores.add(store)
            weakref.finalize(store, _delete_directory, self.files, directory, os.getpid())
        return directory

    def purge_files(self, store: Store, older_than: float) -> int:
        """Delete unreferenced attachments older than `older_than` seconds. Returns the count."""
        if not self.files:
            raise ConfigurationError("this App has no files=, so it has no files to purge")
        directories = ownership.register_directories(store, [])
        if self.name:
            directories.add(self.get_attachment_prefix(store, shared=True))
        return sum(
            delete_orphaned_files(store, self.files, directory, older_than)
            for directory in directories
        )


def list_systems_with_files(store: Store) -> list[System]:
    """Return the systems that have a file store, as their workers last declared them."""
    entries = store.read_entries(SECTION).entries
    return [System(name or None, None, json.decode(files)) for name, files in entries.items()]


def _collect_consumed_queues(routes: list[Subscription]) -> set[str]:
    return {queue for route in routes if (queue := route.binding.consumed_queue)}


def _list_file_stores(store: Store) -> list[FileStore]:
    return [system.files for system in list_systems_with_files(store) if system.files]


def _delete_directory(files: FileStore, directory: str, owner_pid: int) -> None:
    if os.getpid() == owner_pid:
        with suppress(AttachmentError):
            files.delete_prefix(directory)
