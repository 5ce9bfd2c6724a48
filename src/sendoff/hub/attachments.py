"""Stores and serves the hub's attachments. A system can write only under its own prefix."""

import asyncio
import hmac
import secrets
from collections import defaultdict
from collections.abc import AsyncIterator
from time import time

from sendoff.attachments.collector import delete_orphaned_files
from sendoff.attachments.ownership import acquire_directory
from sendoff.attachments.storage import FileStore
from sendoff.bus.transports.http import streams
from sendoff.bus.transports.http.contract import MAX_ATTACHMENT_AGE
from sendoff.core.attachment_reference import BUS_PREFIX, AttachmentReference, get_attachment_prefix
from sendoff.core.hub_registry import FILES_SECTION, HubSystem, is_attachment_owner
from sendoff.hub.errors import HttpError
from sendoff.hub.events import HubEvent
from sendoff.hub.upload_quotas import UploadQuotas
from sendoff.stores.protocol import Store

# The extra hour prevents a file's deletion between an event's validation and its commit.
MIN_FILE_RETENTION = MAX_ATTACHMENT_AGE + 3600
# Each upload occupies a thread, so one system must not be able to exhaust the pool.
MAX_UPLOADS_PER_SYSTEM = 4
# The default upload quota, as a number of files of the maximum size.
DEFAULT_QUOTA_FILE_COUNT = 10


class AttachmentService:
    """Uploads, downloads and deletes files of up to `max_bytes`. Without `files`, refuses all.

    `default_quota` limits the stored bytes of each system that has no quota of its own.
    """

    def __init__(
        self, files: FileStore | None, max_bytes: int, default_quota: int | None = None
    ) -> None:
        default_quota = default_quota or DEFAULT_QUOTA_FILE_COUNT * max_bytes
        self.quotas = UploadQuotas(files, default_quota) if files else None
        self.max_bytes = max_bytes if files else 0
        self._files = files
        self._upload_semaphores = defaultdict[str, asyncio.Semaphore](
            lambda: asyncio.Semaphore(MAX_UPLOADS_PER_SYSTEM)
        )

    async def save_file(
        self, sender: HubSystem, path: str, chunks: AsyncIterator[bytes], expected_size: int = 0
    ) -> AttachmentReference:
        """Store `chunks` at `path`, which must be under the prefix of `sender`."""
        if not is_attachment_owner(sender.name, _parse_path(path).path):
            raise HttpError(
                403, f'system "{sender.name}" may upload only under {BUS_PREFIX}/{sender.name}/'
            )
        if not self.quotas:
            raise _build_no_files_error()
        async with self._upload_semaphores[sender.name]:
            return await self.quotas.write_file(sender, path, chunks, expected_size)

    async def delete_directory(self, directory: str) -> None:
        """Delete the files of an upload that has failed."""
        await asyncio.to_thread(self._require_files().delete_prefix, directory)

    async def open_file(
        self, caller: HubSystem, path: str, ticket: str
    ) -> tuple[int, AsyncIterator[bytes]]:
        """Return a file's size and content, if `caller` uploaded it or has a valid `ticket`."""
        reference = _parse_path(path)
        has_ticket = hmac.compare_digest(ticket.encode(), caller.sign_path(path).encode())
        may_read = has_ticket or is_attachment_owner(caller.name, path)
        if may_read and (stat := await streams.stat_file(self._require_files(), reference)):
            return stat.size, streams.read_chunks(self._require_files(), reference)
        # A forbidden file also gives 404, so that the response does not reveal that it exists.
        raise HttpError(404, f'there is no such attachment for system "{caller.name}"')

    async def validate_references(self, sender: HubSystem, events: list[HubEvent]) -> None:
        """Raise unless `sender` recently uploaded each event's attachments to one directory."""
        valid_references: set[AttachmentReference] = set()
        for index, event in enumerate(events):
            attachments = event.message.attachments
            for name, reference in attachments.items():
                if reference.path.rpartition("/")[0] != get_attachment_prefix(attachments):
                    status, reason = 400, "is not in the same directory as the event's other files"
                elif not is_attachment_owner(sender.name, reference.path):
                    status, reason = 403, f'was not uploaded by system "{sender.name}"'
                elif reference in valid_references or await self._is_recent_upload(reference):
                    valid_references.add(reference)
                    continue
                else:
                    hours = MAX_ATTACHMENT_AGE / 3600
                    status = 409
                    reason = f"was not uploaded, at that size, in the last {hours:g} hours"
                raise HttpError(status, f"attachment {name!r} {reason}", position=index)

    def record_location(self, store: Store) -> None:
        """Store the location of the files, so that a backup finds them."""
        if self._files:
            store.write_entries(FILES_SECTION, {"": self._files.display_name})

    def collect_garbage(self, store: Store, *, deletes_files: bool) -> None:
        """With `deletes_files`, delete the old files that no event in `store` refers to."""
        # The store accumulates released prefixes until they are popped.
        while store.pop_unreferenced_prefixes():
            pass
        if self._files and deletes_files and acquire_directory(store, BUS_PREFIX):
            delete_orphaned_files(store, self._files, BUS_PREFIX, MIN_FILE_RETENTION)

    async def _is_recent_upload(self, reference: AttachmentReference) -> bool:
        stat = await streams.stat_file(self._require_files(), reference)
        return bool(
            stat and stat.size == reference.size and time() - stat.modified_at < MAX_ATTACHMENT_AGE
        )

    def _require_files(self) -> FileStore:
        if self._files is None:
            raise _build_no_files_error()
        return self._files


def create_upload_directory(sender: HubSystem) -> str:
    """Return the path of a new directory for the files of one event of `sender`."""
    return f"{BUS_PREFIX}/{sender.name}/{secrets.token_hex(16)}"


def _build_no_files_error() -> HttpError:
    return HttpError(403, "this hub accepts no attachments: its operator must pass --files")


def _parse_path(path: str) -> AttachmentReference:
    try:
        return AttachmentReference(path, 0, "")
    except ValueError as error:
        raise HttpError(404, str(error)) from None
