"""Async streaming access to a `FileStore`, whose blocking calls run in threads."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import closing, suppress

from sendoff.attachments.file_entry import FileEntry
from sendoff.attachments.storage import CHUNK_BYTES, FileStore
from sendoff.core.attachment_reference import AttachmentReference

MAX_BUFFERED_CHUNKS = 4


async def stat_file(files: FileStore, reference: AttachmentReference) -> FileEntry | None:
    """Return the size and modification time of a file, or None if it does not exist."""
    entries = files.list_entries(reference.path.rpartition("/")[0])
    matches = (entry for entry in entries if entry.path == reference.path)
    return await asyncio.to_thread(next, matches, None)


async def read_chunks(files: FileStore, reference: AttachmentReference) -> AsyncIterator[bytes]:
    """Yield the content of a file in chunks."""
    file, _ = await asyncio.to_thread(files.open, reference)
    with closing(file):
        while chunk := bytes(await asyncio.to_thread(files.read, file, CHUNK_BYTES)):
            yield chunk


async def write_chunks(
    files: FileStore, path: str, chunks: AsyncIterable[bytes]
) -> AttachmentReference:
    """Store `chunks` as the file `path`. If iterating over them raises, nothing is stored."""
    loop, buffer = asyncio.get_running_loop(), asyncio.Queue[bytes | None](MAX_BUFFERED_CHUNKS)

    def get_chunk() -> bytes | None:
        return asyncio.run_coroutine_threadsafe(buffer.get(), loop).result()

    upload = loop.run_in_executor(None, files.upload, path, iter(get_chunk, None))
    upload.add_done_callback(lambda _: buffer.shutdown(immediate=True))
    try:
        with suppress(asyncio.QueueShutDown):  # The upload has failed, and raises below.
            async for chunk in chunks:
                await buffer.put(chunk)
            await buffer.put(None)
        return await upload
    finally:
        upload.cancel()
