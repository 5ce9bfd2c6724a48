"""Publishes a system's outbox to the bus. A message leaves it only once the bus has stored it."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from math import inf
from time import monotonic
from typing import Protocol, override

from sendoff.attachments.storage import FileStore
from sendoff.bus.dead_letter_log import log_dead_letters
from sendoff.bus.local_delivery import LocalDelivery
from sendoff.bus.outbox_lease import (
    LEASE_DURATION,
    LEASE_RENEWAL_INTERVAL,
    OutboxLease,
    ShardedOutboxLease,
)
from sendoff.bus.reconnecting_loop import ReconnectingLoop
from sendoff.bus.router import get_poll_delay
from sendoff.bus.sent_history import SentHistoryWriter
from sendoff.bus.subscriptions import RoutingStore
from sendoff.bus.transport import SENT, Publisher, PublishResult, Transport
from sendoff.core.attachment_reference import (
    BUS_PREFIX,
    get_attachment_prefix,
    get_unsent_marker_directory,
)
from sendoff.core.backoff import Backoff
from sendoff.core.fanout import dead_letter_message, dead_letter_unroutable
from sendoff.core.message import (
    MESSAGE_RETENTION,
    UNSENDABLE_TASK,
    Message,
    decode_message,
    get_bus_outbox,
    get_publish_task,
    strip_large_body,
)
from sendoff.core.message_move import (
    DeadLetter,
    FinalState,
    MessageBatch,
    PendingMessage,
)
from sendoff.core.outcome import EXPIRED_ERROR
from sendoff.errors import AttachmentError, BusError
from sendoff.stores.roles import LeaseStore
from sendoff.worker.poller import POLL_BACKOFF

log = logging.getLogger("sendoff")

BATCH_SIZE = 1000
ACK_INTERVAL = 0.1
# Refused messages stay at the head of the outbox, and later ones are sent until there are so many.
MAX_REFUSED_COUNT = 10_000
REFUSAL_BACKOFF = Backoff(0.25, 15.0)


class SenderStore(RoutingStore, LeaseStore, Protocol):
    """The store roles that `Sender` uses."""


class Sender(ReconnectingLoop):
    """Publishes the outbox of `system` in batches, and records the result of each message.

    With `keeps_history`, a sent message stays stored as a done job for MESSAGE_RETENTION seconds.
    Its record stays in the history for `history_retention` seconds.
    Up to `max_senders` workers publish at once, each the messages of different order keys.
    """

    def __init__(
        self,
        store: SenderStore,
        transport: Transport,
        system: str,
        worker_id: int,
        files: FileStore | None = None,
        *,
        keeps_history: bool = True,
        history_retention: float = 0,
        max_senders: int = 1,
    ) -> None:
        super().__init__(store, transport, system, "sending")
        self._store = store
        self._queue = get_bus_outbox(system)
        self._files = files
        self._keeps_history = keeps_history
        self._history = SentHistoryWriter(system, history_retention)
        # The store's time minus `monotonic()`, as of the last batch that had messages.
        self._clock_offset = 0.0
        self._local_delivery = LocalDelivery(store, system)
        self._lease = (
            OutboxLease(store, self._queue, worker_id)
            if max_senders == 1
            else ShardedOutboxLease(store, self._queue, worker_id, max_senders)
        )
        # The results that are not stored yet.
        self._deleted_ids: list[int] = []
        self._final_states: list[FinalState] = []
        self._dead_letters: list[DeadLetter] = []
        # The messages that the bus has confirmed, until they are passed to `_local_delivery`.
        self._sent_messages: list[Message] = []
        # The job ids and order keys that are skipped until `_retry_at`.
        self._refusal_reasons: dict[int, str] = {}
        self._refused_keys: set[str] = set()
        self._retry_at = 0.0
        self._retry_count = 0
        self._lease_wait_deadline = inf

    @override
    async def _run_connection(self) -> None:
        try:
            async with self._transport.open_publisher() as publisher:
                self.has_attempted_connection = True
                poll_interval = POLL_BACKOFF.initial
                while not self.is_stopping:
                    polled_at = monotonic()
                    batch = await self._poll_outbox()
                    if batch.jobs:
                        await self._publish_batches(publisher, batch)
                        poll_interval = POLL_BACKOFF.initial
                        continue
                    await self._release_lease()
                    await self._record_idle(publisher, batch, polled_at)
                    delay = get_poll_delay(poll_interval, batch.due_in)
                    was_woken = await self._wait_for_wakeup(delay)
                    poll_interval = POLL_BACKOFF.get_next_delay(0 if was_woken else poll_interval)
        finally:
            await self._ack_messages()
            await self._release_lease()

    async def _poll_outbox(self) -> MessageBatch:
        """Store all results, and lease the first batch. It has the refused messages when due."""
        await self._ack_messages()
        await self._store_dead_letters()
        if not self._refusal_reasons:
            self._retry_count = 0
        elif monotonic() >= self._retry_at:
            self._refusal_reasons, self._refused_keys = {}, set()
            self._retry_count += 1
        return await self._lease_batch([])

    async def _record_idle(
        self, publisher: Publisher, batch: MessageBatch, polled_at: float
    ) -> None:
        # A drain waits for the lease of a crashed holder to expire, but not for a renewed lease.
        if batch.is_leased_by_other:
            deadline = polled_at + 2 * LEASE_DURATION
            self._lease_wait_deadline = min(self._lease_wait_deadline, deadline)
        else:
            self._lease_wait_deadline = inf
        if not batch.is_leased_by_other or polled_at > self._lease_wait_deadline:
            self._idle_at = polled_at
        blocked_reason = await publisher.check_connection()
        if not batch.is_leased_by_other:
            await self._report_state(blocked_reason)

    async def _publish_batches(self, publisher: Publisher, batch: MessageBatch) -> None:
        """Publish `batch` and those that follow it, until the outbox must be polled again."""
        # After a new dead letter, `batch` was read before its key was held, so it is outdated.
        while batch.jobs and not self.is_stopping and not self._dead_letters:
            if self._refusal_reasons and monotonic() >= self._retry_at:
                return
            outgoing = self._prepare_messages(batch)
            messages = [message for _, message in outgoing]
            await self._update_local_delivery(
                partial(self._local_delivery.deliver_batch, batch=messages)
            )
            await self._delete_unsent_markers(messages)
            publishing = asyncio.create_task(
                publisher.publish_messages(messages, partial(self._record_result, outgoing))
            )
            try:
                # While the bus has this batch, the store acks the previous and reads the next.
                await self._ack_messages()
                batch = await self._lease_batch([job.id for job in batch.jobs])
                await self._wait_for_confirms(publisher, publishing)
            finally:
                publishing.cancel()

    async def _delete_unsent_markers(self, messages: list[Message]) -> None:
        """This precedes sending, so that files that a receiver may need are never collected."""
        prefixes = {
            get_attachment_prefix(message.attachments)
            for message in messages
            if message.attachments
        }
        try:
            for prefix in prefixes:
                if self._files and prefix and prefix.startswith(f"{BUS_PREFIX}/"):
                    marker = get_unsent_marker_directory(prefix)
                    await asyncio.to_thread(self._files.delete_prefix, marker)
        except AttachmentError as error:
            raise BusError(str(error)) from None

    async def _wait_for_confirms(
        self, publisher: Publisher, publishing: asyncio.Task[None]
    ) -> None:
        """Wait for `publishing`. Meanwhile ack the confirmed messages and renew the lease."""
        renew_at = monotonic() + LEASE_RENEWAL_INTERVAL
        while not (await asyncio.wait([publishing], timeout=ACK_INTERVAL))[0]:
            await self._ack_messages()
            await self._report_state(await publisher.check_connection())
            if monotonic() >= renew_at:
                renew_at = monotonic() + LEASE_RENEWAL_INTERVAL
                await asyncio.to_thread(self._lease.renew)
        publishing.result()
        await self._report_state(None)

    def _prepare_messages(self, batch: MessageBatch) -> list[tuple[PendingMessage, Message]]:
        """Decode `batch`, omitting the expired messages and those whose key was refused."""
        outgoing = []
        for job in batch.jobs:
            message = decode_message(job.payload)
            if job.expires_at and job.expires_at <= batch.now:
                self._final_states.append(dead_letter_message(job.id, message, EXPIRED_ERROR))
            elif message.order_key in self._refused_keys:
                self._refusal_reasons[job.id] = "an earlier message of its key was refused"
            else:
                message.id = message.get_bus_id(job.id, job.created_at)
                message.time = message.time or job.created_at
                message.expires_at = message.expires_at or job.expires_at
                outgoing.append((job, message))
        return outgoing

    def _record_result(
        self, outgoing: list[tuple[PendingMessage, Message]], index: int, result: PublishResult
    ) -> None:
        job, message = outgoing[index]
        if result.kind == "sent":
            self._sent_messages.append(message)
        elif result.kind == "unroutable" and self._local_delivery.is_routable(message):
            result = SENT
        match result.kind:
            case "sent" if not self._keeps_history:
                self._deleted_ids.append(job.id)
            case "sent":
                self._history.add_message(job, message)
                task, payload = get_publish_task(message.exchange), strip_large_body(job.payload)
                self._final_states.append(
                    FinalState(job.id, "done", task, None, MESSAGE_RETENTION, payload)
                )
            case "unroutable" if message.droppable:
                self._deleted_ids.append(job.id)
            case "unroutable":
                self._final_states.append(dead_letter_unroutable(job.id, message))
            case "impossible" if result.holds_key:
                error = f"Unsendable: {result.reason}"
                self._dead_letters.append(
                    DeadLetter(self._queue, job.id, message.order_key, 1, error)
                )
            case "impossible":
                error = f"Unsendable: {result.reason}"
                self._final_states.append(FinalState(job.id, "dead", UNSENDABLE_TASK, error))
            case "refused":
                if not self._refusal_reasons:
                    self._retry_at = monotonic() + REFUSAL_BACKOFF.get_delay(self._retry_count)
                self._refusal_reasons[job.id] = result.reason
                if message.order_key:
                    self._refused_keys.add(message.order_key)

    async def _lease_batch(self, in_flight_ids: list[int]) -> MessageBatch:
        limit = BATCH_SIZE if len(self._refusal_reasons) < MAX_REFUSED_COUNT else 0
        refused_ids = [*self._refusal_reasons]
        batch = await asyncio.to_thread(self._lease.lease_batch, limit, refused_ids, in_flight_ids)
        if batch.jobs:
            self._clock_offset = batch.now - monotonic()
        return batch

    async def _release_lease(self) -> None:
        if self._lease.held_name:
            await asyncio.to_thread(self._lease.release)

    async def _ack_messages(self) -> None:
        """Store the recorded results. If this fails, their messages are sent again."""
        if self._deleted_ids or self._final_states:
            deleted_ids, self._deleted_ids = self._deleted_ids, []
            final_states, self._final_states = self._final_states, []
            history = self._history.pop_row(monotonic() + self._clock_offset)
            if self._sent_messages:
                await self._update_local_delivery(self._local_delivery.confirm_sent)
            await asyncio.to_thread(
                self._store.ack_messages, self._queue, deleted_ids, final_states, history
            )
            log_dead_letters(self._queue, final_states)

    async def _update_local_delivery(self, update: Callable[[list[Message]], None]) -> None:
        sent_messages = self._sent_messages[:]
        await asyncio.to_thread(update, sent_messages)
        del self._sent_messages[: len(sent_messages)]

    async def _store_dead_letters(self) -> None:
        """Store the dead letters that hold their keys. If this fails, they are sent again."""
        dead_letters, self._dead_letters = self._dead_letters, []
        for request in dead_letters:
            await asyncio.to_thread(self._store.dead_letter_message, request)
            log.error(
                "Dead-lettered job %d in queue %r. %s", request.id, request.queue, request.error
            )

    async def _report_state(self, blocked_reason: str | None) -> None:
        if blocked_reason:
            await self._report_health("blocked", blocked_reason)
        elif self._refusal_reasons:
            await self._report_health("refused", next(iter(self._refusal_reasons.values())))
        elif not self._retry_count:
            await self._report_health("connected")
