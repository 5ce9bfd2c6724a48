"""Uploads the attachments of one enqueue, before the jobs that refer to them are inserted."""

import secrets
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Protocol

from sendoff.attachments.source import AttachmentSource
from sendoff.attachments.storage import FileStore
from sendoff.core.attachment_reference import (
    MAX_ATTACHMENT_COUNT,
    AttachmentReferences,
    get_unsent_marker_directory,
)
from sendoff.core.job import InsertBatch, InsertResult
from sendoff.errors import AttachmentError, ConfigurationError, Error, OutcomeUnknown
from sendoff.runtime.operations import BlockingCall, Operation
from sendoff.stores.protocol import Store


class UploadTarget(Protocol):
    """An App's file store, and its directories there."""

    @property
    def files(self) -> FileStore | None: ...

    def get_attachment_prefix(self, store: Store, *, shared: bool) -> str:
        """Return the directory for `store`'s jobs, or for messages on the bus if `shared`."""


def validate_attachments(
    attachments: object, target: UploadTarget
) -> Mapping[str, AttachmentSource]:
    """Check the `attachments` option, and return a source for each name."""
    if attachments is None or attachments == {}:
        return {}
    if not isinstance(attachments, Mapping) or len(attachments) > MAX_ATTACHMENT_COUNT:
        raise ConfigurationError(
            f"attachments must map up to {MAX_ATTACHMENT_COUNT} names to contents, "
            'like {"invoice.pdf": Path("invoice.pdf")}'
        )
    if not target.files:
        raise ConfigurationError(
            'attachments require a file store: pass files="directory" or "s3://bucket" to App'
        )
    return {name: AttachmentSource(name, content) for name, content in attachments.items()}


class AttachmentUploader:
    """Uploads the files of one enqueue call, and deletes those that no inserted job refers to."""

    def __init__(self, target: UploadTarget, store: Store) -> None:
        assert target.files
        self._files = target.files
        self._get_prefix = partial(target.get_attachment_prefix, store)
        self._directories: list[str] = []
        self._uploads: dict[tuple[int, bool], AttachmentReferences] = {}

    def upload_attachments(
        self, attachments: Mapping[str, AttachmentSource], shared: bool
    ) -> Operation[AttachmentReferences]:
        """Upload `attachments` once, so that the jobs of one `using()` share their files."""
        key = (id(attachments), shared)
        if key not in self._uploads:
            self._uploads[key] = yield BlockingCall(
                partial(self._upload_files, attachments, shared)
            )
        return self._uploads[key]

    def submit_and_delete_unused(
        self, submission: Operation[list[InsertResult]], batches: list[InsertBatch]
    ) -> Operation[list[InsertResult]]:
        """Run `submission`, then delete the files of rejected, shed and duplicate `batches`."""
        try:
            results = yield from submission
        except OutcomeUnknown, AttachmentError:
            # The jobs may be stored, or `_upload_files` has already deleted the files.
            raise
        except Error:
            yield BlockingCall(partial(self._delete_unused, set()))
            raise
        used_directories = {
            batch.attributes.attachment_prefix
            for batch, result in zip(batches, results, strict=True)
            if result.ids and not result.duplicate
        }
        if not used_directories.issuperset(self._directories):
            yield BlockingCall(partial(self._delete_unused, used_directories))
        return results

    def _upload_files(
        self, attachments: Mapping[str, AttachmentSource], shared: bool
    ) -> AttachmentReferences:
        directory = f"{self._get_prefix(shared=shared)}/{secrets.token_hex(16)}"
        self._directories.append(directory)
        try:
            if shared:
                owner = self._get_prefix(shared=False).rpartition("/")[2]
                self._files.create_empty(f"{get_unsent_marker_directory(directory)}/{owner}")
            return {
                name: self._files.upload(f"{directory}/{index}", source.read_chunks())
                for index, (name, source) in enumerate(attachments.items())
            }
        except Exception:
            self._delete_unused(set())
            raise

    def _delete_unused(self, used_directories: set[str | None]) -> None:
        with suppress(AttachmentError):  # A worker's orphan scan deletes them later.
            for directory in set(self._directories) - used_directories:
                self._files.delete_prefix(directory)
