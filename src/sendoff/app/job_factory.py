"""The base class of tasks and exchanges, and the functions that submit their jobs."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import repeat
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Self

from msgspec import Struct, json
from msgspec.structs import replace

from sendoff.app.client import Client
from sendoff.app.definition import TaskDefinition
from sendoff.app.handle import Handle
from sendoff.app.producer import DEFAULT_BLOCK_FOR, MAX_COMMIT_BYTES, check_commit_size
from sendoff.app.state import AppState
from sendoff.attachments.source import AttachmentSource
from sendoff.attachments.upload import AttachmentUploader, validate_attachments
from sendoff.bus.system import System
from sendoff.core import validation
from sendoff.core.attachment_reference import AttachmentReferences, JobExtras, get_attachment_prefix
from sendoff.core.debounce import validate_debounce
from sendoff.core.job import Admission, InsertBatch, InsertResult, JobAttributes
from sendoff.core.options import build_attribute_changes, validate_expiry
from sendoff.errors import ConfigurationError, InvalidJob
from sendoff.monitoring.tracing import get_active_tracer, trace_send
from sendoff.runtime.operations import Operation, Step

if TYPE_CHECKING:
    from sendoff.app.app import App
    from sendoff.app.declarations import Declarations

type BatchInserter = Callable[[list[InsertBatch]], Operation[list[InsertResult]]]

MAX_JOBS_PER_CALL = 10_000_000


class Job[Result](Struct, frozen=True):
    """A job or message that is validated and encoded, but not yet enqueued."""

    # With Result here, pyright would refuse jobs of different results in one enqueue_many.
    _factory: JobFactory[Any]
    _payload: str

    def __repr__(self) -> str:
        return f"<job of {self._factory.name}>"


class JobFactory[Result]:
    """Holds the options of a task or an exchange, and submits jobs with those options."""

    # Whether other systems read the attachments.
    _shares_files = False
    _handle_class: type[Handle[Any]] = Handle

    def __init__(
        self, owner: Declarations, name: str, attributes: JobAttributes, idempotency_window: float
    ) -> None:
        self.name = name
        self._owner = owner
        self._attributes = attributes
        # The App settings that `_attributes` reflects. None in a TaskRegistry.
        self._system: System | None = None
        self._idempotency_window = idempotency_window
        self._definition: TaskDefinition | None = None
        self._tx: object = None
        self._block_for = DEFAULT_BLOCK_FOR
        self._attachments: Mapping[str, AttachmentSource] = {}
        self._has_options = False
        if isinstance(owner, Client):
            self._apply_app_settings(owner._state)

    @property
    def _client(self) -> App:
        return self._owner._get_app()

    def _bind(self, app: App) -> Self:
        """Return this factory, or else a copy that has the current settings of `app`."""
        if self._system is app._state.system:
            return self
        factory = object.__new__(type(self))
        factory.__dict__ = self.__dict__ | {"_owner": app}
        factory._apply_app_settings(app._state)
        return factory

    def _apply_app_settings(self, state: AppState) -> None:
        self._system = state.system
        self._attributes = replace(self._attributes, app=state.system.name or None)

    def _copy_with_options(self, options: Mapping[str, Any]) -> Self:
        factory = object.__new__(type(self))
        factory.__dict__ = self.__dict__.copy()
        try:
            factory._apply_options(options)
        except ConfigurationError as error:
            raise InvalidJob(f"{self.name}: {error}") from None
        return factory

    def _apply_options(self, options: Mapping[str, Any]) -> None:
        if changes := build_attribute_changes(options):
            if changes.get("idempotency_key"):
                changes["idempotency_window"] = self._idempotency_window
            if self._definition and (changes.get("idempotency_key") or changes.get("debounce_key")):
                changes["aliases"] = self._definition.aliases
            self._attributes = attributes = replace(self._attributes, **changes)
            validate_expiry(attributes)
            validate_debounce(attributes)
        if "block_for" in options:
            self._block_for = validation.validate_duration("block_for", options["block_for"])
        if "attachments" in options:
            self._attachments = validate_attachments(
                options["attachments"], self._client._state.system
            )
        self._has_options = True
        self._tx = options.get("tx", self._tx)

    def _submit_payload(self, payload: str) -> Operation[list[InsertResult]]:
        app = self._owner._get_app()
        state = app._state
        factory = self if self._system is state.system else self._bind(app)
        batches = [InsertBatch(factory._attributes, [payload])]
        if self._attachments or get_active_tracer() or state.registry.propagator.is_active:
            return _submit_with_extras(app, [factory], batches, self._tx, self._block_for)
        submission = state.producer.submit(batches, self._tx, self._block_for)
        if state.subscription_writer is None:
            return submission
        return _store_subscriptions_first(app, self._tx, submission)

    def _create_order_check(self) -> Step | None:
        """Return a Step to run before each submission, which raises if ordering could break."""
        return None

    def _set_attachments(self, batch: InsertBatch, references: AttachmentReferences) -> None:
        context = json.encode(JobExtras(references)).decode()
        batch.attributes = replace(batch.attributes, context=context)

    def _create_handle(self, result: InsertResult) -> Handle[Result]:
        if not result.ids:
            return self._handle_class(None, "shed", self._client, self._definition)
        admission: Admission = "duplicate" if result.duplicate else "accepted"
        return self._handle_class(result.ids[0], admission, self._client, self._definition)


def submit_many[Result](
    client: App, jobs: Iterable[Job[Result]], tx: object
) -> Operation[list[Handle[Result]]]:
    """Store `jobs` in one commit, in `tx` if it is given. Returns their handles in order."""
    factories, batches = yield from _build_batches(client, jobs)
    if not batches:
        return []
    default_tx = None if tx is not None else (tx := factories[0]._tx)
    if [
        factory for factory in factories if factory._tx is not tx and factory._tx is not default_tx
    ]:
        raise InvalidJob("these jobs have different transactions: pass one tx to enqueue_many")
    block_for = min([factory._block_for for factory in factories])
    results = yield from _submit_with_extras(client, factories, batches, tx, block_for)
    handles: list[Handle[Result]] = []
    for factory, batch, result in zip(factories, batches, results, strict=True):
        admission: Admission = "duplicate" if result.duplicate else "accepted"
        definition, handle_class = factory._definition, factory._handle_class
        handles += [handle_class(job_id, admission, client, definition) for job_id in result.ids]
        if shed_count := len(batch.payloads) - len(result.ids):
            handles += repeat(handle_class(None, "shed", client, definition), shed_count)
    return handles


def submit_through(
    client: App, jobs: Iterable[Job[Any]], insert_batches: BatchInserter
) -> Operation[list[InsertResult]]:
    """Prepare `jobs` as an enqueue does, and then store them with `insert_batches`."""
    factories, batches = yield from _build_batches(client, jobs)
    if any(factory._tx is not None for factory in factories):
        raise InvalidJob("these jobs are stored in their workflow's commit: remove `tx`")
    return (yield from _submit_with_extras(client, factories, batches, None, 0, insert_batches))


def submit_payload(factory: JobFactory[Any], payload: str) -> Operation[list[InsertResult]]:
    """Store one job whose `payload` an integration has encoded, with the options of `factory`."""
    return factory._submit_payload(payload)


def bind_factory[Factory: JobFactory[Any]](factory: Factory, app: App) -> Factory:
    """Return `factory` with the settings of `app`. Raises InvalidJob if it is another App's."""
    if factory._system is not app._state.system and not factory._owner._is_included_in(app):
        raise InvalidJob(
            f"{factory.name} belongs to another App, or to a TaskRegistry that this App does not "
            "include: enqueue its jobs through that App, or call app.include_registry(registry)"
        )
    return factory._bind(app)


