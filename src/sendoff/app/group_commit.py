"""Group commit: the enqueues that arrive during one commit share the next commit."""

import asyncio
import queue
import threading
from collections import defaultdict, deque
from concurrent.futures import Future
from contextlib import suppress
from copy import copy
from typing import Any

from sendoff.core.admission import EnqueueResult
from sendoff.core.job import InsertBatch, InsertResult
from sendoff.errors import Error, StoreError
from sendoff.stores.protocol import Store

# For each batch of each call: the index of its merged batch, and its slice of that batch's jobs.
type BatchSlices = list[list[tuple[int, slice]]]
type CommitResult = EnqueueResult | BaseException

MAX_GROUP_BYTES = 8 * 1024 * 1024


class PendingCommit:
    """The Step that inserts one caller's `batches`, directly or as part of a group commit."""

    __slots__ = ("_group_commit", "batches", "future")
    future: Future[EnqueueResult] | asyncio.Future[EnqueueResult]

    def __init__(self, group_commit: GroupCommit, batches: list[InsertBatch]) -> None:
        self._group_commit = group_commit
        self.batches = batches

    def run(self) -> EnqueueResult:
        """Block until the batches are committed or refused."""
        if (result := self._group_commit.try_insert_in_thread(self.batches)) is not None:
            return result
        self.future = future = Future[EnqueueResult]()
        self._group_commit.add_commit(self)
        return future.result()

    async def arun(self) -> EnqueueResult:
        """Like `run`, without blocking the event loop."""
        group_commit, loop = self._group_commit, asyncio.get_running_loop()
        if not group_commit.store.is_durable:
            return group_commit.insert_batches(self.batches)
        if (result := await group_commit.try_insert_on_loop(loop, self.batches)) is not None:
            return result
        future: asyncio.Future[EnqueueResult] = loop.create_future()
        self.future = future
        group_commit.add_commit(self, loop)
        return await future


