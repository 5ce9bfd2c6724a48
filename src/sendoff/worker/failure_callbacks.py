"""Stores each task's failure callbacks, for the workers that expire its jobs."""

from msgspec import json

from sendoff.core.failure_callbacks import CALLBACKS_SECTION
from sendoff.core.job import qualify_name
from sendoff.stores.roles import MetadataStore
from sendoff.worker.config import WorkerConfig


def store_failure_callbacks(store: MetadataStore, config: WorkerConfig, *, prunes: bool) -> None:
    """Store the callbacks that have changed. With `prunes`, also delete the removed ones."""
    entries = {
        qualify_name(task, config.app_name): json.encode(callbacks).decode() if callbacks else None
        for task, handler in config.handlers.copy().items()
        if (callbacks := handler.policy.failure_callbacks) or prunes
    }
    stored = store.read_entries(CALLBACKS_SECTION).entries if entries else {}
    if changes := {key: value for key, value in entries.items() if stored.get(key) != value}:
        store.write_entries(CALLBACKS_SECTION, changes)
