"""Publishes messages to a hub. Requests are sequential, which preserves the order."""

import asyncio
from collections.abc import Callable, Sequence
from time import monotonic
from typing import override

from httpx import Response
from msgspec import json

from sendoff.bus.transport import SENT, Publisher, PublishResult
from sendoff.bus.transports.http.attachment_transfer import AttachmentTransfer
from sendoff.bus.transports.http.connection import (
    HubConnection,
    decode_problem,
    decode_response,
    is_hub_error,
)
from sendoff.bus.transports.http.contract import (
    BATCH_MEDIA_TYPE,
    MAX_BATCH_EVENTS,
    MAX_DATA_BYTES,
    MAX_REQUEST_BYTES,
    PublishResponse,
)
from sendoff.bus.transports.http.wire import build_event_members
from sendoff.core.body import restore_data
from sendoff.core.message import Message
from sendoff.errors import BusError

HEALTH_CHECK_INTERVAL = 5.0
MAX_RETRY_DELAY = 60

UNROUTABLE = PublishResult("unroutable")


class HubPublisher(Publisher):
    """Uploads attachments and publishes events, in batches that fit the hub's limits."""

    def __init__(self, connection: HubConnection, attachments: AttachmentTransfer) -> None:
        self._connection = connection
        self._attachments = attachments
        self._next_check_at = monotonic() + HEALTH_CHECK_INTERVAL
        self._blocked_reason: str | None = None
        # A proxy in front of the hub may have a lower limit than the hub.
        self._max_request_bytes = MAX_REQUEST_BYTES
        # The argument of the current `publish_messages` call, and its dead messages' order keys.
        self._messages: Sequence[Message] = ()
        self._held_keys: set[str] = set()

    @override
    async def publish_messages(
        self, messages: Sequence[Message], report: Callable[[int, PublishResult], None]
    ) -> None:
        events: dict[int, bytes] = {}
        self._messages, self._held_keys = messages, set()
        refused_keys: dict[str, PublishResult] = {}
        for index, message in enumerate(messages):
            if message.attachments:
                # Earlier messages must not wait for the upload.
                await self._publish_events(events, report)
            if message.order_key in self._held_keys:
                continue
            if result := refused_keys.get(message.order_key or ""):
                report(index, result)
            elif error := _find_size_error(message):
                report(index, PublishResult("impossible", error))
            elif not (result := await self._attachments.upload_attachments(message)):
                events[index] = json.encode(build_event_members(message))
            elif result.kind == "impossible":
                report(index, self._hold_key(index, result.reason, {}))
            else:
                if message.order_key:
                    refused_keys[message.order_key] = result
                report(index, result)
        await self._publish_events(events, report)

    @override
    async def check_connection(self) -> str | None:
        if monotonic() >= self._next_check_at:
            self._next_check_at = monotonic() + HEALTH_CHECK_INTERVAL
            await self._connection.fetch_profile()
        return self._blocked_reason

    async def _publish_events(
        self, events: dict[int, bytes], report: Callable[[int, PublishResult], None]
    ) -> None:
        """Publish and remove all `events`, which maps message indexes to encoded events."""
        max_count = MAX_BATCH_EVENTS
        while events:
            batch = self._select_batch(events, max_count)
            body = b"[%s]" % b",".join(events[index] for index in batch)
            response = await self._connection.send_request(
                "POST",
                "events",
                (400, 413, 422, 429),
                content=body,
                headers={"content-type": BATCH_MEDIA_TYPE},
            )
            self._next_check_at, max_count = monotonic() + HEALTH_CHECK_INTERVAL, MAX_BATCH_EVENTS
            results: dict[int, PublishResult] = {}
            if response.is_success or response.status_code == 422:
                self._blocked_reason = None
                event_results = decode_response(response, PublishResponse).results
                for index, event_result in zip(batch, event_results, strict=True):
                    results[index] = UNROUTABLE if event_result.status == "unroutable" else SENT
            elif response.status_code == 429:
                max_count = await self._wait_for_capacity(response)
            elif (problem := decode_problem(response)).position is not None:
                results[batch[problem.position]] = PublishResult("impossible", problem.detail)
            elif response.status_code != 413:
                raise BusError(problem.detail)
            elif len(batch) > 1:
                self._max_request_bytes = len(body) // 2
            elif is_hub_error(response):
                results[batch[0]] = PublishResult("impossible", problem.detail)
            else:
                results[batch[0]] = self._hold_key(batch[0], problem.detail, events)
            for index, result in results.items():
                del events[index]
                report(index, result)

    def _hold_key(self, index: int, error: str, events: dict[int, bytes]) -> PublishResult:
        """Fail message `index`, and remove the later messages of its order key from `events`."""
        if order_key := self._messages[index].order_key:
            self._held_keys.add(order_key)
            for later_index in [*events]:
                if later_index > index and self._messages[later_index].order_key == order_key:
                    del events[later_index]
        return PublishResult("impossible", error, holds_key=True)

    def _select_batch(self, events: dict[int, bytes], max_count: int) -> list[int]:
        """Return the indexes of the first events that fit in one request, and at least one."""
        batch: list[int] = []
        size = 1
        for index, event in events.items():
            size += len(event) + 1
            if batch and (size > self._max_request_bytes or len(batch) == max_count):
                break
            batch.append(index)
        return batch

    async def _wait_for_capacity(self, response: Response) -> int:
        """Handle a 429 `response`, and return the maximum number of events for the next request."""
        problem = decode_problem(response)
        if problem.room:
            return problem.room
        self._blocked_reason = problem.detail
        retry_after = response.headers.get("retry-after", "")
        delay = int(retry_after) if retry_after.isdecimal() else 1
        await asyncio.sleep(min(max(delay, 1), MAX_RETRY_DELAY))
        return MAX_BATCH_EVENTS


def _find_size_error(message: Message) -> str | None:
    if (size := len(restore_data(message.body, message.content))) <= MAX_DATA_BYTES:
        return None
    return (
        f"its body is {size:,} bytes, and a hub's limit is {MAX_DATA_BYTES:,}: "
        "send it as an attachment"
    )
