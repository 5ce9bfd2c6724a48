"""Backs up a running hub's store and files to a directory, and restores a hub from one."""

import os
from contextlib import closing
from functools import partial
from pathlib import Path
from time import time
from types import ModuleType

from msgspec import DecodeError, Struct, json

from sendoff.attachments import ownership
from sendoff.attachments.local import LocalFileBackend
from sendoff.attachments.storage import CHUNK_BYTES, FileStore
from sendoff.core.attachment_reference import BUS_PREFIX, AttachmentReference
from sendoff.core.hub_registry import FILES_SECTION, HubToken
from sendoff.errors import AttachmentError, ConfigurationError
from sendoff.hub.admin import HubAdmin
from sendoff.stores.backends import StoreUrl

MANIFEST_NAME = "manifest.json"
DUMP_NAME = "store.dump"
FILES_NAME = "files"
# A receipt lists job ids, so one from before a restore could acknowledge a new event that reuses
# an id. A restore therefore skips more ids than the hub can have assigned since the backup.
MAX_IDS_PER_SECOND = 100_000
MAX_CLOCK_SKEW = 600


class BackupManifest(Struct):
    """Describes a backup. It is written last, so a directory without one is incomplete."""

    backend: str
    created_at: float
    file_count: int


def create_backup(url: StoreUrl, files: FileStore | None, directory: Path) -> BackupManifest:
    """Copy the store at `url` and the hub's `files` into `directory`, which must be empty."""
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    if any(directory.iterdir()):
        raise ConfigurationError(f"{directory} is not empty: pass a new directory for each backup")
    backup_files, copied_paths = FileStore(directory / FILES_NAME), set[str]()
    # The hub deletes an old file once its event is acknowledged, so old files are copied before
    # the snapshot. Those that arrive meanwhile are copied after it, hours before they are old.
    if files:
        _copy_files(files, backup_files, copied_paths)
    created_at = time()
    _get_dump_module(url).dump_store(url.target, directory / DUMP_NAME)
    with (directory / DUMP_NAME).open("rb") as dump:
        os.fsync(dump.fileno())
    if files:
        _copy_files(files, backup_files, copied_paths)
    manifest = BackupManifest(url.backend, created_at, len(copied_paths))
    LocalFileBackend(directory.resolve()).write_file(MANIFEST_NAME, [json.encode(manifest)])
    return manifest


def restore_backup(
    url: StoreUrl, files: FileStore | None, directory: Path, *, keep_tokens: bool
) -> tuple[BackupManifest, list[HubToken]]:
    """Create the store at `url` from the backup in `directory`, and copy its files to `files`.

    Returns the manifest and the backup's tokens, which are revoked unless `keep_tokens`.
    """
    manifest, backup_files = _read_manifest(directory, url), FileStore(directory / FILES_NAME)
    if (file_count := sum(1 for _ in backup_files.list_entries(BUS_PREFIX))) < manifest.file_count:
        raise ConfigurationError(
            f"{directory} has {file_count:,} of its {manifest.file_count:,} files: copy it again"
        )
    if file_count and not files:
        raise ConfigurationError("the backup has files: pass --files, as to `sendoff hub serve`")
    owns_files = False
    if files:
        existing_paths = {entry.path for entry in files.list_entries(BUS_PREFIX)}
        # Files that are already there may belong to a hub that still runs.
        owns_files = not existing_paths
        _copy_files(backup_files, files, existing_paths)
    elapsed = max(0, time() - manifest.created_at) + MAX_CLOCK_SKEW
    skipped_id_count = int(elapsed * MAX_IDS_PER_SECOND)
    _get_dump_module(url).restore_store(url.target, directory / DUMP_NAME, skipped_id_count)
    with closing(url.open_store()) as store:
        store.migrate()
        admin = HubAdmin(store)
        tokens = list(admin.registry.tokens.values())
        if not keep_tokens:
            admin.revoke_all_tokens()
        store.write_entries(FILES_SECTION, {"": files.display_name if files else None})
        if owns_files:
            store.write_entries(ownership.SECTION, {BUS_PREFIX: store.get_instance_id()})
    return manifest, tokens


def _read_manifest(directory: Path, url: StoreUrl) -> BackupManifest:
    try:
        manifest = json.decode((directory / MANIFEST_NAME).read_bytes(), type=BackupManifest)
    except FileNotFoundError, NotADirectoryError, DecodeError, UnicodeError:
        raise ConfigurationError(
            f"{directory} has no valid {MANIFEST_NAME}: pass a directory for which "
            "`sendoff hub backup` has finished"
        ) from None
    if manifest.backend != url.backend:
        raise ConfigurationError(
            f"the backup is of a {manifest.backend} store, and --url is {url.backend}: "
            "restore it to the same kind of database"
        )
    return manifest


def _copy_files(source: FileStore, target: FileStore, copied_paths: set[str]) -> None:
    """Copy the hub's files that are not in `copied_paths`, and add them to it."""
    for entry in source.list_entries(BUS_PREFIX):
        if entry.path in copied_paths:
            continue
        try:
            file, _ = source.open(AttachmentReference(entry.path, entry.size, ""))
        except ValueError:  # It is the temporary file of an upload in progress.
            continue
        except AttachmentError:
            if any(entry.path in page for page in source.list(entry.path.rpartition("/")[0])):
                raise
            continue  # The hub has deleted it since the listing.
        with closing(file):
            chunks = iter(partial(source.read, file, CHUNK_BYTES), b"")
            target.upload(entry.path, map(bytes, chunks))
        copied_paths.add(entry.path)


def _get_dump_module(url: StoreUrl) -> ModuleType:
    if url.backend == "sqlite":
        from sendoff.stores.sqlite import dump as sqlite_dump

        return sqlite_dump
    from sendoff.stores.postgres import dump as postgres_dump

    return postgres_dump
