"""Stops a consumer without returning its prefetched messages to the broker.

A broker counts each returned message towards its delivery limit.
"""

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic

from sendoff.bus.transport import Consumer
from sendoff.core.message import Message


async def store_prefetched(
    consumer: Consumer,
    store_messages: Callable[[list[Message]], Awaitable[int]],
    is_drained: Callable[[int, float], Awaitable[bool]],
    poll_interval: float,
    stored_count: int = 0,
) -> None:
    """Store the prefetched messages after the first `stored_count`, then acknowledge them all.

    `store_messages` stores a prefix of its argument and returns the length, or 0 to give up.
    Whenever no unstored message has arrived, `is_drained` decides whether to stop. It receives the
    number of stored messages, and the seconds since the last was stored or this call began.
    """
    stored_at = monotonic()
    while True:
        if messages := (await consumer.receive(0))[stored_count:]:
            if not (count := await store_messages(messages)):
                break
            stored_count, stored_at = stored_count + count, monotonic()
        elif await is_drained(stored_count, monotonic() - stored_at):
            break
        else:
            await asyncio.sleep(poll_interval)
    if stored_count:
        await consumer.acknowledge_last(stored_count)
