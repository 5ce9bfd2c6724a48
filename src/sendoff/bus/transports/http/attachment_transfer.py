"""Copies attachments between this system's file store and the hub's.

Files are uploaded just before their message is published, and downloaded before it is
acknowledged. So neither `publish` nor a handler needs the hub, and systems share no storage.
"""

import asyncio
import secrets
from time import monotonic

from msgspec import DecodeError, Struct, json
from msgspec.structs import replace

from sendoff.attachments.storage import FileStore
from sendoff.bus.transport import PublishResult
from sendoff.bus.transports.http import streams
from sendoff.bus.transports.http.connection import HubConnection, decode_problem, is_hub_error
from sendoff.bus.transports.http.contract import MAX_ATTACHMENT_AGE
from sendoff.core.attachment_reference import AttachmentReference, AttachmentReferences
from sendoff.core.message import Message
from sendoff.errors import AttachmentError, BusError


class _DownloadLink(Struct):
    """The field that the hub adds to an attachment reference to authorize its download."""

    ticket: str = ""


class AttachmentTransfer:
    """Uploads from `files`, and downloads to `files` under `download_prefix`."""

    def __init__(
        self, connection: HubConnection, files: FileStore | None, download_prefix: str
    ) -> None:
        self._connection = connection
        self._files = files
        self._download_prefix = download_prefix
        # Consecutive messages often share their files, so the last upload is reused.
        self._uploaded_references: AttachmentReferences = {}
        self._upload_expires_at = 0.0

    async def upload_attachments(self, message: Message) -> PublishResult | None:
        """Upload the message's files. Returns the message's result if that fails, or None."""
        if not message.attachments or (
            message.attachments == self._uploaded_references
            and monotonic() < self._upload_expires_at
        ):
            return None
        files, expires_at = self._require_files(), monotonic() + MAX_ATTACHMENT_AGE / 2
        try:
            for reference in message.attachments.values():
                if error := await self._find_permanent_error(files, reference):
                    return PublishResult("impossible", error)
                if result := await self._upload_file(files, reference):
                    return result
        except AttachmentError as error:
            raise BusError(str(error)) from None
        self._uploaded_references, self._upload_expires_at = message.attachments, expires_at
        return None

    async def download_attachments(self, message: Message, links_json: str) -> None:
        """Point `message` at local copies of its files, and record each that the hub lacks.

        `links_json` is the event's `attachments` attribute.
        """
        files = self._require_files()
        directory = f"{self._download_prefix}/{secrets.token_hex(16)}"
        local_references: AttachmentReferences = {}
        try:
            links = json.decode(links_json, type=dict[str, _DownloadLink])
            for index, (name, remote) in enumerate(message.attachments.items()):
                local_references[name] = local = replace(remote, path=f"{directory}/{index}")
                if not await self._download_file(files, remote, links[name].ticket, local):
                    message.missing_attachments[name] = remote.path
                    await asyncio.to_thread(files.delete, [local.path])
        except (AttachmentError, DecodeError) as error:
            raise BusError(str(error)) from None
        message.attachments = local_references

    async def _download_file(
        self, files: FileStore, remote: AttachmentReference, ticket: str, local: AttachmentReference
    ) -> bool:
        """Return whether the hub has the file, with the size and checksum of `local`."""
        path, query = f"attachments/{remote.path}", {"ticket": ticket}
        async with self._connection.stream_request("GET", path, (404,), params=query) as response:
            if response.is_success:
                chunks = response.aiter_bytes()
                return await streams.write_chunks(files, local.path, chunks) == local
            if not is_hub_error(response):
                raise BusError("a proxy returned 404 for an attachment: forward all of /v1/")
            return False

    async def _find_permanent_error(
        self, files: FileStore, reference: AttachmentReference
    ) -> str | None:
        stat = await streams.stat_file(files, reference)
        if stat is None or stat.size != reference.size:
            return (
                f"its attachment {reference.path} is no longer in {files.display_name} with "
                f"{reference.size:,} bytes: restore the file"
            )
        # Checking the limit first avoids a large upload that the hub would refuse.
        if not (max_bytes := (await self._connection.fetch_profile()).attachment_bytes):
            return "the hub accepts no attachments: its operator must pass --files"
        if reference.size > max_bytes:
            return (
                f"an attachment is {reference.size:,} bytes, and the hub's limit is {max_bytes:,}: "
                "its operator must raise --largest-attachment"
            )
        return None

    async def _upload_file(
        self, files: FileStore, reference: AttachmentReference
    ) -> PublishResult | None:
        response = await self._connection.send_request(
            "PUT",
            f"attachments/{reference.path}",
            (413, 429),
            content=streams.read_chunks(files, reference),
            headers={"content-length": str(reference.size)},
        )
        if response.is_success:
            return None
        is_quota_full = response.status_code == 429
        return PublishResult(
            "refused" if is_quota_full else "impossible", decode_problem(response).detail
        )

    def _require_files(self) -> FileStore:
        if self._files is None:
            raise BusError(
                'a message has attachments, so it stays on the hub: pass App(files="DIRECTORY")'
            )
        return self._files