class GroupCommit:
    """Inserts an uncontended enqueue in its caller's thread, and the others in a commit thread."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._lock = threading.Lock()
        self._pending: deque[PendingCommit] = deque()
        # The writer role, which passes from a caller's thread to the commit thread.
        self._is_writing = False
        self._enqueueing_threads: set[int] = set()
        # For each event loop with an insert in progress: the commits that have arrived since.
        self._pending_by_loop: dict[asyncio.AbstractEventLoop | None, list[PendingCommit]] = {}
        # True makes the commit thread write one group, and False stops it.
        self._signals: queue.SimpleQueue[bool] | None = None

    def insert_batches(self, batches: list[InsertBatch]) -> EnqueueResult:
        """Insert `batches` in one transaction, and notify the workers."""
        if not self.store.is_prepared:
            self.store.prepare()
        result = self.store.insert_jobs(batches)
        self.store.notify_listeners()
        return result

    def try_insert_in_thread(self, batches: list[InsertBatch]) -> EnqueueResult | None:
        """Insert `batches` in this thread. Returns None if another thread is the writer."""
        if (thread_id := threading.get_ident()) in self._enqueueing_threads:
            raise Error(
                "this enqueue interrupted another enqueue in the same thread and would deadlock. "
                "In a signal handler, set a flag, and enqueue from the main code"
            )
        try:
            self._enqueueing_threads.add(thread_id)
            if not self.store.is_durable:
                return self.insert_batches(batches)
            if not self._acquire_writer_role():
                return None
            try:
                return self.insert_batches(batches)
            finally:
                self._release_writer_role()
        finally:
            self._enqueueing_threads.discard(thread_id)

    async def try_insert_on_loop(
        self, loop: asyncio.AbstractEventLoop, batches: list[InsertBatch]
    ) -> EnqueueResult | None:
        """Insert `batches` from `loop`. Returns None if the commit thread must insert them.

        This does not acquire the writer role: a sync enqueue that blocks `loop` would deadlock.
        """
        if self._is_writing or self._pending_by_loop or not self.store.is_prepared:
            return None
        self._pending_by_loop[loop] = []
        try:
            result = await self.store.insert_jobs_on_loop(batches)
        finally:
            if commits := self._pending_by_loop.pop(loop):
                self._schedule_commits(commits)
        if result is not None:
            self.store.notify_listeners()
        return result

    def add_commit(
        self, commit: PendingCommit, loop: asyncio.AbstractEventLoop | None = None
    ) -> None:
        """Add `commit` to the next group. Its future receives the result."""
        if loop in self._pending_by_loop:
            self._pending_by_loop[loop].append(commit)
        else:
            self._schedule_commits([commit])

    def close(self) -> None:
        """Stop the commit thread. A later contended enqueue starts a new one."""
        with self._lock:
            if self._signals is not None:
                self._signals.put(False)
            self._signals = None

    def _acquire_writer_role(self) -> bool:
        with self._lock:
            was_writing, self._is_writing = self._is_writing, True
        return not was_writing

    def _release_writer_role(self) -> None:
        """Release the role, or transfer it to the commit thread if commits are pending."""
        with self._lock:
            self._is_writing = bool(self._pending)
            if not self._is_writing:
                return
            try:
                self._signals = self._signals or self._start_commit_thread()
            except RuntimeError as error:
                self._is_writing = False
                commits = [self._pending.popleft() for _ in range(len(self._pending))]
                message = (
                    f"enqueue failed: cannot start the commit thread ({error}). "
                    "No jobs were stored. Increase the process thread limit"
                )
                _deliver_results(commits, [StoreError(message) for _ in commits])
            else:
                self._signals.put(True)

    def _schedule_commits(self, commits: list[PendingCommit]) -> None:
        self._pending.extend(commits)
        if self._acquire_writer_role():
            self._release_writer_role()

    def _start_commit_thread(self) -> queue.SimpleQueue[bool]:
        # The class is looked up now, since gevent may have replaced it after the import.
        signals: queue.SimpleQueue[bool] = queue.SimpleQueue()
        threading.Thread(
            target=self._run_commit_loop, name="sendoff-commit", args=[signals], daemon=True
        ).start()
        return signals

    def _run_commit_loop(self, signals: queue.SimpleQueue[bool]) -> None:
        while signals.get():
            commits, byte_count = [], 0
            while self._pending and byte_count < MAX_GROUP_BYTES:
                commits.append(commit := self._pending.popleft())
                for batch in commit.batches:
                    byte_count += sum(map(len, batch.payloads))
            results = self._insert_group(commits)
            self._release_writer_role()
            _deliver_results(commits, results)

    def _insert_group(self, commits: list[PendingCommit]) -> list[CommitResult]:
        try:
            if len(commits) == 1:
                return [self.insert_batches(commits[0].batches)]
            merged, slices = _merge_batches([commit.batches for commit in commits])
            result = self.insert_batches(merged)
        except BaseException as error:
            return [error, *(copy(error) for _ in commits[1:])]
        if isinstance(result, list):
            return [*_split_results(result, slices)]
        # A refused insert stores nothing and is fast, so bisection finds the refused commits.
        middle = len(commits) // 2
        return self._insert_group(commits[:middle]) + self._insert_group(commits[middle:])


def _merge_batches(calls: list[list[InsertBatch]]) -> tuple[list[InsertBatch], BatchSlices]:
    """Merge the consecutive batches in `calls` that have equal attributes.

    Returns the merged batches, and the slices that `_split_results` needs.
    """
    merged: list[InsertBatch] = []
    slices = []
    for batches in calls:
        call_slices = []
        for batch in batches:
            attributes = batch.attributes
            if not merged or merged[-1].attributes != attributes or attributes.idempotency_key:
                merged.append(InsertBatch(attributes, []))
            payloads = merged[-1].payloads
            start = len(payloads)
            payloads += batch.payloads
            call_slices.append((len(merged) - 1, slice(start, len(payloads))))
        slices.append(call_slices)
    return merged, slices


def _split_results(results: list[InsertResult], slices: BatchSlices) -> list[list[InsertResult]]:
    """Convert the `results` of merged batches to one result for each batch of each call."""
    return [
        [
            InsertResult(results[index].ids[job_slice], results[index].duplicate)
            for index, job_slice in call_slices
        ]
        for call_slices in slices
    ]


def _deliver_results(commits: list[PendingCommit], results: list[CommitResult]) -> None:
    results_by_loop = defaultdict(list)
    for commit, result in zip(commits, results, strict=True):
        if isinstance(future := commit.future, Future):
            _resolve_futures([(future, result)])
        else:
            results_by_loop[future.get_loop()].append((future, result))
    for loop, loop_results in results_by_loop.items():
        with suppress(RuntimeError):  # The loop is closed, so nothing awaits these futures.
            loop.call_soon_threadsafe(_resolve_futures, loop_results)


def _resolve_futures(results: list[tuple[Any, CommitResult]]) -> None:
    for future, result in results:
        if future.cancelled():
            continue
        if isinstance(result, BaseException):
            future.set_exception(result)
        else:
            future.set_result(result)
