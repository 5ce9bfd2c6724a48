"""Consumes a system's messages from the bus. Each is acknowledged once the inbox has stored it.

A broker counts each returned message towards its delivery limit, and closes a channel that holds
one for too long. So backpressure does neither: the receiver stores the messages that it has
prefetched in overflow queues, and consumes again when those are empty.
"""

import asyncio
from contextlib import suppress
from functools import partial
from math import inf
from time import monotonic
from typing import override

from sendoff.bus.inbox import Inbox
from sendoff.bus.membership import join_bus
from sendoff.bus.prefetch_drain import store_prefetched
from sendoff.bus.reconnecting_loop import ReconnectingLoop
from sendoff.bus.subscriptions import RoutingStore, SubscriptionSet
from sendoff.bus.transport import Consumer, Transport, compute_prefetch_limit
from sendoff.core.backoff import Backoff
from sendoff.core.message import Message
from sendoff.core.routing import Binding
from sendoff.errors import StoreError
from sendoff.worker.poller import POLL_BACKOFF

# The prefetch count starts small, since the messages may be large.
INITIAL_PREFETCH_COUNT = 32
RECEIVE_BACKOFF = Backoff(POLL_BACKOFF.initial, 0.1)
BIND_INTERVAL = 60.0
BIND_RETRY_INTERVAL = 3.0
STORE_RETRY_INTERVAL = 0.5
# While messages stream in, this delay makes commits fewer and larger.
BATCH_DELAY = 0.02
# Consuming stops after this long with no capacity, or with less than the prefetched messages need.
FULL_TIMEOUT = 0.5
BACKPRESSURE_TIMEOUT = 2.0
# Before it stops, it waits for this interval with no delivery, for at most the timeout.
QUIET_INTERVAL = 0.05
QUIET_TIMEOUT = 0.3


