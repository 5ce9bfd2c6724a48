"""Long-polls this system's queue on a hub, which leases one batch at a time."""

import asyncio
from contextlib import suppress
from typing import override

from msgspec import json

from sendoff.bus.transport import Consumer
from sendoff.bus.transports.http.attachment_transfer import AttachmentTransfer
from sendoff.bus.transports.http.connection import HubConnection, decode_response
from sendoff.bus.transports.http.contract import (
    MAX_ATTEMPTS_HEADER,
    MAX_BATCH_EVENTS,
    Acknowledgement,
    Delivery,
    QueueState,
)
from sendoff.bus.transports.http.wire import decode_event
from sendoff.core import cloudevents
from sendoff.core.cloudevents import InvalidEvent
from sendoff.core.message import Message
from sendoff.errors import BusError

LONG_POLL_TIMEOUT = 20
# The inbox drops duplicates, so a lease that expires early only causes redundant work.
LEASE_DURATION = 5
CLOSE_TIMEOUT = 1.0
# The inbox stores every event, whatever it contains, so a redelivery is never caused by the event.
NO_DEAD_LETTERING = {MAX_ATTEMPTS_HEADER: "0"}


class HubConsumer(Consumer):
    """Receives batches of up to `prefetch_count` events, and downloads their attachments."""

    def __init__(
        self,
        connection: HubConnection,
        attachments: AttachmentTransfer,
        consumer_name: str,
        prefetch_count: int,
    ) -> None:
        self._connection = connection
        self._attachments = attachments
        self._query = {
            "limit": min(prefetch_count, MAX_BATCH_EVENTS),
            "wait": LONG_POLL_TIMEOUT,
            "hold": LEASE_DURATION,
            "consumer": consumer_name,
        }
        self._fetch_task: asyncio.Task[None] | None = None
        self._wakeup = asyncio.Event()
        # The leased batch, its decoded and unacknowledged messages, and the count of the others.
        self._delivery = Delivery(None, [])
        self._messages: list[Message] = []
        self._acknowledged_count = 0

    @override
    async def receive(self, timeout: float) -> list[Message]:
        if not self._messages:
            if self._fetch_task and self._fetch_task.done():
                finished_task, self._fetch_task = self._fetch_task, None
                finished_task.result()
            self._fetch_task = self._fetch_task or asyncio.create_task(self._fetch_batch())
            self._wakeup.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._wakeup.wait(), timeout)
        return self._messages[:]

    @override
    async def acknowledge(self, count: int) -> None:
        del self._messages[:count]
        self._acknowledged_count += count
        if self._acknowledged_count == len(self._delivery.events):
            await self._send_acknowledgement()

    @override
    async def is_empty(self) -> bool:
        response = await self._connection.send_request("GET", "queue")
        return not decode_response(response, QueueState).waiting

    async def close(self) -> None:
        """Stop polling, send the pending acknowledgement, and return the rest of the batch."""
        if self._fetch_task:
            self._fetch_task.cancel()
            await asyncio.gather(self._fetch_task, return_exceptions=True)
        with suppress(BusError, TimeoutError):  # The hub redelivers when the lease expires.
            await asyncio.wait_for(self._send_acknowledgement(), CLOSE_TIMEOUT)

    async def _send_acknowledgement(self) -> None:
        acknowledgement = Acknowledgement(self._delivery.receipt, self._acknowledged_count)
        self._delivery, self._acknowledged_count = Delivery(None, []), 0
        if acknowledgement.receipt:
            body = json.encode(acknowledgement)
            await self._connection.send_request("POST", "queue/acknowledge", content=body)

    async def _fetch_batch(self) -> None:
        try:
            response = await self._connection.send_request(
                "POST", "queue/receive", params=self._query, headers=NO_DEAD_LETTERING
            )
            self._delivery = decode_response(response, Delivery)
            for event in self._delivery.events:
                self._messages.append(await self._load_message(bytes(event)))
                self._wakeup.set()
        finally:
            self._wakeup.set()

    async def _load_message(self, event: bytes) -> Message:
        try:
            attributes, content_type, data = cloudevents.unwrap_structured_event(event)
            message = decode_event(attributes, content_type, data)
        except InvalidEvent as error:
            return cloudevents.build_undecodable_message(error, event, "", "", {})
        if message.attachments:
            await self._attachments.download_attachments(message, attributes["attachments"])
        return message
