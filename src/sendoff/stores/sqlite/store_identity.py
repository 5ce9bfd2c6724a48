"""Identifies the store in a SQLite file, and adopts a file that has replaced it."""

import logging
import os
import socket
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from sendoff.errors import Error, SchemaError
from sendoff.runtime.operations import run_operation
from sendoff.stores.sqlite import schema
from sendoff.stores.sqlite.session import LockPolicy, Session, SessionProvider

log = logging.getLogger("sendoff")

_BEST_EFFORT = LockPolicy(timeout=0.05)


def get_instance_id(path: Path) -> str:
    """Return an id of the file. Its path and the host name would differ between containers."""
    return f"{os.statvfs(path).f_fsid}:{path.stat().st_ino}"


def derive_store_id(path: Path) -> str:
    """Return the id for a store that has none.

    It is not random, since an application's open transaction may delay storing it.
    """
    origin = repr((socket.gethostname(), str(path), path.stat().st_ino))
    return sha256(origin.encode()).hexdigest()[:32]


def read_store_id(session: Session) -> str | None:
    """Return the stored id, or None if there is no id or no schema."""
    has_schema = run_operation(schema.read_version(session.adapter))
    return session.execute("get_store_id") if has_schema else None


def create_store_id(writer: SessionProvider, path: Path) -> str:
    """Derive the store's id, and store it if the write lock is available."""
    store_id = derive_store_id(path)
    with suppress(Error):
        writer.run(
            lambda session: session.execute("insert_store_id", store_id=store_id), _BEST_EFFORT
        )
    return store_id


def adopt_replacement(store_name: str, worker_ids: set[int], session: Session) -> None:
    """Check the schema of a replacement file, and deregister this process's `worker_ids` in it."""
    if (version := run_operation(schema.read_version(session.adapter))) is None:
        raise SchemaError(
            f"{store_name} was replaced by a file that holds no Sendoff store: "
            "restore the file, or create a new store with `sendoff migrate`"
        )
    version.check_compatible(store_name)
    # A backup can show these workers holding jobs that they have finished since. Deregistering
    # them releases those jobs, which would otherwise stay claimed while the workers live.
    for worker_id in list(worker_ids):
        session.execute("delete_worker", worker_id=worker_id, heartbeat_count=None)
    log.warning("%s was replaced. This process now uses the new file", store_name)
