"""Finds the subscribers of messages, and builds the jobs that deliver the messages to them."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from itertools import product
from typing import NamedTuple

from msgspec.structs import replace

from sendoff.core.attachment_reference import get_attachment_prefix
from sendoff.core.job import InsertBatch, JobAttributes
from sendoff.core.message import (
    UNROUTABLE_TASK,
    WHOLE_QUEUE_KEY,
    Destination,
    Message,
    Subscription,
    get_exchange_order_key,
    get_publish_task,
)
from sendoff.core.message_move import FinalState
from sendoff.core.routing import Router
from sendoff.core.text import escape_control_characters

ROUTE_CACHE_SIZE = 10_000


class RoutingTable:
    """An index of subscriptions, with a cache of recent lookups."""

    def __init__(self, subscriptions: Iterable[Subscription]) -> None:
        subscriptions = _resolve_destinations(list(subscriptions))
        self._router = Router(
            (subscription.binding, subscription) for subscription in subscriptions
        )
        self._subscribers: defaultdict[str, dict[str | None, Destination]] = defaultdict(dict)
        for subscription in subscriptions:
            destination = subscription.destination
            self._subscribers[destination.task][destination.app] = destination
        self._cache: dict[tuple[str, str, str | None], tuple[Destination, ...]] = {}

    def find_destinations(self, message: Message) -> tuple[Destination, ...]:
        """Return the destination of each subscriber that `message` matches."""
        if message.destination:
            return (self.refresh_destination(message.destination),)
        if message.headers:
            return self._match_destinations(message)
        cache_key = (message.origin, message.key, message.receiver)
        if (destinations := self._cache.get(cache_key)) is None:
            if len(self._cache) >= ROUTE_CACHE_SIZE:
                self._cache.clear()
            destinations = self._cache[cache_key] = self._match_destinations(message)
        return destinations

    def refresh_destination(self, destination: Destination) -> Destination:
        """Return `destination` with the queue and the order group that its subscriber has now."""
        by_app = self._subscribers.get(destination.task, {})
        current = by_app.get(destination.app)
        if current is None and destination.app is None and len(by_app) == 1:
            (current,) = by_app.values()
        if current is None:
            # It was pruned, and the subscribers that replace it must not overtake it.
            return replace(destination, has_sole_queue=False)
        return replace(current, ordered=destination.ordered)

    def _match_destinations(self, message: Message) -> tuple[Destination, ...]:
        destinations = {}
        for subscription in self._router.route(message.origin, message.key, message.headers):
            if message.receiver in (None, subscription.system):
                destination = subscription.destination
                destinations[destination.task, destination.queue, subscription.system] = destination
        # An App that has gained a name would otherwise also get a delivery as an unnamed App.
        for task, queue, system in list(destinations):
            if system:
                destinations.pop((task, queue, ""), None)
        return tuple(destinations.values())


def _resolve_destinations(subscriptions: list[Subscription]) -> list[Subscription]:
    """Return `subscriptions` with the attributes of their destinations that are not stored."""
    systems_by_queue, queues_by_group = defaultdict(set), defaultdict(set)
    for subscription in subscriptions:
        destination = subscription.destination
        systems_by_queue[destination.queue].add(subscription.system)
        queues_by_group[destination.order_group].add(destination.queue)
    resolved = []
    for subscription in subscriptions:
        destination = subscription.destination
        destination = replace(
            destination,
            app=subscription.system or None,
            has_shared_queue=len(systems_by_queue[destination.queue]) > 1,
            has_sole_queue=len(queues_by_group[destination.order_group]) == 1,
        )
        resolved.append(replace(subscription, destination=destination))
    return resolved


class _MessageGroup(NamedTuple):
    """Consecutive messages whose deliveries have the same job attributes."""

    destinations: tuple[Destination, ...]
    expires_at: float | None
    messages: list[Message]
    payloads: list[str]


class DeliveryPlan:
    """Collects deliveries into insert batches, preserving the messages' order in each queue."""

    def __init__(self) -> None:
        self.delivery_count = self.byte_count = 0
        self._groups: list[_MessageGroup] = []
        self._last_group_key: object = None

    def add_message(
        self,
        message: Message,
        payload: str,
        destinations: tuple[Destination, ...],
        expires_at: float | None,
    ) -> None:
        """Add one delivery of `payload`, the encoded `message`, for each of `destinations`."""
        self.delivery_count += len(destinations)
        self.byte_count += len(destinations) * len(payload)
        group_key = (
            destinations,
            message.origin,
            message.order_key,
            message.partition_key,
            message.priority,
            message.attachments,
            expires_at,
        )
        if group_key != self._last_group_key:
            self._last_group_key = group_key
            self._groups.append(_MessageGroup(destinations, expires_at, [], []))
        group = self._groups[-1]
        group.messages.append(message)
        group.payloads.append(payload)

    def list_overflow_queues(self, queue: str) -> set[str]:
        """Return the overflow queues in which the deliveries for `queue` wait while it is full."""
        return {
            destination.select_overflow_queue(group.messages[0])
            for group in self._groups
            for destination in group.destinations
            if destination.queue == queue
        }

    def build_batches(self, overflow_queues: Collection[str] = ()) -> list[InsertBatch]:
        """Return the batches. A delivery goes to its overflow queue if `overflow_queues` has it."""
        batches: list[InsertBatch] = []
        # A queue's last batch is extended, unless its order group has a later batch.
        last_batches: dict[tuple[str, str], InsertBatch] = {}
        for destinations, expires_at, messages, payloads in self._groups:
            first = messages[0]
            job_attributes = [
                _build_attributes(first, target, expires_at) for target in destinations
            ]
            target_overflow = [
                target.select_overflow_queue(first, overflow_queues) for target in destinations
            ]
            order_groups = [
                attributes.order_group for attributes in job_attributes if attributes.order_group
            ]
            # The subscribers of one group get each message before any gets the next.
            step = 1 if len(set(order_groups)) < len(order_groups) else len(messages)
            for start, (destination, attributes, overflow_queue) in product(
                range(0, len(messages), step),
                zip(destinations, job_attributes, target_overflow, strict=True),
            ):
                added_payloads = payloads[start : start + step]
                if overflow_queue in overflow_queues:
                    attributes = _build_overflow_attributes(
                        attributes, first.exchange, overflow_queue
                    )
                    added_payloads = [
                        replace(message, destination=destination).to_payload()
                        for message in messages[start : start + step]
                    ]
                scopes = [("queue", attributes.queue)]
                if attributes.order_group:
                    scopes.append(("group", attributes.order_group))
                batch = last_batches.get(scopes[0])
                if not (
                    batch and batch.attributes == attributes and last_batches[scopes[-1]] is batch
                ):
                    batches.append(batch := InsertBatch(attributes, []))
                    last_batches |= dict.fromkeys(scopes, batch)
                batch.payloads += added_payloads
        return batches


