"""Group commit for workflows: the writes that arrive during one commit share the next."""

import asyncio
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context
from copy import copy
from functools import cached_property, partial
from typing import Any

from sendoff.core.workflows import Checkpoint, WorkflowClaim, WorkflowSnapshot
from sendoff.stores.workflows import WorkflowStore
from sendoff.worker.attempt import Attempt

MAX_GROUP_BYTES = 8 * 1024 * 1024


class PendingWrite:
    """A `runtime.operations.Step` that commits a checkpoint, or the start of a workflow."""

    __slots__ = ("attempt", "committer", "error", "now", "request", "snapshot", "waiter")
    waiter: Any

    def __init__(
        self, committer: CheckpointCommitter, request: Checkpoint | WorkflowClaim, attempt: Attempt
    ) -> None:
        self.committer = committer
        self.request = request
        self.attempt = attempt
        # The store's time, once the write has been stored. It stays None if it is rejected.
        self.now: float | None = None
        self.snapshot: WorkflowSnapshot | None = None
        self.error: BaseException | None = None

    def run(self) -> None:
        self.committer.commit_write(self)
        if self.error:
            raise self.error

    async def arun(self) -> None:
        self.committer.schedule_write(self)
        try:
            await self.waiter
        except asyncio.CancelledError:
            if not self.attempt.cancelled_by:
                raise
            # The worker is stopping the workflow, which ends at its next step. Until then it
            # continues, so that the compensation of a finished step is still added.
            self.waiter = asyncio.get_running_loop().create_future()
            if self.committer.is_unfinished(self):
                await self.waiter
        if self.error:
            raise self.error


class CheckpointCommitter:
    """Commits the writes of one worker's workflows.

    A sync caller that finds no commit in progress writes for every waiting thread, and then passes
    that role to one of the threads that have arrived since. Async callers share one thread.
    """

    def __init__(self, store: WorkflowStore) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._sync_writes: list[PendingWrite] = []
        self._has_leader = False
        # Only the event loop's thread uses these two.
        self._async_writes: list[PendingWrite] = []
        self._async_group: list[PendingWrite] | None = None

    def commit_write(self, write: PendingWrite) -> None:
        """Block until `write` is stored, rejected or has an `error`."""
        write.waiter = waiter = threading.Lock()
        waiter.acquire()
        with self._lock:
            self._sync_writes.append(write)
            must_wait, self._has_leader = self._has_leader, True
        if must_wait:
            waiter.acquire()
            if write.waiter is None:
                return
        with self._lock:
            group = _pop_group(self._sync_writes)
        self._write_group(group)
        with self._lock:
            self._has_leader = bool(self._sync_writes)
            if self._has_leader:
                self._sync_writes[0].waiter.release()
        for member in group:
            waiter, member.waiter = member.waiter, None
            waiter.release()

    def schedule_write(self, write: PendingWrite) -> None:
        """Add `write` to the next async group. Its `waiter` is a future that is then resolved."""
        loop = asyncio.get_running_loop()
        write.waiter = loop.create_future()
        self._async_writes.append(write)
        if self._async_group is None:
            self._async_group = []
            # In an empty context, the thread's work is not attributed to the calling attempt.
            loop.call_soon(self._submit_async_group, loop, context=Context())

    def is_unfinished(self, write: PendingWrite) -> bool:
        """Return whether the async `write` is waiting for a commit, or is part of one."""
        return write in self._async_writes or write in (self._async_group or ())

    @cached_property
    def _executor(self) -> ThreadPoolExecutor:
        # The loop's default executor can be occupied by slow steps.
        return ThreadPoolExecutor(1, "sendoff-checkpoint")

    def _submit_async_group(self, loop: asyncio.AbstractEventLoop) -> None:
        self._async_group = group = _pop_group(self._async_writes)
        future = self._executor.submit(self._write_group, group)
        future.add_done_callback(partial(self._notify_loop, loop))

    def _notify_loop(self, loop: asyncio.AbstractEventLoop, _future: Future[None]) -> None:
        with suppress(RuntimeError):  # The loop is closed, so nothing awaits these writes.
            loop.call_soon_threadsafe(self._finish_async_group, loop)

    def _finish_async_group(self, loop: asyncio.AbstractEventLoop) -> None:
        group, self._async_group = self._async_group or [], None
        if self._async_writes:
            self._submit_async_group(loop)
        for write in group:
            if not write.waiter.done():
                write.waiter.set_result(None)

    def _write_group(self, group: list[PendingWrite]) -> None:
        starts, start_writes, checkpoints, checkpoint_writes = [], [], [], []
        for write in group:
            if isinstance(write.request, Checkpoint):
                checkpoints.append(write.request)
                checkpoint_writes.append(write)
            else:
                starts.append(write.request)
                start_writes.append(write)
        try:
            response = self._store.write_checkpoints(starts, checkpoints)
        except BaseException as error:
            for write in group:
                write.error = copy(error)
            return
        for write, snapshot in zip(start_writes, response.snapshots, strict=True):
            write.snapshot, write.now = snapshot, response.now if snapshot else None
        for write in checkpoint_writes:
            write.now = response.now
        for index in response.rejected_indexes:
            checkpoint_writes[index].now = None


def _pop_group(writes: list[PendingWrite]) -> list[PendingWrite]:
    """Remove and return the first of `writes`, up to about `MAX_GROUP_BYTES` of results."""
    byte_count = write_count = 0
    for write in writes:
        write_count += 1
        byte_count += len(getattr(write.request, "result", None) or "")
        if byte_count > MAX_GROUP_BYTES:
            break
    group = writes[:write_count]
    del writes[:write_count]
    return group
