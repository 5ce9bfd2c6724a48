"""Async access to the hub's store, with a thread pool and a cached registry."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import monotonic

from sendoff.core.hub_registry import (
    CHANGE_MARKER_SECTION,
    REGISTRY_SECTION,
    HubRegistry,
    HubSystem,
)
from sendoff.hub.errors import HttpError
from sendoff.stores.protocol import Store

THREAD_COUNT = 6
# A command can crash after it changes the registry and before it updates the change marker.
REGISTRY_RELOAD_INTERVAL = 5.0


class AsyncStore:
    """Runs calls to `store` in a thread pool, and caches the registry in `registry`."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.registry = HubRegistry(store.read_entries(REGISTRY_SECTION))
        self._executor = ThreadPoolExecutor(THREAD_COUNT, "sendoff-hub")
        self._refresh_batcher = CallBatcher[None](self, lambda _: self.refresh_registry())
        self._refresh_lock = threading.Lock()
        self._marker_revision, self._reload_at = -1, 0.0

    async def run_in_thread[*Arguments, T](
        self, function: Callable[[*Arguments], T], *arguments: *Arguments
    ) -> T:
        """Call `function` in the store's thread pool, and return its result."""
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._executor, function, *arguments)

    async def fetch_registry(self) -> HubRegistry:
        """Return the registry, with every change that completed before this call."""
        await self._refresh_batcher.submit(None)
        return self.registry

    async def authenticate_token(self, token: str) -> HubSystem:
        """Return the system that owns `token`, or raise a 401 error."""
        if system := (await self.fetch_registry()).find_token_owner(token):
            return system
        raise HttpError(401, "the token is unknown, revoked or expired: ask the hub's operator")

    def refresh_registry(self, *, force: bool = False) -> None:
        """Reload `registry` if the change marker has a new revision, or if `force`. Blocks."""
        with self._refresh_lock:
            marker = self.store.read_entries(CHANGE_MARKER_SECTION)
            if force or marker.revision != self._marker_revision or monotonic() >= self._reload_at:
                section = self.store.read_entries(REGISTRY_SECTION)
                if self.registry.expected_revision != (REGISTRY_SECTION, section.revision):
                    self.registry = HubRegistry(section)
                self._marker_revision = marker.revision
                self._reload_at = monotonic() + REGISTRY_RELOAD_INTERVAL
            self.registry.now = marker.now

    def close(self) -> None:
        """Shut down the thread pool. The store stays open."""
        self._executor.shutdown(wait=False, cancel_futures=True)


class CallBatcher[Item]:
    """Calls `process_batch` in a thread, on all items submitted since its previous call began."""

    def __init__(self, database: AsyncStore, process_batch: Callable[[list[Item]], None]) -> None:
        self._database = database
        self._process_batch = process_batch
        self._lock = asyncio.Lock()
        self._next_batch: tuple[list[Item], asyncio.Task[None]] | None = None

    async def submit(self, item: Item) -> None:
        """Add `item` to the next batch, and wait until that batch has been processed."""
        if self._next_batch is None:
            self._next_batch = ([], asyncio.create_task(self._run_batch()))
        items, task = self._next_batch
        items.append(item)
        await asyncio.shield(task)

    async def _run_batch(self) -> None:
        async with self._lock:
            assert self._next_batch
            (items, _), self._next_batch = self._next_batch, None
            await self._database.run_in_thread(self._process_batch, items)
