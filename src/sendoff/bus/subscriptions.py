"""Stores subscriptions, so that a publisher need not import its subscribers."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Protocol

from msgspec import Struct, json
from msgspec.structs import replace

from sendoff.core.fanout import RoutingTable
from sendoff.core.message import Destination, Subscription
from sendoff.core.message_move import SUBSCRIPTIONS, MetadataSection, Subscriber, SubscriptionUpdate
from sendoff.core.routing import Binding
from sendoff.stores.roles import (
    JobAdmin,
    JobNotifier,
    MessageStore,
    MetadataStore,
    SubscriptionStore,
)


class RoutingStore(MessageStore, MetadataStore, JobAdmin, JobNotifier, Protocol):
    """The store roles that delivering messages to subscribers uses."""


class SubscriptionSet:
    """The stored subscriptions at one revision. A move planned from an outdated one fails."""

    def __init__(self, store: MetadataStore) -> None:
        section = store.read_entries(SUBSCRIPTIONS)
        self.expected_revision = (SUBSCRIPTIONS, section.revision)
        self.subscriptions = _decode_subscriptions(section)
        self.routes = RoutingTable(self.subscriptions)

    def list_for_system(self, system: str) -> list[Subscription]:
        """Return the subscriptions of `system`."""
        return [
            subscription for subscription in self.subscriptions if subscription.system == system
        ]

    def list_exchange_bindings(self, system: str) -> list[Binding]:
        """Return the bindings of the queue that `system` has on the bus."""
        bindings = (subscription.binding for subscription in self.list_for_system(system))
        return [binding for binding in bindings if not binding.consumed_queue]


class Owner(Struct, frozen=True):
    """An App, identified by its `name` or, if that is empty, by the `module` that creates it."""

    name: str
    module: str

    def assign_order_group(self, destination: Destination) -> Destination:
        """Return `destination` in the group of its named queue, or of the App's default queues."""
        group = self.name or f"({self.module})"
        if not destination.has_default_queue:
            group = f"{group}:{destination.queue}"
        return replace(destination, order_group=group)

    def select_owned(
        self, stored: Iterable[Subscription], declared: Sequence[Subscription]
    ) -> list[Subscription]:
        """Return the `stored` subscriptions that belong to this App, which has `declared`."""
        tasks = {subscription.destination.task for subscription in declared}
        packages = {_get_top_package(name) for name in (self.module, *tasks)}

        def is_owned(subscription: Subscription) -> bool:
            task = subscription.destination.task
            if self.name or task in tasks:
                return True
            if subscription.module is None:
                # Release 0.1 stored no module, so the subscriber's name is the only evidence.
                return _get_top_package(task) in packages
            return subscription.module == self.module

        return [
            subscription
            for subscription in stored
            if subscription.system == self.name and is_owned(subscription)
        ]


def store_subscriptions(store: SubscriptionStore, declared: Sequence[Subscription]) -> None:
    """Add one App's `declared` subscriptions to those in `store`."""
    store.apply_subscription_plan(partial(plan_update, declared))


def plan_update(
    declared: Sequence[Subscription], section: MetadataSection
) -> SubscriptionUpdate | None:
    """Return the update that adds one App's `declared` subscriptions, or None if they are stored.

    Nothing is removed. A subscriber's older bindings follow it to its present queue.
    """
    if not declared:
        return None
    owner = Owner(declared[0].system, declared[0].module or "")
    owned = owner.select_owned(_decode_subscriptions(section), declared)
    destinations = {
        subscription.destination.task: subscription.destination for subscription in declared
    }
    expected = {}
    for subscription in owned:
        destination = subscription.destination
        if current := destinations.get(destination.task):
            destination = replace(current, ordered=destination.ordered)
        elif destination.order_group is None:
            # Release 0.1 stored it, and the code no longer has it.
            has_default_queue = destination.queue == destination.task
            destination = replace(destination, has_default_queue=has_default_queue)
            destination = owner.assign_order_group(destination)
        expected[subscription.key] = replace(
            subscription, destination=destination, module=owner.module
        )
    expected |= {subscription.key: subscription for subscription in declared}
    stored = {subscription.key: subscription for subscription in owned}
    entries = {
        key: json.encode(subscription).decode()
        for key, subscription in expected.items()
        if subscription != stored.get(key)
    }
    regrouped = _list_subscribers(expected.values()) - _list_subscribers(owned)
    return SubscriptionUpdate(entries, list(regrouped)) if entries else None


def delete_subscriptions(store: MetadataStore, subscriptions: Iterable[Subscription]) -> None:
    """Remove `subscriptions` from `store`."""
    store.write_entries(
        SUBSCRIPTIONS, dict.fromkeys(subscription.key for subscription in subscriptions)
    )


def _decode_subscriptions(section: MetadataSection) -> list[Subscription]:
    return [json.decode(section.entries[key], type=Subscription) for key in sorted(section.entries)]


def _list_subscribers(subscriptions: Iterable[Subscription]) -> set[Subscriber]:
    return {
        Subscriber(
            subscription.system or None,
            subscription.destination.task,
            subscription.destination.order_group,
        )
        for subscription in subscriptions
        if subscription.destination.order_group
    }


def _get_top_package(name: str) -> str:
    return name.partition(".")[0]
