"""Validates the content of an attachment, and reads each supported type in chunks."""

import io
import os
from collections.abc import Buffer, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from sendoff.attachments.storage import CHUNK_BYTES
from sendoff.core import validation
from sendoff.errors import AttachmentError, ConfigurationError

CONTENT_TYPE_HINT = "pass bytes, a pathlib.Path, a file opened as binary, or an iterator of bytes"


class AttachmentSource:
    """The content of one attachment, before it is uploaded."""

    def __init__(self, name: str, content: Any) -> None:
        self._name = validation.validate_name("an attachment's name", name)
        self._content = content
        self._is_consumed = False
        is_supported = isinstance(content, Buffer | os.PathLike | Iterable) or hasattr(
            content, "open"
        )
        if isinstance(content, str | io.TextIOBase) or not (is_supported or _is_open_file(content)):
            raise ConfigurationError(
                f"attachment {name!r} is a {type(content).__name__}: {CONTENT_TYPE_HINT}"
            )

    def read_chunks(self) -> Iterator[bytes]:
        """Yield the content in chunks of at most CHUNK_BYTES."""
        for part in self._read_parts():
            if not isinstance(part, Buffer):
                raise AttachmentError(
                    f"attachment {self._name!r} yielded a {type(part).__name__}: "
                    f"{CONTENT_TYPE_HINT}"
                )
            # Chunks are copies, since the caller may reuse the buffer during the upload.
            view = memoryview(part)
            view = view.cast("B") if view.nbytes and view.c_contiguous else memoryview(bytes(view))
            yield from (
                bytes(view[start : start + CHUNK_BYTES])
                for start in range(0, len(view), CHUNK_BYTES)
            )

    def _read_parts(self) -> Iterator[object]:
        content = self._content
        if isinstance(content, Buffer):
            yield content
        elif isinstance(content, os.PathLike):
            with Path(content).open("rb") as file:
                yield from _read_file(file)
        elif _is_open_file(content) or isinstance(content, Iterator):
            self._mark_consumed()
            yield from _read_file(content) if _is_open_file(content) else content
        elif hasattr(content, "open"):
            with content.open() as file:
                yield from _read_file(file)
        else:
            yield from content

    def _mark_consumed(self) -> None:
        """Raise if the stream was already read, since it would now be uploaded as empty."""
        if self._is_consumed:
            raise AttachmentError(
                f"attachment {self._name!r} is a stream that was read for an earlier enqueue: "
                "pass a Path or bytes, or call using() again with a new stream"
            )
        self._is_consumed = True


def _is_open_file(content: object) -> bool:
    # Attachment and Django's UploadedFile both have `read` and `open`. Only the latter is open.
    return hasattr(content, "read") and (hasattr(content, "closed") or not hasattr(content, "open"))


def _read_file(file: Any) -> Iterator[object]:
    return iter(partial(file.read, CHUNK_BYTES), b"")
