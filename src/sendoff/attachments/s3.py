"""Stores attachments in an S3 bucket.

boto3 is imported on first use, since it is optional and slow to import.
"""

import io
import os
import sys
from collections.abc import Buffer, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, override
from urllib.parse import unquote

from sendoff.attachments.file_entry import FileEntry
from sendoff.runtime.extras import require_extra
from sendoff.runtime.forks import ProcessLocal

PART_BYTES = 8 * 1024 * 1024
READ_AHEAD_BYTES = 4 * 1024 * 1024


class S3FileBackend:
    """The FileBackend for a `url` of the form s3://bucket/prefix."""

    def __init__(self, url: str) -> None:
        require_extra("S3", "files")
        self.display_name = url
        self._bucket, _, prefix = url.removeprefix("s3://").partition("/")
        self._key_prefix = f"{unquote(prefix).strip('/')}/".lstrip("/")
        # A forked child must neither use nor close its parent's connections.
        self._clients = ProcessLocal[Any]()

    def write_file(self, path: str, chunks: Iterable[bytes]) -> None:
        """Upload `chunks` as one object, with one part of PART_BYTES in memory at a time."""
        from boto3.s3.transfer import TransferConfig

        config = TransferConfig(
            multipart_threshold=PART_BYTES,
            multipart_chunksize=PART_BYTES,
            # `chunks` may run the caller's generator, which can depend on the caller's thread.
            use_threads=False,
            # The alternative, awscrt, starts threads that a forked child lacks.
            preferred_transfer_client="classic",
        )
        with _translate_errors():
            self._get_client().upload_fileobj(
                _ChunkReader(chunks), self._bucket, self._key_prefix + path, Config=config
            )

    def open_file(self, path: str) -> tuple[io.BufferedIOBase, int]:
        """Return a reader for the object at `path`, and the object's size."""
        with _translate_errors():
            reader = _ObjectReader(self._get_client(), self._bucket, self._key_prefix + path)
        return io.BufferedReader(reader, READ_AHEAD_BYTES), reader.size

    def list_files(self, directory: str) -> Iterator[FileEntry]:
        """Yield each object under `directory`."""
        prefix = self._key_prefix + f"{directory}/".lstrip("/")
        with _translate_errors():
            paginator = self._get_client().get_paginator("list_objects_v2")
            for page in paginator.paginate(Bucket=self._bucket, Prefix=prefix):
                for entry in page.get("Contents", ()):
                    path = entry["Key"].removeprefix(self._key_prefix)
                    yield FileEntry(path, entry["Size"], entry["LastModified"].timestamp())

    def delete_files(self, paths: Sequence[str]) -> None:
        """Delete the objects individually, since not every compatible server has bulk deletion."""
        with _translate_errors():
            for path in paths:
                self._get_client().delete_object(Bucket=self._bucket, Key=self._key_prefix + path)

    def _get_client(self) -> Any:
        return self._clients.get(_create_client)


class _ChunkReader:
    """A file-like view of `chunks`, whose `read` returns fewer than `size` bytes only at EOF."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = iter(chunks)
        self._buffer = bytearray()

    def read(self, size: int = sys.maxsize) -> bytes:
        while len(self._buffer) < size and (chunk := next(self._chunks, None)) is not None:
            self._buffer += chunk
        data = bytes(memoryview(self._buffer)[:size])
        del self._buffer[:size]
        return data


class _ObjectReader(io.RawIOBase):
    """Reads an object with range requests, so that a slow handler holds no connection open."""

    def __init__(self, client: Any, bucket: str, key: str) -> None:
        self._client = client
        self._address = {"Bucket": bucket, "Key": key}
        self._position = 0
        self.size: int = client.head_object(**self._address)["ContentLength"]

    @override
    def readable(self) -> bool:
        return True

    @override
    def seekable(self) -> bool:
        return True

    @override
    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    @override
    def readinto(self, buffer: Buffer, /) -> int:
        target = memoryview(buffer)
        end = min(self._position + len(target), self.size)
        if end <= self._position:
            return 0
        with _translate_errors():
            byte_range = f"bytes={self._position}-{end - 1}"
            data = self._client.get_object(**self._address, Range=byte_range)["Body"].read()
        target[: len(data)] = data
        self._position += len(data)
        return len(data)


def _create_client() -> Any:
    from boto3 import Session
    from botocore.config import Config

    config = Config(
        retries={"mode": "standard"},
        # Many compatible servers reject the optional checksums. Readers verify SHA-256 instead.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    try:
        client = Session(region_name=os.environ.get("AWS_REGION")).client("s3", config=config)
    except ValueError:
        # The original message quotes the endpoint, which may contain credentials.
        raise OSError("AWS_ENDPOINT_URL or AWS_REGION is malformed") from None
    allows_http = os.environ.get("AWS_ALLOW_HTTP", "").lower() in ("true", "1", "yes", "on")
    if not (allows_http or client.meta.endpoint_url.lower().startswith("https://")):
        raise OSError("the endpoint has no TLS: use an https:// URL, or set AWS_ALLOW_HTTP=true")
    return client


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Raise boto3's errors as OSError, as the FileBackend protocol requires."""
    from botocore.exceptions import BotoCoreError, ClientError
    from urllib3.exceptions import HTTPError

    try:
        yield
    except ClientError as error:
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        raise OSError(f"HTTP status {status}: {error}") from None
    except (BotoCoreError, HTTPError) as error:
        raise OSError(str(error)) from None