def _build_batches(
    client: App, jobs: Iterable[Job[Any]]
) -> Operation[tuple[list[JobFactory[Any]], list[InsertBatch]]]:
    """Validate `jobs`, and batch consecutive ones that have equal options.

    Returns the factory of each batch, and the batches.
    """
    factories: list[JobFactory[Any]] = []
    batches: list[InsertBatch] = []
    payloads: list[str] = []
    system = client._state.system
    # The factory whose next job joins the last batch without a comparison of options.
    batch_factory, byte_count = None, 0
    # `jobs` may be a generator, so the limits are checked before the next job is created.
    for job_count, job in enumerate(jobs, 1):
        try:
            factory = job._factory
        except AttributeError:
            raise InvalidJob(
                f"a {type(job).__name__} is not a job: create each one with task.job(arguments)"
            ) from None
        if factory is not batch_factory:
            batch_factory = None if factory._attributes.idempotency_key else factory
            if factory._system is not system:
                factory = bind_factory(factory, client)
            if order_check := factory._create_order_check():
                yield order_check
            attributes = factory._attributes
            if not (
                batches
                and attributes == batches[-1].attributes
                and _can_share_batch(factories[-1], factory)
            ):
                factories.append(factory)
                batches.append(InsertBatch(attributes, payloads := []))
                byte_count += len(attributes.headers or "") + len(attributes.order_key or "")
                byte_count += len(attributes.partition_key or "")
                byte_count += len(attributes.idempotency_key or "")
        payloads.append(payload := job._payload)
        byte_count += len(payload) if payload.isascii() else len(payload.encode())
        if byte_count > MAX_COMMIT_BYTES or job_count > MAX_JOBS_PER_CALL:
            check_commit_size(byte_count)
            raise InvalidJob(
                f"one call stores up to {MAX_JOBS_PER_CALL:,} jobs: enqueue them in parts"
            )
    return factories, batches


