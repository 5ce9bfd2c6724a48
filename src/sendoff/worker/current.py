"""`sendoff.current()`: a handler's access to the job that it is running."""

from collections.abc import Mapping
from contextvars import Context, ContextVar
from itertools import groupby
from time import monotonic
from types import MappingProxyType
from typing import Any, Protocol

from msgspec import json

from sendoff.attachments.reader import Attachment
from sendoff.core.attachment_reference import JobExtras
from sendoff.core.claim import AckBatch
from sendoff.core.cloudevents import HINTS_ATTRIBUTE, build_attributes, get_content_type
from sendoff.core.message import Message, decode_message, is_message
from sendoff.core.progress import MAX_COUNT, validate_count
from sendoff.errors import ClaimLost, Error
from sendoff.runtime.operations import Operation, arun_operation, run_operation
from sendoff.worker.attempt import Attempt, current_attempt
from sendoff.worker.context import current_worker
from sendoff.worker.propagation import CONTEXT_ATTRIBUTE


class CurrentJob:
    """The running job. For a batch, the attributes are those of its first job."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._context = context = current_worker.get()
        self._context, self._store, self._worker_id = context, context.store, context.worker_id
        job = attempt.job
        self.id = job.id
        self.task = job.task
        self.queue = attempt.claim.queue
        self.attempt = job.attempts + 1
        self.order_key = job.order_key
        self.partition_key = job.partition_key
        self.headers: dict[str, Any] = json.decode(job.headers or "{}")
        # Set for a subscriber. Only a message from the bus has `source` and `message_id`.
        self.exchange: str | None = None
        self.routing_key: str | None = None
        self.source: str | None = None
        self.message_id: str | None = None
        self.content_type: str | None = None
        self._message: Message | None = None
        references = json.decode(job.context or "{}", type=JobExtras).attachments
        if is_message(job.payload):
            message = decode_message(job.payload)
            self.exchange, self.routing_key = message.exchange, message.key
            self.source, self.message_id = message.source, message.id
            self.content_type, self._message = get_content_type(message), message
            self.headers, references = message.headers, message.attachments
        self.attachments = {
            name: Attachment(name, reference, context.config.files)
            for name, reference in references.items()
        }

    @property
    def attributes(self) -> dict[str, Any]:
        """The CloudEvents attributes of a subscriber's message. Empty for other jobs."""
        if self._message is None:
            return {}
        attributes = build_attributes(self._message) | {"datacontenttype": self.content_type}
        attributes.pop(HINTS_ATTRIBUTE, None)
        attributes.pop(CONTEXT_ATTRIBUTE, None)
        return attributes

    @property
    def subject(self) -> str | None:
        """The `subject` attribute of a subscriber's message, if it has one."""
        subject = self._message.attributes.get("subject") if self._message else None
        return None if subject is None else str(subject)

    @property
    def resources(self) -> Mapping[str, Any]:
        """What the App's `worker_lifespan` generators have yielded."""
        return MappingProxyType(self._context.resources)

    @property
    def item_contexts(self) -> list[Context]:
        """For each item of a batch, a context with the values that its enqueue propagated."""
        return [attempt.create_context() for attempt in self._attempt.all_attempts]

    @property
    def uid(self) -> str:
        """A UUID that is the same in every attempt, and that no other job in any store has.

        Unlike `id`, it is not reused after the store is restored from a backup.
        """
        from uuid import NAMESPACE_OID, uuid5  # Imported here to keep `import sendoff` fast.

        job = self._attempt.job
        name = f"{self._store.uid_namespace}:{job.id}:{job.created_at_microseconds}"
        return str(uuid5(NAMESPACE_OID, name))

    @property
    def is_cancelled(self) -> bool:
        """Whether `cancel(interrupt=True)` has reached this job. The handler should then return."""
        return bool(self._attempt.interrupted_at)

    @property
    def is_stopping(self) -> bool:
        """Whether the worker is shutting down. Raising `Snooze` passes the job to another."""
        return self._context.is_stopping

    @property
    def is_last_attempt(self) -> bool:
        """Whether no attempts remain, so that an exception makes the job dead."""
        attempt = self._attempt
        # The jobs of a failed batch run again individually.
        return self.attempt >= attempt.handler.policy.retry.attempts and not attempt.batch_members

    def set_progress(
        self, completed: float, total: float | None = None, message: str | None = None
    ) -> None:
        """Replace the job's progress. It never blocks: the worker stores it within a second."""
        if type(completed) is not int or not 0 <= completed <= MAX_COUNT:
            completed = validate_count("completed", completed)
        if total is not None and (type(total) is not int or not 0 <= total <= MAX_COUNT):
            total = validate_count("total", total)
        text = None if message is None else str(message)
        self._context.progress.reports[self.id] = (self._attempt, completed, total, text)

    def complete(self, *, tx: object, result: object = None) -> None:
        """Finish the job inside `tx`, so that it and the handler's rows commit together.

        Raises ClaimLost if the job is no longer this worker's. Let that roll `tx` back, like the
        JobCancelled that it raises after an interruption.
        """
        run_operation(self._complete_job(tx, result))

    async def acomplete(self, *, tx: object, result: object = None) -> None:
        """Like `complete`, on an async connection."""
        await arun_operation(self._complete_job(tx, result))

    def _complete_job(self, tx: object, result: object) -> Operation[None]:
        transaction = self._store.adapt_transaction(tx)
        # Set before `interrupted_at` is read, so that a concurrent interruption sees one of them.
        was_completed, self._attempt.is_completed = self._attempt.is_completed, True
        if self._attempt.has_timed_out or self._attempt.interrupted_at:
            self._attempt.is_completed = was_completed
            raise self._attempt.create_stop_error()
        is_retained = self._attempt.handler.policy.keep is not None
        for claim, members in groupby(self._attempt.all_attempts, lambda attempt: attempt.claim):
            attempts = list(members)
            ack_batch = AckBatch(claim.claim_token, claim.queue)
            for attempt in attempts:
                if is_retained:
                    ack_batch.outcomes.append(attempt.build_result_outcome(result))
                else:
                    ack_batch.finished_ids.append(attempt.job.id)
                    if result_json := attempt.encode_child_result(result):
                        ack_batch.child_results = {attempt.job.id: result_json}
                attempt.is_completed = True
            entries = [attempt.build_entry(monotonic()) for attempt in attempts]
            ack_batch.history = self._context.history.pack_entries(
                claim.queue, claim.store_time, entries
            )
            if not (
                yield from self._store.complete_in_transaction(
                    transaction, self._worker_id, ack_batch
                )
            ):
                raise ClaimLost(
                    f"job {attempts[0].job.id} is finished already, or is claimed by another "
                    "worker: let this error roll the transaction back"
                )


class RunningStep(Protocol):
    """The step `name` of the workflow that `attempt` runs."""

    attempt: Attempt
    name: str

    def create_current_job(self) -> CurrentJob:
        """Return the value of `current()` inside the step."""


current_step: ContextVar[RunningStep] = ContextVar("sendoff.current_step")


def current() -> CurrentJob:
    """Return the job whose handler is running in this thread or task."""
    if attempt := current_attempt.get(None):
        step = current_step.get(None)
        return (
            step.create_current_job() if step and step.attempt is attempt else CurrentJob(attempt)
        )
    raise Error("sendoff.current() works only inside a handler that a worker is running")
