"""One call of a handler, and the recording of its outcome."""

import logging
import random
from collections.abc import Awaitable, Generator
from contextlib import AbstractContextManager, AsyncExitStack, ExitStack, suppress
from contextvars import Context, ContextVar, copy_context
from inspect import isawaitable
from math import inf
from time import monotonic
from types import AsyncGeneratorType, CoroutineType, GeneratorType, TracebackType
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from sendoff.core.claim import ClaimedJob, Outcome
from sendoff.core.history import HistoryEntry
from sendoff.core.job import JobFilter
from sendoff.core.message import is_message, strip_large_body
from sendoff.core.outcome import decide_after_failure, decide_before_start
from sendoff.core.retry import Permanent, RetryIn
from sendoff.core.text import format_exception, get_first_line
from sendoff.core.workflows import decode_parent_link
from sendoff.errors import InvalidJob, JobCancelled, StoreError
from sendoff.worker.ack_buffer import Claim, PendingOutcome, log_failure
from sendoff.worker.async_hook import AsyncHook
from sendoff.worker.config import Handler
from sendoff.worker.context import current_worker
from sendoff.worker.history import build_details
from sendoff.worker.spawned_work import SpawnedWork

log = logging.getLogger("sendoff")

# Calling a function that returns one of these has not run its body.
_LAZY_TYPES = frozenset({GeneratorType, AsyncGeneratorType, CoroutineType})


class RolledBack(RetryIn):
    """The failure that is stored if the transaction of `complete(tx=...)` does not commit."""

    def __str__(self) -> str:
        return "the handler returned, but the transaction of its complete(tx=...) did not commit"