def dead_letter_message(job_id: int, message: Message, error: str) -> FinalState:
    """Return the final state of a `message` that has failed with `error`."""
    return FinalState(job_id, "dead", get_publish_task(message.exchange), error)


def dead_letter_unreadable(job_id: int, decode_error: str) -> FinalState:
    """Return the final state of an outbox job whose payload is not a message."""
    error = escape_control_characters(
        f"Unreadable: this is not a message ({decode_error}). Only `publish` may add to an outbox"
    )
    return FinalState(job_id, "dead", get_publish_task(""), error)


def dead_letter_unroutable(job_id: int, message: Message) -> FinalState:
    """Return the final state of an unroutable `message`. Replay selects these by their task."""
    return FinalState(job_id, "dead", UNROUTABLE_TASK, format_unroutable_error(message))


def format_unroutable_error(message: Message) -> str:
    """Return the error of a `message` that no subscription matches."""
    return escape_control_characters(
        f'Unroutable: no subscriber of exchange "{message.origin}" matches "{message.key}". '
        "Start a worker that subscribes, then run `sendoff routes --replay`"
    )


def _build_attributes(
    message: Message, destination: Destination, expires_at: float | None
) -> JobAttributes:
    order_key, app = destination.get_order_key(message), destination.app
    order_group = destination.order_group if order_key else None
    exchange_key = get_exchange_order_key(message.origin)
    # One App's delivery must not wait behind another App's in a queue that they share.
    has_own_sequence = app and destination.has_shared_queue
    return JobAttributes(
        destination.task,
        destination.queue,
        destination.priority if message.priority is None else message.priority,
        order_key,
        expires_at=expires_at,
        attachment_prefix=get_attachment_prefix(message.attachments)
        if message.attachments
        else None,
        app=app,
        order_group=order_group,
        exchange_key=exchange_key if order_group and order_key != exchange_key else None,
        sequence_key=f"{order_key} ({app})" if order_group and has_own_sequence else None,
        partition_key=message.partition_key,
    )


def _build_overflow_attributes(
    delivery: JobAttributes, exchange: str, overflow_queue: str
) -> JobAttributes:
    return JobAttributes(
        get_publish_task(exchange),
        overflow_queue,
        delivery.priority,
        WHOLE_QUEUE_KEY,
        expires_at=delivery.expires_at,
        attachment_prefix=delivery.attachment_prefix,
        app=delivery.app,
    )
