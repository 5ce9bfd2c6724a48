"""Consumes a system's queue on RabbitMQ.

A quorum queue delivers returned messages first, in the order in which they were returned. If one
consumer returns messages 1 to 2,000 and the next takes and returns 1 to 32, the queue continues
with 33. Earlier messages have then been returned more often, so a consumer that holds all returned
messages restores their order with a stable sort by that count.
"""

import asyncio
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple, override

from aiormq.abc import DeliveredMessage
from pamqp.common import FieldTable

from sendoff.bus.transport import MAX_PREFETCH_COUNT, Consumer, compute_prefetch_limit
from sendoff.bus.transports.rabbitmq.connection import (
    CONNECTION_LOST_ERROR,
    RESPONSE_TIMEOUT,
    AmqpConnection,
)
from sendoff.bus.transports.rabbitmq.frames import decode_properties
from sendoff.bus.transports.rabbitmq.topology import bind_queue, declare_queue
from sendoff.bus.transports.rabbitmq.wire import decode_delivery
from sendoff.core.message import Message
from sendoff.core.routing import Binding
from sendoff.errors import BusError

# These cannot change once a queue exists. One consumer at a time keeps the order. With no
# delivery limit 4.x drops a message after 21 deliveries, and at -1 3.10 drops it at once.
QUEUE_ARGUMENTS: FieldTable = {
    "x-queue-type": "quorum",
    "x-single-active-consumer": True,
    "x-delivery-limit": 2_000_000_000,
}
REDELIVERY_POLL_INTERVAL = 0.01


class Delivery(NamedTuple):
    """An unacknowledged message, and how often consumers have returned it to the broker."""

    tag: int
    message: Message
    return_count: int


class AmqpConsumer(Consumer):
    """Buffers the deliveries from `queue` until they are acknowledged."""

    def __init__(
        self,
        connection: AmqpConnection,
        queue: str,
        prefetch_count: int,
        existing_exchanges: Collection[str] = (),
    ) -> None:
        self._existing_exchanges = existing_exchanges
        self._connection = connection
        self._queue = queue
        self._prefetch_count = prefetch_count
        self._consumer_tag: str | None = None
        self._undecoded: list[DeliveredMessage] = []
        self._deliveries: list[Delivery] = []
        self._is_order_restored = False
        self._arrived = asyncio.Event()

    @override
    async def receive(self, timeout: float) -> list[Message]:
        channel = self._connection.channel
        if channel.is_closed:
            raise BusError(CONNECTION_LOST_ERROR)
        if not self._consumer_tag:
            await channel.basic_qos(prefetch_count=self._prefetch_count, timeout=RESPONSE_TIMEOUT)
            response = await channel.basic_consume(
                self._queue, self._buffer_delivery, timeout=RESPONSE_TIMEOUT
            )
            self._consumer_tag = response.consumer_tag
        if not channel.consumers:
            raise BusError(f"the broker cancelled the consumer of {self._queue}")
        if not self._deliveries and not self._undecoded:
            self._arrived.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._arrived.wait(), timeout)
        self._deliveries += map(_decode_delivery, self._undecoded)
        self._undecoded.clear()
        if self._deliveries and not self._is_order_restored:
            await self._restore_order()
        if not self._is_order_restored:
            return []
        return [delivery.message for delivery in self._deliveries]

    @override
    async def acknowledge(self, count: int) -> None:
        channel = self._connection.channel
        tags = [delivery.tag for delivery in self._deliveries]
        if (last_tag := max(tags[:count])) < min(tags[count:], default=last_tag + 1):
            await channel.basic_ack(last_tag, multiple=True)
        else:
            for tag in tags[:count]:
                await channel.basic_ack(tag)
        del self._deliveries[:count]

    @override
    async def acknowledge_last(self, count: int) -> None:
        # A delivery that crosses a cancel is returned after the next consumer has started, out of
        # order. None can at the prefetch limit, and otherwise the queue has no backlog.
        if self._consumer_tag and count >= self._prefetch_count:
            channel = self._connection.channel
            await channel.basic_cancel(self._consumer_tag, timeout=RESPONSE_TIMEOUT)
        await self.acknowledge(count)

    @override
    async def is_empty(self) -> bool:
        return await self._is_fully_delivered() and not self._deliveries

    @override
    async def bind(self, bindings: Sequence[Binding]) -> None:
        """Declare the queue and create `bindings`. Deleting an exchange removes them silently."""
        await declare_queue(self._connection, self._queue, QUEUE_ARGUMENTS)
        self.binding_errors = await bind_queue(
            self._connection, self._queue, bindings, self._existing_exchanges
        )

    async def _restore_order(self) -> None:
        """Sort the deliveries if they include all returned messages, or else wait for the rest."""
        if (
            not self._deliveries[-1].return_count
            or len(self._deliveries) >= MAX_PREFETCH_COUNT
            or await self._is_fully_delivered()
        ):
            self._deliveries.sort(key=lambda delivery: -delivery.return_count)
            self._is_order_restored = True
        elif len(self._deliveries) >= self._prefetch_count:
            await self._increase_prefetch_count()
        else:
            await asyncio.sleep(REDELIVERY_POLL_INTERVAL)

    async def _increase_prefetch_count(self) -> None:
        """Reconnect, since the broker applies a prefetch count only to a new consumer."""
        limit = compute_prefetch_limit([delivery.message for delivery in self._deliveries])
        self._prefetch_count = min(max(limit, 2 * self._prefetch_count), MAX_PREFETCH_COUNT)
        await self._connection.open()
        self._consumer_tag, self._undecoded, self._deliveries = None, [], []

    async def _is_fully_delivered(self) -> bool:
        """Return whether `receive` has read every message that the queue holds."""
        # A message that the first count omits may be in transit, and arrives before the second.
        return not (
            await self._has_ready_messages() or await self._has_ready_messages() or self._undecoded
        )

    async def _has_ready_messages(self) -> bool:
        response = await self._connection.channel.queue_declare(
            self._queue, passive=True, timeout=RESPONSE_TIMEOUT
        )
        # A queue that is too busy to respond is reported with no messages and no consumers.
        is_unknown = self._consumer_tag and not response.consumer_count
        return bool(response.message_count or is_unknown)

    async def _buffer_delivery(self, delivery: DeliveredMessage) -> None:
        # Each delivery has a task of its own. They start in order, so this one must never wait.
        # Nor may it fail: the client would only log that, and the next acknowledgement covers it.
        self._undecoded.append(delivery)
        self._arrived.set()


def _decode_delivery(delivery: DeliveredMessage) -> Delivery:
    delivery.header.properties = decode_properties(delivery.header.properties)
    headers = delivery.header.properties.headers or {}
    # A first delivery can carry these headers too, if a client copied them from another queue.
    count = delivery.redelivered and headers.get(
        "x-acquired-count", headers.get("x-delivery-count")
    )
    return_count = count if isinstance(count, int) else 0
    return Delivery(delivery.delivery_tag or 0, decode_delivery(delivery), return_count)