class Receiver(ReconnectingLoop):
    """Binds the subscriptions of `system`, and passes its messages to an `Inbox` in batches."""

    def __init__(self, store: RoutingStore, transport: Transport, system: str) -> None:
        super().__init__(store, transport, system, "receiving")
        self.received_count = 0
        self._store = store
        self._inbox = Inbox(store, system)
        self._prefetch_count = INITIAL_PREFETCH_COUNT
        self._bound_at = 0.0
        self._has_joined = False

    @override
    async def _run_connection(self) -> None:
        bindings = await self._read_bindings()
        async with self._transport.open_consumer(bindings, self._prefetch_count) as consumer:
            self._bound_at = monotonic()
            await self._maintain_bindings(consumer)
            self.has_attempted_connection = True
            await self._wait_for_overflow_queues(consumer)
            if not self.is_stopping:
                await self._report_state(consumer)
                await self._consume_messages(consumer)

    async def _read_bindings(self) -> list[Binding]:
        """Read the bindings from the store. A cache would restore those that have been pruned."""
        stored = await asyncio.to_thread(SubscriptionSet, self._store)
        return stored.list_exchange_bindings(self._system)

    async def _maintain_bindings(self, consumer: Consumer) -> None:
        interval = BIND_RETRY_INTERVAL if consumer.binding_errors else BIND_INTERVAL
        if monotonic() - self._bound_at >= interval:
            self._bound_at = monotonic()
            await consumer.bind(await self._read_bindings())
        # Only once, so that a reconnect does not undo a deploy that leaves the bus.
        if not self._has_joined and not consumer.binding_errors:
            await asyncio.to_thread(join_bus, self._store, self._system)
            self._has_joined = True

    async def _report_state(self, consumer: Consumer) -> None:
        errors = consumer.binding_errors
        await self._report_health("unbound" if errors else "connected", "; ".join(errors))

    async def _wait_for_overflow_queues(self, consumer: Consumer) -> None:
        started_at = monotonic()
        while not self.is_stopping:
            checked_at = monotonic()
            await asyncio.to_thread(self._inbox.check_overflow)
            if not (reason := self._inbox.overflow_reason):
                return
            self._idle_at, elapsed = checked_at, checked_at - started_at
            if elapsed > FULL_TIMEOUT:
                await self._report_health("full", reason)
            await self._maintain_bindings(consumer)
            await self._wait_for_wakeup(_get_capacity_poll_interval(elapsed))

    async def _consume_messages(self, consumer: Consumer) -> None:
        """Return when stopping, under backpressure, or to reconnect with a new prefetch count."""
        # How many consecutive messages were stored without waiting for capacity.
        unthrottled_count = 0
        timeout, caught_up_at = RECEIVE_BACKOFF.initial, monotonic()
        while not self.is_stopping:
            polled_at = monotonic()
            with suppress(StoreError):  # Disconnecting would return the prefetched messages.
                await self._report_state(consumer)
                await self._maintain_bindings(consumer)
            messages = await consumer.receive(timeout)
            is_active = messages or self.is_idle_check_pending
            timeout = RECEIVE_BACKOFF.get_next_delay(0 if is_active else timeout)
            if not messages:
                caught_up_at = monotonic()
                if self.is_idle_check_pending and await consumer.is_empty():
                    self._idle_at = polled_at
                continue
            stored_count = await self._store_messages(messages, may_overflow=False)
            if stored_count == len(messages):
                unthrottled_count, caught_up_at = unthrottled_count + stored_count, monotonic()
            else:
                unthrottled_count = 0
            is_lagging = monotonic() - caught_up_at > BACKPRESSURE_TIMEOUT
            if not stored_count or is_lagging or self._inbox.overflow_reason:
                self._prefetch_count = min(self._prefetch_count, INITIAL_PREFETCH_COUNT)
                return await self._stop_consuming(consumer, stored_count)
            if prefetch_count := self._suggest_prefetch_count(messages, unthrottled_count):
                self._prefetch_count = prefetch_count
                return await self._stop_consuming(consumer, stored_count)
            if self.is_stopping:
                return await self._stop_consuming(consumer, stored_count)
            await consumer.acknowledge(stored_count)
            if unthrottled_count and 1 < stored_count < self._prefetch_count // 4:
                await asyncio.sleep(BATCH_DELAY)
        return await self._stop_consuming(consumer, 0) if unthrottled_count else None

    async def _stop_consuming(self, consumer: Consumer, stored_count: int) -> None:
        """Store all prefetched messages after the first `stored_count`, then acknowledge them."""
        deadline = monotonic() + QUIET_TIMEOUT

        async def is_drained(total_count: int, quiet_seconds: float) -> bool:
            # Half of the interval, because a sleep can end slightly early.
            is_quiet = quiet_seconds > QUIET_INTERVAL / 2
            return is_quiet or not total_count or monotonic() > deadline

        store_messages = partial(self._store_messages, may_overflow=True)
        await store_prefetched(consumer, store_messages, is_drained, QUIET_INTERVAL, stored_count)

    def _suggest_prefetch_count(
        self, messages: list[Message], unthrottled_count: int
    ) -> int | None:
        """Return a new prefetch count, if it differs enough to be worth a new connection."""
        current, target = self._prefetch_count, compute_prefetch_limit(messages)
        is_saturated = unthrottled_count >= 2 * current and len(messages) > current // 2
        if len(messages) > 2 * target or (is_saturated and target > 4 * current):
            return target
        return None

    async def _store_messages(self, messages: list[Message], *, may_overflow: bool) -> int:
        """Store a prefix of `messages` and return its length, retrying during a store outage.

        Returns 0 when stopping, or after FULL_TIMEOUT with no capacity unless `may_overflow`.
        """
        started_at, timeout = monotonic(), inf if may_overflow else FULL_TIMEOUT
        while True:
            attempted_at, inbox_time = monotonic(), self._reporter.health.connected
            try:
                if stored_count := await asyncio.to_thread(
                    self._inbox.store_messages, messages, inbox_time, may_overflow=may_overflow
                ):
                    self.received_count += stored_count
                    return stored_count
                self._idle_at, messages = attempted_at, messages[:1]
                if (elapsed := attempted_at - started_at) >= timeout:
                    return 0
                if elapsed > FULL_TIMEOUT and (capacity_error := self._inbox.capacity_error):
                    await self._report_health("full", str(capacity_error.to_error()))
                delay = _get_capacity_poll_interval(elapsed)
            except StoreError:  # The dispatcher reports outages.
                delay = STORE_RETRY_INTERVAL
            if self.is_stopping:
                return 0
            await self._wait_for_wakeup(delay)


def _get_capacity_poll_interval(elapsed: float) -> float:
    return min(max(0.002, elapsed / 4), RECEIVE_BACKOFF.maximum)
