"""Deletes the attachment files that no job refers to."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from time import monotonic, time
from typing import override

from sendoff.attachments import ownership
from sendoff.attachments.storage import FileStore
from sendoff.core.attachment_reference import BUS_PREFIX, UNSENT_PREFIX, get_unsent_marker_directory
from sendoff.errors import AttachmentError, StoreError
from sendoff.runtime.background_service import BackgroundService
from sendoff.stores.protocol import Store

log = logging.getLogger("sendoff")

COLLECT_INTERVAL = 0.5
ORPHAN_SCAN_INTERVAL = 3600.0
# A file is unreferenced between its upload and its job's commit, so younger files are kept.
MIN_ORPHAN_AGE = 86400.0


class AttachmentCollector(BackgroundService):
    """Deletes the files of deleted jobs, and scans for orphaned files every hour.

    `list_file_stores` returns the file stores of all Apps that use `store`.
    """

    def __init__(
        self,
        store: Store,
        files: FileStore,
        app_name: str,
        list_file_stores: Callable[[], list[FileStore]],
    ) -> None:
        self._store = store
        self._app_name = app_name
        self._list_file_stores = list_file_stores
        self._files = files
        self._next_scan_at = 0.0
        self._lock = threading.Lock()

    @override
    def run(self, stopped: threading.Event) -> None:
        while not stopped.wait(COLLECT_INTERVAL):
            with suppress(StoreError):  # The dispatcher reports outages.
                self.process_pending()

    @override
    def notify(self) -> None:
        """Do nothing, since deletion can wait for the next COLLECT_INTERVAL."""

    @override
    def process_pending(self) -> bool:
        """Delete the files of one batch of deleted jobs. Returns whether there were any."""
        with self._lock:
            try:
                job_directories = self._store.pop_unreferenced_prefixes()
                is_scan_due = monotonic() >= self._next_scan_at
                if not job_directories and not is_scan_due:
                    return False
                # Read each time, since a failover can change the instance under a worker.
                owned_directories = ownership.register_directories(self._store, job_directories)
                for job_directory in job_directories:
                    if job_directory.rpartition("/")[0] in owned_directories:
                        self._files.delete_prefix(job_directory)
                if is_scan_due:
                    self._next_scan_at = monotonic() + ORPHAN_SCAN_INTERVAL
                    for directory in owned_directories:
                        delete_orphaned_files(self._store, self._files, directory, MIN_ORPHAN_AGE)
                    self._delete_unsent_attachments(owned_directories)
                    self._unregister_empty_directories()
            except AttachmentError as error:
                log.warning("Cannot delete unused attachments. A later scan will retry: %s", error)
                return False
        return bool(job_directories)

    def _delete_unsent_attachments(self, owned_directories: set[str]) -> None:
        """Delete the files of bus messages that were rolled back or cancelled before sending."""
        cutoff = time() - MIN_ORPHAN_AGE
        owners = {directory.rpartition("/")[2] for directory in owned_directories}
        for page in self._files.list(f"{UNSENT_PREFIX}/{self._app_name}") if self._app_name else ():
            candidates = [
                f"{BUS_PREFIX}/{self._app_name}/{path.split('/')[-2]}"
                for path, written_at in page.items()
                if written_at <= cutoff and path.rpartition("/")[2] in owners
            ]
            for directory in (
                self._store.find_unreferenced_prefixes(candidates) if candidates else ()
            ):
                # The message may have been sent and deleted since the page was listed.
                if any(self._files.list(marker := get_unsent_marker_directory(directory))):
                    self._files.delete_prefix(directory)
                    self._files.delete_prefix(marker)

    def _unregister_empty_directories(self) -> None:
        for directory in ownership.list_inherited_directories(self._store):
            # BUS_PREFIX belongs to a hub on this store, which has its own file store.
            if directory != BUS_PREFIX and not any(
                any(files.list(directory)) for files in self._list_file_stores()
            ):
                self._store.write_entries(ownership.SECTION, {directory: None})


def delete_orphaned_files(store: Store, files: FileStore, directory: str, older_than: float) -> int:
    """Delete the unreferenced files in `directory` that are over `older_than` seconds old.

    Returns the number deleted.
    """
    cutoff, deleted_count = time() - older_than, 0
    for page in files.list(directory):
        old_files = {
            path: path.rpartition("/")[0]
            for path, written_at in page.items()
            if written_at <= cutoff
        }
        unreferenced = (
            set(store.find_unreferenced_prefixes(list({*old_files.values()})))
            if old_files
            else set()
        )
        paths = [path for path, job_directory in old_files.items() if job_directory in unreferenced]
        files.delete(paths)
        deleted_count += len(paths)
    return deleted_count
