"""Limits the total size of the files that each system has stored on the hub."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from math import inf
from time import monotonic

from sendoff.attachments.storage import FileStore
from sendoff.bus.transports.http import streams
from sendoff.core.attachment_reference import BUS_PREFIX, AttachmentReference
from sendoff.core.hub_registry import HubSystem
from sendoff.hub.errors import HttpError

# An empty file also occupies storage, so it counts as one block.
MIN_FILE_BYTES = 4096
# Usage is measured periodically, because other processes add and delete files too.
MEASURE_INTERVAL = 60.0
MAX_MEASURE_TIME_FRACTION = 0.1
QUOTA_RETRY_AFTER = 60


class _Usage:
    """The bytes of one system's stored files, and those reserved by its uploads in progress."""

    def __init__(self) -> None:
        self.stored_bytes = self.reserved_bytes = 0
        self.measured_at, self.measure_duration = -inf, 0.0
        self.lock = asyncio.Lock()


class UploadQuotas:
    """Writes to `files`, within each system's quota or else `default_quota` bytes."""

    def __init__(self, files: FileStore, default_quota: int) -> None:
        self._files = files
        self._default_quota = default_quota
        self._usages = defaultdict[str, _Usage](_Usage)

    def get_quota(self, system: HubSystem) -> int:
        """Return the quota of `system`, in bytes."""
        return system.upload_quota or self._default_quota

    def get_stored_bytes(self, system: str) -> int:
        """Return the last known usage of `system`. Safe to call from any thread."""
        usage = self._usages.get(system)
        return usage.stored_bytes if usage else 0

    async def measure_usage(self, system: str, max_age: float = MEASURE_INTERVAL) -> None:
        """Sum the sizes of the files of `system`, unless that was done within `max_age` seconds."""
        usage = self._usages[system]
        async with usage.lock:
            min_interval = usage.measure_duration / MAX_MEASURE_TIME_FRACTION
            if (started_at := monotonic()) < usage.measured_at + max(max_age, min_interval):
                return
            previous_bytes = usage.stored_bytes
            measured_bytes = await asyncio.to_thread(self._sum_sizes, f"{BUS_PREFIX}/{system}")
            # The uploads that ended during the measurement stay counted.
            usage.stored_bytes += measured_bytes - previous_bytes
            usage.measured_at, usage.measure_duration = started_at, monotonic() - started_at

    async def write_file(
        self, system: HubSystem, path: str, chunks: AsyncIterator[bytes], expected_size: int
    ) -> AttachmentReference:
        """Store `chunks` at `path`, or raise `HttpError` as soon as they exceed the quota."""
        await self.measure_usage(system.name)
        usage, reserved_bytes = self._usages[system.name], 0
        # A client that repeats an upload replaces its file.
        directory = path.rpartition("/")[0]
        replaced_bytes = await asyncio.to_thread(self._sum_sizes, directory, path)

        async def reserve_bytes(size: int) -> None:
            nonlocal reserved_bytes
            if (added_bytes := size - reserved_bytes) > 0:
                await self._require_capacity(system, size, added_bytes - replaced_bytes)
                usage.reserved_bytes += added_bytes
                reserved_bytes = size

        async def meter_chunks() -> AsyncIterator[bytes]:
            size = 0
            async for chunk in chunks:
                await reserve_bytes(size := size + len(chunk))
                yield chunk

        try:
            await reserve_bytes(max(expected_size, MIN_FILE_BYTES))
            reference = await streams.write_chunks(self._files, path, meter_chunks())
            usage.stored_bytes += reserved_bytes - replaced_bytes
            return reference
        finally:
            usage.reserved_bytes -= reserved_bytes

    async def _require_capacity(self, system: HubSystem, file_size: int, added_bytes: int) -> None:
        usage, quota = self._usages[system.name], self.get_quota(system)
        remedy = "ask the hub's operator to raise --upload-quota"
        if file_size > quota:
            raise HttpError(
                413,
                f'the file exceeds the whole upload quota of system "{system.name}", which is '
                f"{quota:,} bytes: {remedy}",
            )
        if usage.stored_bytes + usage.reserved_bytes + added_bytes > quota:
            await self.measure_usage(system.name, max_age=0)
        if usage.stored_bytes + usage.reserved_bytes + added_bytes > quota:
            raise HttpError(
                429,
                f'system "{system.name}" stores {usage.stored_bytes:,} bytes of files, and this '
                f"upload would exceed its quota of {quota:,}: retry when older files have been "
                f"deleted, or {remedy}",
                retry_after=QUOTA_RETRY_AFTER,
            )

    def _sum_sizes(self, directory: str, only_path: str | None = None) -> int:
        # A name with a suffix belongs to an upload in progress, whose bytes are reserved.
        return sum(
            max(entry.size, MIN_FILE_BYTES)
            for entry in self._files.list_entries(directory)
            if entry.path.rpartition("/")[2].isdecimal() and only_path in (None, entry.path)
        )
