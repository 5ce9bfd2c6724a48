"""FileStore, the interface to a local directory or an S3 bucket that holds attachments."""

import os
import re
from collections.abc import Buffer, Iterable, Iterator, Sequence
from contextlib import contextmanager
from hashlib import sha256
from itertools import batched
from pathlib import Path
from typing import IO, Protocol

from sendoff.attachments.file_entry import FileEntry
from sendoff.attachments.local import LocalFileBackend
from sendoff.attachments.s3 import S3FileBackend
from sendoff.core.attachment_reference import AttachmentReference
from sendoff.core.text import escape_control_characters, get_first_line
from sendoff.errors import AttachmentError, ConfigurationError

CHUNK_BYTES = 1024 * 1024
LIST_BATCH_SIZE = 1000


class Openable(Protocol):
    """An object that opens itself as a binary file, such as an Attachment."""

    def open(self) -> IO[bytes]: ...


type Content = Buffer | os.PathLike[str] | IO[bytes] | Iterable[bytes] | Openable


class StoredFile(Protocol):
    """A backend's file, opened for reading."""

    def read(self, size: int, /) -> Buffer: ...
    def seek(self, offset: int, /) -> int: ...
    def close(self) -> None: ...


class FileBackend(Protocol):
    """The operations of one kind of storage. Paths are relative, and failures are OSErrors."""

    display_name: str

    def write_file(self, path: str, chunks: Iterable[bytes]) -> None: ...
    def open_file(self, path: str) -> tuple[StoredFile, int]: ...
    def list_files(self, directory: str) -> Iterator[FileEntry]: ...
    def delete_files(self, paths: Sequence[str]) -> None: ...


class FileStore:
    """Reads and writes the files at `location`, the value of `App(files=...)`.

    The constructor does no I/O. Every method raises AttachmentError if the backend fails.
    """

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self._backend = _create_backend(location)
        self.display_name = self._backend.display_name

    def upload(self, path: str, chunks: Iterable[bytes]) -> AttachmentReference:
        """Store `chunks` atomically at `path`, and return the file's size and checksum."""
        digest, size = sha256(), 0

        def hash_chunks() -> Iterator[bytes]:
            nonlocal size
            for chunk in chunks:
                digest.update(chunk)
                size += len(chunk)
                yield chunk

        with self._translate_errors("store an attachment in"):
            self._backend.write_file(path, hash_chunks())
        return AttachmentReference(path, size, digest.hexdigest())

    def create_empty(self, path: str) -> None:
        """Create an empty marker file at `path`."""
        with self._translate_errors("store an attachment in"):
            self._backend.write_file(path, ())

    def open(self, reference: AttachmentReference) -> tuple[StoredFile, int]:
        """Return the open file and its current size, which may differ from `reference.size`."""
        with self._translate_errors(f"read {reference.path} from"):
            return self._backend.open_file(reference.path)

    def read(self, file: StoredFile, size: int) -> Buffer:
        """Read up to `size` bytes from a `file` that `open` returned."""
        with self._translate_errors("read an attachment from"):
            return file.read(size)

    def list(self, directory: str) -> Iterator[dict[str, float]]:
        """Yield the files under `directory` in pages that map paths to modification times."""
        for page in batched(self.list_entries(directory), LIST_BATCH_SIZE, strict=False):
            yield {entry.path: entry.modified_at for entry in page}

    def list_entries(self, directory: str) -> Iterator[FileEntry]:
        """Yield each file under `directory`."""
        with self._translate_errors("list"):
            yield from self._backend.list_files(directory)

    def delete(self, paths: Sequence[str]) -> None:
        """Delete the files at `paths`. Missing files are skipped, since workers race to delete."""
        with self._translate_errors("delete from"):
            self._backend.delete_files(paths)

    def delete_prefix(self, directory: str) -> None:
        """Delete every file under `directory`."""
        for page in self.list(directory):
            self.delete([*page])

    @contextmanager
    def _translate_errors(self, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            reason = escape_control_characters(get_first_line(str(error)))
            raise AttachmentError(f"cannot {action} {self.display_name}: {reason}") from None


def _create_backend(location: object) -> FileBackend:
    if isinstance(location, str) and "://" in location:
        if re.fullmatch(r"s3://[\w.-]+(/[^@?#]*)?", location):
            return S3FileBackend(location)
        location = Path.from_uri(location) if location.startswith("file:///") else None
    if not location or not isinstance(location, str | os.PathLike):
        # The value is not quoted, since it may contain credentials.
        raise ConfigurationError(
            "files= must be a directory or s3://bucket/prefix. Set the credentials and the "
            "endpoint of S3 in the AWS_ environment variables"
        )
    return LocalFileBackend(Path(location).expanduser().resolve())
