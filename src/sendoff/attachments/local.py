"""Stores attachments in a local directory."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from sendoff.attachments.file_entry import FileEntry


class LocalFileBackend:
    """The FileBackend for the directory `root`, which is created on the first write."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self.display_name = str(root)

    def write_file(self, path: str, chunks: Iterable[bytes]) -> None:
        """Create or replace the file at `path` atomically, and flush it to disk."""
        target = self._resolve_path(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = target.with_suffix(f".{os.urandom(8).hex()}")
        try:
            with temporary_path.open("xb") as file:
                file.writelines(chunks)
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(target)
        except BaseException:
            self.delete_files([str(temporary_path)])
            raise
        # The directory entries must also survive a power failure, since the job will.
        for directory in Path(path).parents:
            descriptor = os.open(self._root / directory, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def open_file(self, path: str) -> tuple[BinaryIO, int]:
        """Return the file at `path`, opened for reading, and its size."""
        file = self._resolve_path(path).open("rb", buffering=0)
        return file, os.fstat(file.fileno()).st_size

    def list_files(self, directory: str) -> Iterator[FileEntry]:
        """Yield each file under `directory`."""
        for parent, _, names in self._resolve_path(directory).walk():
            for file in map(parent.joinpath, names):
                with suppress(FileNotFoundError):
                    path, stat = file.relative_to(self._root).as_posix(), file.lstat()
                    yield FileEntry(path, stat.st_size, stat.st_mtime)

    def delete_files(self, paths: Sequence[str]) -> None:
        """Delete the files at `paths`, and each parent directory that becomes empty."""
        for file in map(self._root.joinpath, paths):
            file.unlink(missing_ok=True)
            with suppress(OSError):  # The directory is not empty.
                file.parent.rmdir()

    def _resolve_path(self, path: str) -> Path:
        full_path = self._root / path
        if not full_path.resolve().is_relative_to(self._root):
            raise PermissionError(f"{path} is a symbolic link to a target outside that directory")
        return full_path
