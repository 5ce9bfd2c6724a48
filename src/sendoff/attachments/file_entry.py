"""An entry in the listing of a file backend."""

from typing import NamedTuple


class FileEntry(NamedTuple):
    """A stored file's relative path, its size in bytes, and its modification time."""

    path: str
    size: int
    modified_at: float
