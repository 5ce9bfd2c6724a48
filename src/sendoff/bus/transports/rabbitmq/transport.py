"""The RabbitMQ transport."""

import asyncio
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import override

import uvloop

from sendoff.bus.hosts import HostRotation
from sendoff.bus.transport import Consumer, Publisher, Transport
from sendoff.bus.transports.rabbitmq.connection import (
    AmqpConnection,
    open_connection,
    parse_amqp_url,
)
from sendoff.bus.transports.rabbitmq.consumer import AmqpConsumer
from sendoff.bus.transports.rabbitmq.publisher import AmqpPublisher
from sendoff.bus.transports.rabbitmq.topology import require_queue, unbind_queue
from sendoff.core.routing import Binding


class AmqpTransport(Transport):
    """Opens separate connections to publish and consume, since the broker may block the first."""

    def __init__(
        self, urls: Sequence[str], system: str, existing_exchanges: Collection[str] = ()
    ) -> None:
        """`urls` has one URL for each node. Consumers never declare `existing_exchanges`."""
        self._hosts = HostRotation({name: url for url, name in map(parse_amqp_url, urls)})
        self.display_name = self._hosts.display_name
        self._urls, self._system = urls, system
        self._queue = f"sendoff.{system}"
        self._existing_exchanges = existing_exchanges

    @override
    def select_queue(self, queue: str) -> Transport:
        return _ExistingQueueTransport(self._urls, self._system, queue)

    @override
    def create_event_loop(self) -> asyncio.AbstractEventLoop:
        # uvloop coalesces small writes, of which the client makes one for each message.
        return uvloop.new_event_loop()

    @override
    @asynccontextmanager
    async def open_publisher(self) -> AsyncIterator[Publisher]:
        async with self.connect("sending") as connection:
            yield AmqpPublisher(connection)

    @override
    @asynccontextmanager
    async def open_consumer(
        self, bindings: Sequence[Binding], prefetch_count: int
    ) -> AsyncIterator[Consumer]:
        async with self.connect("receiving", is_consumer=True) as connection:
            consumer = AmqpConsumer(
                connection, self._queue, prefetch_count, self._existing_exchanges
            )
            await consumer.bind(bindings)
            yield consumer

    @override
    async def unbind(self, bindings: Sequence[Binding]) -> None:
        async with self.connect("pruning") as connection:
            await unbind_queue(connection, self._queue, bindings)

    def connect(
        self, purpose: str, *, is_consumer: bool = False
    ) -> AbstractAsyncContextManager[AmqpConnection]:
        """Connect to one node. `purpose` appears in the name of the connection."""
        name = f"{self._queue} {purpose}"
        return self._hosts.connect(partial(open_connection, name=name, is_consumer=is_consumer))


class _ExistingQueueTransport(AmqpTransport):
    """Consumes `queue`, which another program has declared and bound."""

    def __init__(self, urls: Sequence[str], system: str, queue: str) -> None:
        super().__init__(urls, system)
        self._consumed_queue = queue

    @override
    @asynccontextmanager
    async def open_consumer(
        self, bindings: Sequence[Binding], prefetch_count: int
    ) -> AsyncIterator[Consumer]:
        async with self.connect("consuming", is_consumer=True) as connection:
            await require_queue(connection, self._consumed_queue)
            yield AmqpConsumer(connection, self._consumed_queue, prefetch_count)