class Attempt(Struct, gc=False):
    """One attempt at a claimed job. For a batch, the first job's attempt runs the handler."""

    claim: Claim
    job: ClaimedJob
    handler: Handler
    # The attempts of the batch's other jobs.
    batch_members: tuple[Attempt, ...] = ()
    # Whether the handler has called complete(tx=...).
    is_completed: bool = False
    # Why its asyncio task was cancelled.
    cancelled_by: Literal["timeout", "shutdown", "interrupt"] | None = None
    # The monotonic time at which cancel(interrupt=True) reached it, or 0.
    interrupted_at: float = 0
    # The monotonic time after which the outcome is JobTimeout, however the handler ends.
    deadline: float = inf
    # The monotonic time at which its handler was called, or 0 if an executor did not start it.
    started_at: float = 0
    # The end time of a success with no result to encode. It saves the executor a clock read.
    finished_at: float = 0
    # The cached result of `list_secrets`.
    secrets: list[str] | None = None
    # JSON texts whose sensitive values `list_secrets` has yet to add, such as step results.
    unscanned_texts: list[str] | None = None
    spawned_work: SpawnedWork | None = None
    # Set only while the handler runs inside hooks, because it forms a cycle and GC is off.
    open_hooks: tuple[Context, list[_NonSuppressingHook]] | None = None

    @property
    def all_attempts(self) -> tuple[Attempt, ...]:
        """This attempt, followed by the other attempts of its batch."""
        return (self, *self.batch_members)

    @property
    def has_timed_out(self) -> bool:
        """Whether `deadline` has passed."""
        return monotonic() > self.deadline

    @property
    def was_stopped(self) -> bool:
        """Whether it was interrupted, was cancelled or has timed out."""
        return bool(self.cancelled_by or self.interrupted_at) or self.has_timed_out

    def create_stop_error(self) -> Exception:
        """Return the error of an attempt that was interrupted or has timed out."""
        if self.interrupted_at:
            return JobCancelled(f"job {self.job.id} was cancelled while it ran")
        return self.handler.policy.create_timeout_error()

    def call_handler(self) -> Any:
        """Call the handler inside its hooks, and return its result or awaitable."""
        current_attempt.set(self)
        handler = self.handler
        if handler.propagator:
            handler.propagator.restore_context(self.job, self.batch_members)
        if handler.hooks:
            return self._acall_in_hooks() if handler.awaits_hooks else self._call_in_hooks()
        if handler.batch_size is None:  # The hot path saves the call of `_call_codec`.
            return handler.codec.call_handler(self.job.payload)
        return self._call_codec()

    def create_context(self) -> Context:
        """Return a copy of the current context, with this job's own propagated values."""
        propagator = self.handler.propagator
        return propagator.create_context(self.job) if propagator else copy_context()

    def abort_hooks(self) -> None:
        """Raise JobTimeout in the hooks of a handler that will not return, from another thread."""
        variables, hooks = self.open_hooks or (Context(), [])
        for hook in reversed(hooks):
            error = self.create_stop_error()
            # Cleanup that is bound to the handler's thread or context fails here.
            with suppress(Exception):
                variables.run(hook.__exit__, type(error), error, None)

    def check_can_start(self, now: float) -> bool:
        """Return whether the job may start. If not, record its expiry, timeout or crash."""
        policy, held_seconds = self.handler.policy, now - self.claim.claimed_at
        if outcome := decide_before_start(self.job, policy, held_seconds, random.random()):
            self._buffer_failure(
                outcome, policy.create_timeout_error() if self.job.timed_out else None
            )
        return outcome is None

    def record_success(self, result: object, now: float = 0) -> None:
        """Record that the handler returned `result` at the monotonic time `now`."""
        if self.is_completed:
            delay = self.handler.policy.retry.delay(self.job.attempts + 1, random.random())
            self._fail_job(RolledBack(delay))
        elif result is not None and type(result) in _LAZY_TYPES:
            self._fail_job(_create_lazy_result_error(self.job.task, result))
        elif self.handler.policy.keep is None:
            if result is not None and self.job.context and not self._buffer_child_result(result):
                return
            self.claim.entries[self.job.id] = self.build_entry(now)
            self.claim.finished_ids.append(self.job.id)
            self.finished_at = now
        else:
            try:
                self._buffer_outcome(self.build_result_outcome(result))
            except InvalidJob as error:
                # The work is done, so another attempt would only repeat its side effects.
                self._fail_job(Permanent(str(error)))
        if self.batch_members:
            for member in self.batch_members:
                member.record_success(None, now)

    def build_entry(self, now: float) -> HistoryEntry:
        """Return the unmasked history entry of this attempt, which ended at the monotonic `now`."""
        job, started_at = self.job, self.started_at
        has_details = (
            job.order_key or job.headers or job.partition_key or job.attempts or job.details
        )
        return HistoryEntry(
            job.id,
            job.task,
            job.payload,
            job.created_at_microseconds,
            int((started_at - self.claim.claimed_at) * 1e6) if started_at else 0,
            int((now - started_at) * 1e6) + 1 if started_at else 0,
            build_details(job) if has_details else None,
        )

    def list_secrets(self) -> list[str]:
        """Return the sensitive values of this attempt's jobs, for masking them in other text."""
        if self.secrets is None:
            jobs = [attempt.job for attempt in self.all_attempts]
            texts = (text for job in jobs for text in (job.payload, job.headers, job.context))
            self.secrets = self.handler.history.masker.list_secrets(*texts)
        if unscanned_texts := self.unscanned_texts:
            self.unscanned_texts = None
            added = self.handler.history.masker.list_secrets(*unscanned_texts)
            self.secrets = sorted({*self.secrets, *added}, key=len, reverse=True)
        return self.secrets

    def track_secrets(self, name: str, text: str) -> None:
        """Add the sensitive values of the JSON `text`, called `name`, to `list_secrets`."""
        masker = self.handler.history.masker
        if masker.is_sensitive(name):
            text = f'{{"secret":{text}}}'
        if masker.may_have_secrets(text):
            self.unscanned_texts = self.unscanned_texts or []
            self.unscanned_texts.append(text)

    def encode_child_result(self, result: object) -> str | None:
        """Return `result` as JSON if a workflow waits for it, or else None. Raises InvalidJob."""
        if result is None or self.handler.batch_size or not decode_parent_link(self.job.context):
            return None
        return self.handler.codec.encode_result(result)

    def build_result_outcome(self, result: object) -> Outcome:
        """Return the outcome that retains the finished job with `result`."""
        handler, job = self.handler, self.job
        result_json = handler.codec.encode_result(result) if handler.stores_result else "null"
        retention = handler.policy.keep or 0
        payload = strip_large_body(job.payload) if is_message(job.payload) else None
        return Outcome(
            job.id, "done", job.attempts + 1, retention, result=result_json, payload=payload
        )

    def record_failure(self, error: BaseException) -> list[Attempt]:
        """Record that the handler raised `error`.

        For a batch, returns new attempts to run individually, so that only the faulty job fails.
        """
        if self.cancelled_by == "shutdown" or self.interrupted_at:
            for attempt in self.all_attempts:
                attempt.release_job()
            return []
        if self.batch_members and not (self.is_completed and self._may_have_committed()):
            return [Attempt(member.claim, member.job, self.handler) for member in self.all_attempts]
        if self.has_timed_out:
            # The traceback shows where the handler was waiting.
            error = self.handler.policy.create_timeout_error().with_traceback(error.__traceback__)
        if self.is_completed:
            log.warning(
                "job %d (%s) raised after complete(tx=...), and runs again only if that "
                "transaction did not commit: %s",
                self.job.id,
                self.job.task,
                get_first_line(format_exception(error, self.list_secrets())),
            )
        for attempt in self.all_attempts:
            attempt._fail_job(error)
        return []

    def release_job(self) -> None:
        """Return the job to its queue without counting an attempt."""
        if self.is_completed:
            # Its transaction may still lock the row, and only outcomes are retried on a lock.
            outcome = Outcome(self.job.id, "scheduled", self.job.attempts, holds_key=True)
            self._buffer_outcome(outcome)
        else:
            self.claim.released_ids.append(self.job.id)

    def _call_in_hooks(self) -> Any:
        with ExitStack() as stack:
            hooks = []
            for create_hook in self.handler.hooks:
                hooks.append(hook := _NonSuppressingHook(create_hook()))
                stack.enter_context(hook)
            self.open_hooks = (copy_context(), hooks)
            stack.push(self._exit_handler)
            result = self._call_codec()
            return HookedAwaitable(stack.pop_all(), result) if isawaitable(result) else result

    async def _acall_in_hooks(self) -> Any:
        async with AsyncExitStack() as stack:
            sync_hooks = []
            for create_hook in self.handler.hooks:
                if isinstance(hook := create_hook(), AsyncHook):
                    await stack.enter_async_context(hook)
                else:
                    sync_hooks.append(_NonSuppressingHook(hook))
                    stack.enter_context(sync_hooks[-1])
            self.open_hooks = (copy_context(), sync_hooks)
            stack.push(self._exit_handler)
            return await self._call_codec()

    def _exit_handler(self, _type: object, _error: object, traceback: TracebackType | None) -> None:
        self.open_hooks = None
        if self.has_timed_out or (self.interrupted_at and not self.cancelled_by):
            raise self.create_stop_error().with_traceback(traceback) from None

    def _call_codec(self) -> Any:
        if self.handler.batch_size is None:
            return self.handler.codec.call_handler(self.job.payload)
        payloads = [attempt.job.payload for attempt in self.all_attempts]
        return self.handler.codec.call_batch_handler(payloads)

    def _may_have_committed(self) -> bool:
        try:
            store = current_worker.get().store
            return not store.list_jobs(JobFilter(self.job.id, states=("running",)))
        except StoreError:
            return True

    def _buffer_child_result(self, result: object) -> bool:
        """Keep `result` for the job's workflow, if any. Returns False after failing the job."""
        try:
            if result_json := self.encode_child_result(result):
                self.claim.child_results[self.job.id] = result_json
                self.claim.add_result_bytes(len(result_json))
        except InvalidJob as error:
            self._fail_job(Permanent(str(error)))
            return False
        return True

    def _fail_job(self, error: BaseException) -> None:
        policy, secrets = self.handler.policy, self.list_secrets()
        outcome = decide_after_failure(self.job, policy, error, random.random(), secrets)
        # A log handler would print the exception itself, which may quote a secret.
        self._buffer_failure(outcome, None if secrets else error)

    def _buffer_failure(self, outcome: Outcome, error: BaseException | None) -> None:
        # Logged here, because keeping `error` until the outcome is stored would keep the handler's
        # locals alive, with any locks and transactions that they hold.
        is_logged = outcome.state == "dead" and not self.is_completed
        log_context = None
        if self.handler.propagator:
            # The running attempt's context also has the values that its handler has set.
            is_running = current_attempt.get(None) is self
            log_context = copy_context() if is_running else self.create_context()
        try:
            if is_logged:
                log_failure(outcome, self.job.task, self.claim.queue, error, log_context)
        finally:
            self._buffer_outcome(outcome, is_logged=is_logged, log_context=log_context)

    def _buffer_outcome(
        self, outcome: Outcome, *, is_logged: bool = False, log_context: Context | None = None
    ) -> None:
        self.claim.entries[self.job.id] = self.build_entry(monotonic())
        self.claim.outcomes.append(
            PendingOutcome(outcome, self.job.task, self.is_completed, is_logged, log_context)
        )
        self.claim.add_result_bytes(len(outcome.result or outcome.error or ""))


def _create_lazy_result_error(task: str, result: object) -> Permanent:
    remedy = "await it" if isinstance(result, CoroutineType) else "iterate over it"
    return Permanent(
        f"task {task} returned an object of type {type(result).__name__}, whose code has not run: "
        f"{remedy} in the handler or its decorator"
    )


class _NonSuppressingHook(NamedTuple):
    """Wraps a hook, so that catching a handler's exception does not make the job succeed."""

    hook: AbstractContextManager[object]

    def __enter__(self) -> None:
        self.hook.__enter__()

    def __exit__(self, *exc_info: Any) -> None:
        self.hook.__exit__(*exc_info)


class HookedAwaitable:
    """A handler's awaitable, and the hooks to exit when it has finished."""

    __slots__ = ("awaitable", "hooks")

    def __init__(self, hooks: ExitStack[Any], awaitable: Awaitable[Any]) -> None:
        self.hooks = hooks
        self.awaitable = awaitable

    def __await__(self) -> Generator[Any, None, Any]:
        return self._await_in_hooks().__await__()

    async def _await_in_hooks(self) -> Any:
        with self.hooks:
            return await self.awaitable


current_attempt: ContextVar[Attempt] = ContextVar("sendoff.current_attempt")
