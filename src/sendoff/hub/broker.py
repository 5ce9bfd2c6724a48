"""Connects the hub to RabbitMQ, which then holds the receivers' backlogs."""

import asyncio
import logging
import secrets
from collections import defaultdict
from contextlib import suppress
from time import monotonic

from msgspec import json

from sendoff.bus.hosts import split_bus_urls
from sendoff.bus.sender import Sender
from sendoff.bus.service import SENDER_IDLE_TIMEOUT
from sendoff.bus.transports.rabbitmq.transport import AmqpTransport
from sendoff.core.hub_queues import HUB
from sendoff.core.hub_registry import HubRegistry
from sendoff.core.routing import Binding
from sendoff.errors import BusError, ConfigurationError, StoreError
from sendoff.hub.broker_consumer import BrokerConsumer
from sendoff.hub.database import AsyncStore
from sendoff.hub.delivery import DeliveryService
from sendoff.hub.forwarding import ForwardingTransport
from sendoff.worker.poller import POLL_BACKOFF

log = logging.getLogger("sendoff")

# Records the bindings that the hub has created, so that it can remove them after a restart.
BINDINGS_SECTION = "hub bindings"
REGISTRY_POLL_INTERVAL = 0.25
BIND_RETRY_INTERVAL = 3.0


class BrokerBridge:
    """Owns the `sender` of the broker outbox, each receiver's consumer, and their bindings."""

    def __init__(self, url: str, database: AsyncStore, delivery: DeliveryService) -> None:
        if not url.lower().startswith(("amqp://", "amqps://")):
            raise ConfigurationError("--bus must be a URL like amqp://user:password@host/")
        self._urls = split_bus_urls([url])
        self._database = database
        self._delivery = delivery
        self._consumers: dict[str, BrokerConsumer] = {}
        self._declared_bindings: dict[str, list[Binding]] = {}
        self._logged_errors: set[str] = set()
        self._transport = ForwardingTransport(self._urls, database)
        holder_id = secrets.randbits(56)
        self.sender = Sender(
            database.store, self._transport, HUB, holder_id, files=None, keeps_history=False
        )

    def get_consumer(self, system: str) -> BrokerConsumer:
        """Return the consumer of the broker queue of `system`, which is created on first use."""
        if system not in self._consumers:
            transport = AmqpTransport(self._urls, system)
            consumer = BrokerConsumer(transport, system, self._database, self._delivery)
            self._consumers[system] = consumer
        return self._consumers[system]

    async def catch_up(self, system: str) -> bool:
        """Flush the outbox, then wait like `BrokerConsumer.catch_up`. False on timeout."""
        deadline = monotonic() + SENDER_IDLE_TIMEOUT
        self.sender.request_idle_check()
        while self.sender.is_idle_check_pending and monotonic() < deadline:
            await asyncio.sleep(POLL_BACKOFF.initial)
        return await self.get_consumer(system).catch_up()

    async def maintain_bindings(self) -> None:
        """Until cancelled, bind each receiver's broker queue for its routes from AMQP sources.

        A queue that was bound only at its receiver's first request would miss earlier messages.
        """
        bound_registry = None
        while True:
            with suppress(StoreError):  # Requests report outages.
                if (registry := await self._database.fetch_registry()) is not bound_registry:
                    bound_registry = registry if await self._bind_queues(registry) else None
            await asyncio.sleep(REGISTRY_POLL_INTERVAL if bound_registry else BIND_RETRY_INTERVAL)

    async def close(self) -> None:
        """Close all consumers."""
        await asyncio.gather(*(consumer.close() for consumer in self._consumers.values()))

    async def _bind_queues(self, registry: HubRegistry) -> bool:
        """Apply the bindings that `registry` requires, and return whether all succeeded."""
        database = self._database
        section = await database.run_in_thread(database.store.read_entries, BINDINGS_SECTION)
        required_bindings, errors = _group_bindings_by_receiver(registry), set()
        for system in sorted({*section.entries, *required_bindings}):
            stored_bindings = json.decode(section.entries.get(system, "[]"), type=list[Binding])
            try:
                await self._bind_queue(system, required_bindings[system], stored_bindings)
            except BusError as error:
                errors.add(f'cannot bind the queue of system "{system}" yet: {error}')
        for new_error in errors - self._logged_errors:
            log.warning("%s", new_error)
        self._logged_errors = errors
        return not errors

    async def _bind_queue(
        self, system: str, bindings: list[Binding], stored_bindings: list[Binding]
    ) -> None:
        if self._declared_bindings.get(system) == bindings == stored_bindings:
            return
        await self._transport.declare_queue(system, bindings)
        if stale_bindings := [binding for binding in stored_bindings if binding not in bindings]:
            await AmqpTransport(self._urls, system).unbind(stale_bindings)
        entries = {system: json.encode(bindings).decode() if bindings else None}
        database = self._database
        await database.run_in_thread(database.store.write_entries, BINDINGS_SECTION, entries)
        self._declared_bindings[system] = bindings


def _group_bindings_by_receiver(registry: HubRegistry) -> dict[str, list[Binding]]:
    bindings: defaultdict[str, list[Binding]] = defaultdict(list)
    for route in registry.routes:
        if registry.systems[route.source].amqp:
            bindings[route.receiver].append(route.binding)
    return bindings
