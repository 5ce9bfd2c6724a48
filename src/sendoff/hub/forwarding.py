"""Publishes the hub's outbox to the broker, after declaring the queue of each event's receivers.

An event for an AMQP system is published to its own exchange, with a header that names the system.
That exchange is bound to FORWARDING_EXCHANGE, which routes by the header to the system's queue. So
the event arrives even if the system has never run, and other publishers' messages are unaffected.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from hashlib import sha256
from time import monotonic
from typing import override

from msgspec.structs import replace

from sendoff.bus.transport import Publisher, PublishResult
from sendoff.bus.transports.rabbitmq.connection import RESPONSE_TIMEOUT
from sendoff.bus.transports.rabbitmq.topology import declare_exchange
from sendoff.bus.transports.rabbitmq.transport import AmqpTransport
from sendoff.bus.transports.rabbitmq.wire import build_binding_parameters
from sendoff.core.hub_queues import HUB, RECEIVER_ATTRIBUTE_PREFIX
from sendoff.core.hub_registry import (
    PRIVATE_EXCHANGE_PREFIX,
    Route,
    build_private_binding,
    get_system_name,
)
from sendoff.core.message import Message
from sendoff.core.routing import Binding
from sendoff.errors import BusError
from sendoff.hub.database import AsyncStore

FORWARDING_EXCHANGE = "sendoff.hub"
# The broker reports a deleted queue only if the message reaches no other.
REDECLARE_INTERVAL = 60.0


class ForwardingTransport(AmqpTransport):
    """An AMQP transport whose publisher first declares the queues of a message's receivers."""

    def __init__(self, urls: Sequence[str], database: AsyncStore) -> None:
        super().__init__(urls, HUB)
        self._broker_urls = urls
        self.database = database

    @override
    @asynccontextmanager
    async def open_publisher(self) -> AsyncIterator[Publisher]:
        async with super().open_publisher() as publisher:
            yield _DeclaringPublisher(publisher, self)

    async def declare_queue(self, system: str, bindings: list[Binding]) -> None:
        """Declare the broker queue of `system`, with `bindings`."""
        async with AmqpTransport(self._broker_urls, system).open_consumer(bindings, 1) as consumer:
            if consumer.binding_errors:
                raise BusError("; ".join(consumer.binding_errors))

    async def declare_route(self, route: Route) -> None:
        """Declare the queue of the route's AMQP receiver, and bind it to the route's exchange.

        The bindings never need removal, because they match only events with the receiver's header.
        """
        header = f"ce-{_get_receiver_attribute(route.receiver)}"
        binding = Binding(FORWARDING_EXCHANGE, "headers", headers={header: "1"})
        await self.declare_queue(route.receiver, [binding])
        async with self.connect("binding") as connection:
            exchange, parameters = route.binding.exchange, build_binding_parameters(route.binding)
            await declare_exchange(connection, exchange, route.binding.type)
            await connection.channel.exchange_bind(
                FORWARDING_EXCHANGE, exchange, **parameters, timeout=RESPONSE_TIMEOUT
            )


class _DeclaringPublisher(Publisher):
    """Wraps a publisher, and refuses each message whose receiver's queue cannot be declared."""

    def __init__(self, publisher: Publisher, transport: ForwardingTransport) -> None:
        self._publisher = publisher
        self._transport = transport
        # When each private exchange or route id must be declared again.
        self._declared_until: dict[str, float] = {}
        # The declarations that failed for the batch that is being sent.
        self._errors: dict[str, BusError] = {}

    @override
    async def publish_messages(
        self, messages: Sequence[Message], report: Callable[[int, PublishResult], None]
    ) -> None:
        self._errors = {}
        refused_keys: dict[str | None, PublishResult] = {}
        # Each message's index in `messages`, and whether the hub has declared a queue for it.
        original_indexes: list[tuple[int, bool]] = []
        addressed_messages: list[Message] = []
        for index, message in enumerate(messages):
            routes = self._find_amqp_routes(message)
            if result := refused_keys.get(message.order_key) or await self._declare_receivers(
                message, routes
            ):
                if message.order_key:
                    refused_keys[message.order_key] = result
                report(index, result)
                continue
            original_indexes.append((index, bool(routes) or message.source == HUB))
            addressed_messages.append(_address_message(message, routes))

        def report_original(addressed_index: int, result: PublishResult) -> None:
            index, has_queue = original_indexes[addressed_index]
            if result.kind == "unroutable" and has_queue:
                self._declared_until.clear()
                result = PublishResult(
                    "refused", "a receiver's queue was deleted, and is declared again"
                )
            report(index, result)

        await self._publisher.publish_messages(addressed_messages, report_original)

    @override
    async def check_connection(self) -> str | None:
        return await self._publisher.check_connection()

    def _find_amqp_routes(self, message: Message) -> list[Route]:
        if message.source == HUB:
            return []
        registry = self._transport.database.registry
        routes = registry.find_routes(get_system_name(message), message)
        return [route for route in routes if registry.systems[route.receiver].amqp]

    async def _declare_receivers(
        self, message: Message, routes: list[Route]
    ) -> PublishResult | None:
        """Declare the queues of the message's receivers. Returns the refusal if that fails."""
        if message.source == HUB:
            system = message.exchange.removeprefix(PRIVATE_EXCHANGE_PREFIX)
            declare = partial(
                self._transport.declare_queue, system, [build_private_binding(system)]
            )
            return await self._declare_once(message.exchange, system, declare)
        for route in routes:
            declare = partial(self._transport.declare_route, route)
            if result := await self._declare_once(repr(route), route.receiver, declare):
                return result
        return None

    async def _declare_once(
        self, key: str, system: str, declare: Callable[[], Awaitable[None]]
    ) -> PublishResult | None:
        if key not in self._errors and monotonic() >= self._declared_until.get(key, 0):
            try:
                await declare()
                self._declared_until[key] = monotonic() + REDECLARE_INTERVAL
            except BusError as error:
                self._errors[key] = error
        if declaration_error := self._errors.get(key):
            return PublishResult(
                "refused", f'cannot declare the queue of system "{system}": {declaration_error}'
            )
        return None


def _address_message(message: Message, routes: list[Route]) -> Message:
    """Set the attributes of the receivers of `routes`, and remove any that the source has set."""
    attributes = {
        name: value
        for name, value in message.attributes.items()
        if not name.startswith(RECEIVER_ATTRIBUTE_PREFIX)
    }
    attributes |= {_get_receiver_attribute(route.receiver): "1" for route in routes}
    return replace(message, attributes=attributes)


def _get_receiver_attribute(system: str) -> str:
    """Return the attribute for `system`, within CloudEvents' 20 lower-case letters and digits."""
    return RECEIVER_ATTRIBUTE_PREFIX + sha256(system.encode()).hexdigest()[:15]