def _can_share_batch(first: JobFactory[Any], second: JobFactory[Any]) -> bool:
    """Return whether the jobs of two factories with equal attributes can be one batch."""
    return (
        not (first._attributes.idempotency_key or first._attachments or second._attachments)
        and first._tx is second._tx
        and first._block_for == second._block_for
        and first._definition is second._definition
    )


def _submit_with_extras(
    client: Client,
    factories: list[JobFactory[Any]],
    batches: list[InsertBatch],
    tx: object,
    block_for: float,
    insert_batches: BatchInserter | None = None,
) -> Operation[list[InsertResult]]:
    """Submit `batches` with attachments, context and tracing. Each batch has one of `factories`."""

    def submit() -> Operation[list[InsertResult]]:
        if (propagator := client._state.registry.propagator).is_active:
            propagator.attach_context(batches, has_bus=bool(client._state.system.open_bus))
        insert = partial(client._state.producer.submit, batches, tx, block_for)
        if insert_batches:
            insert = partial(insert_batches, batches)
        tracer = get_active_tracer()
        submission = trace_send(tracer, factories[0].name, batches, insert) if tracer else insert()
        return _store_subscriptions_first(client, tx, submission)

    def upload_and_submit() -> Operation[list[InsertResult]]:
        for factory, batch in zip(factories, batches, strict=True):
            if factory._attachments:
                references = yield from uploader.upload_attachments(
                    factory._attachments, factory._shares_files
                )
                batch.attributes = replace(
                    batch.attributes, attachment_prefix=get_attachment_prefix(references)
                )
                factory._set_attachments(batch, references)
        return (yield from submit())

    if not any(map(attrgetter("_attachments"), factories)):
        return submit()
    uploader = AttachmentUploader(client._state.system, client._state.store)
    return uploader.submit_and_delete_unused(upload_and_submit(), batches)


def _store_subscriptions_first[T](
    client: Client, tx: object, submission: Operation[T]
) -> Operation[T]:
    writer = client._state.subscription_writer
    if writer is None or writer.current_store is (store := client._state.store):
        return submission
    return writer.write_before(submission, store, tx)
