"""Declares exchanges, queues and bindings. Existing ones are used unchanged."""

import logging
from collections.abc import Collection, Sequence

from aiormq.exceptions import AMQPChannelError, ChannelAccessRefused, ChannelPreconditionFailed
from pamqp.common import FieldTable

from sendoff.bus.transports.rabbitmq.connection import (
    RESPONSE_TIMEOUT,
    AmqpConnection,
    format_amqp_error,
)
from sendoff.bus.transports.rabbitmq.wire import build_binding_parameters
from sendoff.core.routing import Binding, ExchangeType

log = logging.getLogger("sendoff")

# The broker has one reply code for every mismatch, and compares the type first.
TYPE_MISMATCH = "inequivalent arg 'type'"


async def declare_exchange(
    connection: AmqpConnection, name: str, exchange_type: ExchangeType
) -> str | None:
    """Create the exchange unless it exists. Return an error if it is missing or of another type."""
    try:
        async with connection.borrow_channel() as channel:
            await channel.exchange_declare(
                name, exchange_type=exchange_type, durable=True, timeout=RESPONSE_TIMEOUT
            )
    except ChannelPreconditionFailed as error:
        return format_amqp_error(error) if TYPE_MISMATCH in str(error) else None
    except ChannelAccessRefused as error:
        if await check_exchange(connection, name):
            return format_amqp_error(error)
    return None


async def check_exchange(connection: AmqpConnection, name: str) -> str | None:
    """Return an error if the exchange is missing. The default exchange, "", always exists."""
    try:
        if name:
            async with connection.borrow_channel() as channel:
                await channel.exchange_declare(name, passive=True, timeout=RESPONSE_TIMEOUT)
    except AMQPChannelError as error:
        return format_amqp_error(error)
    return None


async def require_queue(connection: AmqpConnection, name: str) -> None:
    """Raise AMQPChannelError if the queue is missing."""
    async with connection.borrow_channel() as channel:
        await channel.queue_declare(name, passive=True, timeout=RESPONSE_TIMEOUT)


async def declare_queue(connection: AmqpConnection, name: str, arguments: FieldTable) -> None:
    """Create the queue. A user without the configure permission uses an existing one."""
    try:
        async with connection.borrow_channel() as channel:
            await channel.queue_declare(
                name, durable=True, arguments=arguments, timeout=RESPONSE_TIMEOUT
            )
    except ChannelAccessRefused as error:
        try:
            await require_queue(connection, name)
        except AMQPChannelError:
            raise error from None


async def bind_queue(
    connection: AmqpConnection,
    queue: str,
    bindings: Sequence[Binding],
    existing_exchanges: Collection[str],
) -> list[str]:
    """Create every binding that the broker allows. Return one error for each other exchange."""
    errors: dict[str, str] = {}
    for name, exchange_type in {binding.exchange: binding.type for binding in bindings}.items():
        if name not in existing_exchanges and (
            declare_error := await declare_exchange(connection, name, exchange_type)
        ):
            errors[name] = declare_error
    for binding in bindings:
        try:
            async with connection.borrow_channel() as channel:
                await channel.queue_bind(
                    queue,
                    binding.exchange,
                    **build_binding_parameters(binding),
                    timeout=RESPONSE_TIMEOUT,
                )
        except AMQPChannelError as error:
            errors.setdefault(binding.exchange, format_amqp_error(error))
    return list(errors.values())


async def unbind_queue(connection: AmqpConnection, queue: str, bindings: Sequence[Binding]) -> None:
    """Remove every binding that the broker allows, and log the others."""
    for binding in bindings:
        try:
            async with connection.borrow_channel() as channel:
                await channel.queue_unbind(
                    queue,
                    binding.exchange,
                    **build_binding_parameters(binding),
                    timeout=RESPONSE_TIMEOUT,
                )
        except AMQPChannelError as error:
            log.warning(
                'Cannot unbind queue "%s" from exchange "%s" (%s). If the binding exists, its '
                "messages are dead-lettered as unroutable until an administrator removes it",
                queue,
                binding.exchange,
                format_amqp_error(error),
            )
