"""Opens a Sandbox's store, empties it and controls its clock."""

from sendoff.core.job import JobFilter
from sendoff.errors import ConfigurationError
from sendoff.stores.backends import StoreUrl
from sendoff.testing.store import SandboxStore

# A store that has this metadata section is used only by tests, so it is safe to empty.
MARKER_SECTION = "sandbox"


class SandboxDatabase:
    """A context manager for the store at `store_url`, emptied and with its clock frozen at `now`.

    With no `store_url`, or with memory://, the store is a new SandboxStore.
    """

    def __init__(self, store_url: StoreUrl | None, now: float) -> None:
        has_database = store_url is not None and store_url.backend != "memory"
        self.store = store_url.open_store() if store_url and has_database else SandboxStore()
        self.now = now

    def __enter__(self) -> None:
        store = self.store
        store.prepare()
        if not store.read_entries(MARKER_SECTION).entries and (
            store.list_jobs(JobFilter(limit=1)) or store.list_workers()
        ):
            raise ConfigurationError(
                f"{store.display_name} has jobs or workers, and a sandbox empties its store: "
                "give it a database that only tests use"
            )
        store.reset_for_test()
        store.write_entries(MARKER_SECTION, {"used": "true"})
        self.set_time(self.now)

    def __exit__(self, *_: object) -> None:
        self.store.set_clock(None)
        if isinstance(self.store, SandboxStore):
            self.store.detach_connections()

    def set_time(self, now: float) -> None:
        """Freeze the store's clock at the Unix timestamp `now`."""
        self.now = now
        self.store.set_clock(now)
