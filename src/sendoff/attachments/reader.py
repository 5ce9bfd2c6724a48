"""Gives a handler read access to its job's attachments, and verifies their checksums."""

import asyncio
import errno
import io
from collections.abc import AsyncIterator, Buffer
from hashlib import sha256
from typing import IO, override

from sendoff.attachments.storage import CHUNK_BYTES, FileStore
from sendoff.core.attachment_reference import AttachmentReference
from sendoff.errors import AttachmentError


class Attachment:
    """A file attached to the current job or message.

    The content is fetched only when it is read. Reading it to the end verifies its checksum.
    """

    def __init__(self, name: str, reference: AttachmentReference, files: FileStore | None) -> None:
        self.name = name
        self.size = reference.size
        self.sha256 = reference.sha256
        self._reference = reference
        self._files = files

    def __repr__(self) -> str:
        return f"<attachment {self.name!r} of {self.size:,} bytes>"

    def open(self) -> IO[bytes]:
        """Return a seekable binary file with the content."""
        if self._files is None:
            raise AttachmentError(
                "this App has no files=: pass the same value as the producer's App"
            )
        return io.BufferedReader(_VerifyingReader(self._reference, self._files), CHUNK_BYTES)

    def read(self) -> bytes:
        """Return the whole content as bytes."""
        with self.open() as file:
            return file.read()

    async def aread(self) -> bytes:
        """Like `read`, without blocking the event loop."""
        return await asyncio.to_thread(self.read)

    async def achunks(self) -> AsyncIterator[bytes]:
        """Yield the content in chunks, without blocking the event loop."""
        with await asyncio.to_thread(self.open) as file:
            while chunk := await asyncio.to_thread(file.read, CHUNK_BYTES):
                yield chunk


class _VerifyingReader(io.RawIOBase):
    """Raises AttachmentError if the file's size or SHA-256 differs from `reference`."""

    def __init__(self, reference: AttachmentReference, files: FileStore) -> None:
        self._reference = reference
        self._files = files
        self._digest = sha256()
        self._position = self._hashed_size = 0
        self._file, size = files.open(reference)
        if size != reference.size:
            self.close()
            raise self._create_mismatch_error("size")

    @override
    def close(self) -> None:
        if hasattr(self, "_file") and not self.closed:
            self._file.close()
        super().close()

    @override
    def readable(self) -> bool:
        return True

    @override
    def seekable(self) -> bool:
        return True

    @override
    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        size = self._reference.size
        if (position := offset + (0, self._position, size)[whence]) < 0:
            raise OSError(errno.EINVAL, "cannot seek to before the start of an attachment")
        if position != self._position:
            self._file.seek(min(position, size))
            self._position = position
        return position

    @override
    def readinto(self, buffer: Buffer, /) -> int:
        target, reference = memoryview(buffer), self._reference
        read_size = min(len(target), CHUNK_BYTES, reference.size - self._position)
        chunk = memoryview(self._files.read(self._file, read_size) if read_size > 0 else b"")
        if read_size > 0 and not chunk:
            raise self._create_mismatch_error("size")
        if self._position <= self._hashed_size < self._position + len(chunk):
            self._digest.update(chunk[self._hashed_size - self._position :])
            self._hashed_size = self._position + len(chunk)
        if self._hashed_size == reference.size and self._digest.hexdigest() != reference.sha256:
            raise self._create_mismatch_error("checksum")
        self._position += len(chunk)
        target[: len(chunk)] = chunk
        return len(chunk)

    def _create_mismatch_error(self, property_name: str) -> AttachmentError:
        return AttachmentError(
            f"{self._reference.path} in {self._files.display_name} does not have the "
            f"{property_name} that it was attached with: restore the file, then retry the job"
        )
