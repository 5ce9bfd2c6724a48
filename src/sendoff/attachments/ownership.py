"""Decides which attachment directories a store may delete files from.

A copy of a database has the original's rows and store id, so a directory belongs to one physical
instance of a store. Another instance cannot tell whether the original is still in use: it inherits
the directory, and deletes nothing there until an operator runs `sendoff attachments --adopt`.
"""

from hashlib import sha256

from sendoff.core.attachment_reference import LOCAL_PREFIX
from sendoff.stores.protocol import Store

# Maps each directory to the id of the instance that owns it, or to one of the next two values.
SECTION = "attachment directories"
UNKNOWN_OWNER = "unknown"
DISOWNED = "disowned"


def get_current_directory(store: Store) -> str:
    """Return the directory for new attachments, which no other instance of `store` writes to."""
    store_id = store.get_store_id()  # This comes first, since it creates a store that is missing.
    instance_hash = sha256(store.get_instance_id().encode()).hexdigest()
    return f"{LOCAL_PREFIX}/{store_id[:18]}-{instance_hash[:12]}"


def register_directories(store: Store, job_directories: list[str]) -> set[str]:
    """Record the current directory and the parents of `job_directories`. Returns those owned."""
    current_directory = get_current_directory(store)
    owners, instance_id = store.read_entries(SECTION).entries, store.get_instance_id()
    # A message from the bus can name any directory, including another store's.
    prefix = current_directory.rpartition("-")[0]
    parents = {path.rpartition("/")[0] for path in job_directories if path.startswith(prefix)}
    owned = {
        path
        for path, owner in owners.items()
        if path.startswith(prefix) and store.is_instance(owner)
    }
    owned.add(current_directory)
    updated = dict.fromkeys(parents, UNKNOWN_OWNER) | owners | dict.fromkeys(owned, instance_id)
    if changes := dict(updated.items() - owners.items()):
        store.write_entries(SECTION, changes)
    return owned


def acquire_directory(store: Store, path: str) -> bool:
    """Record this instance as the owner of `path` if it has none. Returns whether it owns it."""
    if (owner := store.read_entries(SECTION).entries.get(path)) is None:
        store.write_entries(SECTION, {path: store.get_instance_id()})
    return owner is None or store.is_instance(owner)


def list_inherited_directories(store: Store) -> list[str]:
    """Return the directories of other instances that are neither adopted nor disowned."""
    owners = store.read_entries(SECTION).entries
    return sorted(
        path for path, owner in owners.items() if owner != DISOWNED and not store.is_instance(owner)
    )


def assign_inherited_directories(store: Store, *, adopt: bool) -> list[str]:
    """Adopt or disown the inherited directories, and return them."""
    paths = list_inherited_directories(store)
    store.write_entries(
        SECTION, dict.fromkeys(paths, store.get_instance_id() if adopt else DISOWNED)
    )
    return paths
