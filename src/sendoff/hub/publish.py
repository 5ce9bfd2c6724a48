"""Applies source limits to published events, routes them and stores them."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from msgspec import Struct

from sendoff.bus.deduplication import Deduplicator
from sendoff.bus.transports.http.contract import EventResult
from sendoff.core.hub_queues import HUB_DEDUP_SCOPE
from sendoff.core.hub_registry import HubSystem
from sendoff.errors import QueueFull, StoreError
from sendoff.hub.database import AsyncStore, CallBatcher
from sendoff.hub.dead_letters import reject_conflicting_event, route_retried_events
from sendoff.hub.errors import HttpError
from sendoff.hub.events import HubEvent
from sendoff.hub.fanout import HubDeliveryPlan, insert_events
from sendoff.hub.limits import SourceLimits

RETRY_POLL_INTERVAL = 0.5
CONFLICT_DETAIL = (
    "this id was already used for different data, so the event is dead-lettered on the hub: "
    "give each event a unique id"
)


class _PublishRequest(Struct):
    """The events of one HTTP request. The commit fills in `results` or `error`."""

    sender: HubSystem
    events: list[HubEvent]
    results: list[EventResult]
    error: HttpError | None = None


# The sender's name, an event, and the result to fill in.
type _PendingEvent = tuple[str, HubEvent, EventResult]


class PublishService:
    """Stores events with group commit, then calls `notify_queues` with the queues that grew."""

    def __init__(
        self, database: AsyncStore, notify_queues: Callable[[list[str]], None], *, has_broker: bool
    ) -> None:
        self._database = database
        self._notify_queues = notify_queues
        self._has_broker = has_broker
        self._limits = SourceLimits(database.store)
        self._batcher = CallBatcher(database, self._commit_requests)

    async def publish_events(self, sender: HubSystem, events: list[HubEvent]) -> list[EventResult]:
        """Store `events` and return the result of each. Raises `HttpError` past a source limit."""
        results = [EventResult(event.message.id or "", "accepted") for event in events]
        await self._batcher.submit(request := _PublishRequest(sender, events, results))
        if request.error:
            raise request.error
        return results

    async def poll_retried_events(self) -> None:
        """Until cancelled, route the dead letters that an operator has retried."""
        route_batch = partial(route_retried_events, self._database, has_broker=self._has_broker)
        while True:
            with suppress(StoreError, QueueFull):  # Requests report these.
                while queues := await self._database.run_in_thread(route_batch):
                    self._notify_queues(queues)
            await asyncio.sleep(RETRY_POLL_INTERVAL)

    def _commit_requests(self, requests: list[_PublishRequest]) -> None:
        self._limits.begin_commit()
        pending: list[_PendingEvent] = []
        for request in requests:
            registry, sender = self._database.registry, request.sender.name
            delivery_counts = [
                len(registry.find_routes(sender, event.message)) for event in request.events
            ]
            try:
                self._limits.admit_events(request.sender, delivery_counts)
            except HttpError as error:
                request.error = error
            else:
                pairs = zip(request.events, request.results, strict=True)
                pending += ((sender, event, result) for event, result in pairs)
        while pending:
            count, queues = insert_events(
                self._database, HUB_DEDUP_SCOPE, pending, self._plan_event
            )
            self._notify_queues(queues)
            del pending[:count]

    def _plan_event(
        self, pending: _PendingEvent, plan: HubDeliveryPlan, deduplicator: Deduplicator
    ) -> None:
        sender, event, result = pending
        result.status, result.detail = "accepted", None
        if not (routes := plan.registry.find_routes(sender, event.message)):
            # No deduplication key is stored, so the event can be sent again once it has a route.
            result.status = "unroutable"
            return
        match deduplicator.add_message(event.message):
            case "new":
                plan.add_routed_event(event, routes, has_broker=self._has_broker)
            case "duplicate":
                result.status = "duplicate"
            case "conflict":
                # A 0.1 client cannot decode any other status.
                result.status, result.detail = "duplicate", CONFLICT_DETAIL
                plan.rejected_messages.append(reject_conflicting_event(event))
