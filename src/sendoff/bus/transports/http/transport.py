"""The hub transport. Routes are in the hub's registry, so the transport ignores bindings."""

import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import override

from sendoff.attachments.storage import FileStore
from sendoff.bus.hosts import HostRotation
from sendoff.bus.transport import Consumer, Publisher, Transport
from sendoff.bus.transports.http.attachment_transfer import AttachmentTransfer
from sendoff.bus.transports.http.connection import connect, decode_response
from sendoff.bus.transports.http.consumer import HubConsumer
from sendoff.bus.transports.http.contract import TraceResponse
from sendoff.bus.transports.http.publisher import HubPublisher
from sendoff.core.routing import Binding


class HubTransport(Transport):
    """Connects `system` to a hub at one of `urls`. It downloads files under `download_prefix`."""

    def __init__(
        self,
        urls: Sequence[str],
        token: str,
        system: str,
        files: FileStore | None,
        download_prefix: str,
    ) -> None:
        hosts = HostRotation({url: url for url in urls})
        self.display_name = hosts.display_name
        self.system = system
        self._connect = partial(hosts.connect, partial(connect, token=token, system=system))
        self._files = files
        self._download_prefix = download_prefix
        # After a lost response, the same name receives its batch again before the lease expires.
        self._consumer_name = secrets.token_hex(8)

    @override
    @asynccontextmanager
    async def open_publisher(self) -> AsyncIterator[Publisher]:
        async with self._connect() as connection:
            attachments = AttachmentTransfer(connection, self._files, self._download_prefix)
            yield HubPublisher(connection, attachments)

    @override
    @asynccontextmanager
    async def open_consumer(
        self, bindings: Sequence[Binding], window: int
    ) -> AsyncIterator[Consumer]:
        async with self._connect() as connection:
            attachments = AttachmentTransfer(connection, self._files, self._download_prefix)
            consumer = HubConsumer(connection, attachments, self._consumer_name, window)
            try:
                yield consumer
            finally:
                await consumer.close()

    @override
    async def trace_events(self, id_or_key: str, sent_ids: list[str]) -> TraceResponse:
        async with self._connect() as connection:
            body = {"key": id_or_key, "ids": sent_ids}
            response = await connection.send_request("POST", "trace", json=body)
            return decode_response(response, TraceResponse)

    @override
    async def unbind(self, bindings: Sequence[Binding]) -> None:
        """Do nothing, because a hub stores no bindings."""
