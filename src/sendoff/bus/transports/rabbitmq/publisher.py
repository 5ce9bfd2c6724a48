"""Publishes to RabbitMQ with publisher confirms.

A refused message does not stop later ones, so only one of each order key is in flight at a time.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from math import inf
from time import monotonic
from typing import override

from aiormq.exceptions import (
    AMQPChannelError,
    ChannelPreconditionFailed,
    DeliveryError,
    PublishError,
)
from pamqp.commands import Basic

from sendoff.bus.transport import SENT, Publisher, PublishResult
from sendoff.bus.transports.rabbitmq.connection import (
    CONNECTION_LOST_ERROR,
    AmqpConnection,
    format_amqp_error,
)
from sendoff.bus.transports.rabbitmq.topology import check_exchange, declare_exchange
from sendoff.bus.transports.rabbitmq.wire import build_properties
from sendoff.core.backoff import Backoff
from sendoff.core.body import restore_data
from sendoff.core.message import Message
from sendoff.errors import BusError

CHANNEL_CLOSE_TIMEOUT = 1.0
# On RabbitMQ 3.10, a channel that first publishes to a quorum queue while its leader is down
# refuses that queue's messages for ever. So a refusal causes a new connection, with this backoff.
RECONNECT_BACKOFF = Backoff(0.1, 15.0)
# The bytes of a content header frame outside its properties, and for those that the client and the
# broker add: a message id and the delivery counts.
FRAME_OVERHEAD = 20 + 96
# An upper bound for the properties other than the headers.
MAX_OTHER_PROPERTY_BYTES = 1024
NACKED = PublishResult(
    "refused", "the broker refused a message: check whether a receiver's queue is at a limit"
)
BLOCKED_REASON = "the broker blocks publishers: free its disk or its memory, which ends the alarm"


class AmqpPublisher(Publisher):
    """Declares each message's exchange, and publishes the message with the mandatory flag."""

    def __init__(self, connection: AmqpConnection) -> None:
        self._connection = connection
        self._declared_exchanges: set[str] = set()
        self._close_deadline = inf
        # When the connection is replaced because of a refusal, and the last such delay.
        self._reconnect_at, self._reconnect_delay = inf, 0.0
        self._connected_at = monotonic()
        # The smallest size that the broker has found too large, and the result for it.
        self._too_large: tuple[float, PublishResult] = (inf, NACKED)
        # The state of the current batch. `_pending` holds its unreported messages by index.
        self._pending: dict[int, Message] = {}
        self._refused_keys: dict[str, PublishResult] = {}
        self._refused_exchanges: dict[str, PublishResult] = {}

    @override
    async def publish_messages(
        self, messages: Sequence[Message], report: Callable[[int, PublishResult], None]
    ) -> None:
        self._report = report
        self._pending, self._refused_keys, self._refused_exchanges = (
            dict(enumerate(messages)),
            {},
            {},
        )
        if monotonic() >= self._reconnect_at:
            await self._reconnect()
        while self._pending:
            await self._declare_exchanges(self._pending.values())
            if not await self._publish_concurrently():
                await self._isolate_failure()

    @override
    async def check_connection(self) -> str | None:
        if self._connection.is_opening or not self._connection.channel.is_closed:
            self._close_deadline = inf
        elif not self._pending or monotonic() > self._close_deadline:
            raise BusError(CONNECTION_LOST_ERROR)
        else:
            # `publish_messages` should find the cause, but the client may never finish a publish.
            self._close_deadline = min(self._close_deadline, monotonic() + CHANNEL_CLOSE_TIMEOUT)
        return BLOCKED_REASON if self._connection.is_blocked() else None

    async def _declare_exchanges(self, messages: Iterable[Message]) -> None:
        for name, message in {message.exchange: message for message in messages}.items():
            if name not in self._declared_exchanges and name not in self._refused_exchanges:
                if error := await (
                    declare_exchange(self._connection, name, message.type or "topic")
                    if message.declares_exchange
                    else check_exchange(self._connection, name)
                ):
                    self._refused_exchanges[name] = PublishResult("refused", error)
                else:
                    self._declared_exchanges.add(name)

    async def _publish_concurrently(self) -> bool:
        """Publish the pending messages. Returns False if one made the broker close the channel."""
        sequences: defaultdict[object, list[int]] = defaultdict(list)
        # The client identifies returned messages by their ids, which two sources may share.
        has_unique_ids = len({message.id for message in self._pending.values()}) == len(
            self._pending
        )
        for index, message in self._pending.items():
            sequences[(message.order_key or index) if has_unique_ids else None].append(index)
        results = await asyncio.gather(
            *map(self._publish_sequentially, sequences.values()), return_exceptions=True
        )
        if not (errors := [error for error in results if error]):
            return True
        if not any(isinstance(error, AMQPChannelError) for error in errors):
            raise errors[0]
        await self._reconnect()
        return False

    async def _isolate_failure(self) -> None:
        """Publish the pending messages individually, to find the one that closes the channel."""
        await self._declare_exchanges(self._pending.values())
        for index, message in list(self._pending.items()):
            try:
                await self._publish_sequentially([index])
            except AMQPChannelError as error:
                if not isinstance(error, ChannelPreconditionFailed):
                    self._refused_exchanges[message.exchange] = PublishResult(
                        "refused", format_amqp_error(error)
                    )
                elif "size" in str(error):
                    self._too_large = (
                        len(restore_data(message.body, message.content)),
                        PublishResult("impossible", format_amqp_error(error)),
                    )
                else:
                    del self._pending[index]
                    self._report(index, PublishResult("impossible", format_amqp_error(error)))
                await self._reconnect()
                return

    def _schedule_reconnect(self) -> None:
        if self._reconnect_at == inf:
            was_stable = monotonic() - self._connected_at > 2 * RECONNECT_BACKOFF.maximum
            previous_delay = 0 if was_stable else self._reconnect_delay
            self._reconnect_delay = RECONNECT_BACKOFF.get_next_delay(previous_delay)
            self._reconnect_at = monotonic() + self._reconnect_delay

    async def _reconnect(self) -> None:
        self._declared_exchanges.clear()
        self._reconnect_at, self._connected_at = inf, monotonic()
        await self._connection.open()

    async def _publish_sequentially(self, indexes: list[int]) -> None:
        for index in indexes:
            message = self._pending[index]
            result = (
                self._refused_keys.get(message.order_key or "")
                or self._refused_exchanges.get(message.exchange)
                or await self._publish_message(message)
            )
            if result.kind == "refused" and message.order_key:
                self._refused_keys[message.order_key] = result
            del self._pending[index]
            self._report(index, result)

    async def _publish_message(self, message: Message) -> PublishResult:
        if len(data := restore_data(message.body, message.content)) >= self._too_large[0]:
            return self._too_large[1]
        channel, properties = self._connection.channel, build_properties(message)
        if error := _check_frame_size(properties, channel.connection.connection_tune.frame_max):
            return PublishResult("impossible", error)
        try:
            await channel.basic_publish(
                data,
                exchange=message.exchange,
                routing_key=message.key,
                properties=properties,
                mandatory=True,
                wait=False,
            )
        except PublishError:
            return PublishResult("unroutable")
        except DeliveryError:
            self._schedule_reconnect()
            return NACKED
        return SENT


def _check_frame_size(properties: Basic.Properties, frame_max: int) -> str | None:
    """Return an error if `properties` exceed one frame, which would close the connection."""
    # No character of the repr encodes to more than 4 bytes, so most messages are not measured.
    if not frame_max or 4 * len(repr(properties.headers)) + MAX_OTHER_PROPERTY_BYTES < frame_max:
        return None
    if (size := len(properties.marshal()) + FRAME_OVERHEAD) <= frame_max:
        return None
    return (
        f"its headers and attributes need a frame of {size:,} bytes, and the broker's frame_max "
        f"is {frame_max:,}. Raise frame_max, or move the data into the body"
    )
