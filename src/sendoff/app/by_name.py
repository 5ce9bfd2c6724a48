"""Enqueues jobs and creates handles without a reference to their task."""

import logging
from collections.abc import Mapping
from functools import cached_property, partial
from math import isfinite
from time import monotonic
from typing import TYPE_CHECKING, Any, NamedTuple, override

from msgspec import json
from msgspec.structs import replace

from sendoff.app.client import Client
from sendoff.app.definition import TaskDefinition
from sendoff.app.handle import Handle
from sendoff.app.options import JobOptions, TaskOptions
from sendoff.app.state import AppState
from sendoff.app.task import Enqueuer
from sendoff.core import validation
from sendoff.core.codec import Codec, validate_untyped_payload
from sendoff.core.encoding import encode_json
from sendoff.core.job import APP_SEPARATOR, JobFilter, qualify_name
from sendoff.core.value_codec import explain_error
from sendoff.errors import ConfigurationError, InvalidJob
from sendoff.monitoring.worker_info import TASKS_SECTION, TaskInfo
from sendoff.runtime.operations import Operation
from sendoff.stores.protocol import Store

if TYPE_CHECKING:
    from sendoff.app.app import App

log = logging.getLogger("sendoff")

# A task's stored defaults are read again after this many seconds.
CACHE_TTL = 5.0
MAX_CACHED_TASKS = 1024


class CachedTask(NamedTuple):
    """An enqueuer with the defaults that `store` had, for use until `expires_at`."""

    enqueuer: Enqueuer[..., Any]
    store: Store
    expires_at: float


class _UnscopedClient(Client):
    """The client of a handle whose job may belong to another App in the store of `state`."""

    def __init__(self, state: AppState) -> None:
        self._state = state

    @override
    def _build_filter(self, *arguments: Any) -> JobFilter:
        return replace(super()._build_filter(*arguments), app=None)


class _RemoteDefinition(TaskDefinition):
    """Stands for a task whose code this process does not have."""

    def __init__(self, app: App, options: TaskOptions) -> None:
        # With `keep`, a handle reads the result if the real task stores one.
        super().__init__(app, _remote_signature, options | {"keep": 1})

    @cached_property
    @override
    def codec(self) -> Codec:
        # The inherited property would replace the stored history policy of the real task.
        return self.build_codec()


class _AnyTaskDefinition(_RemoteDefinition):
    """The definition of a handle that accepts a job of every task."""

    @override
    def resolve_task(self, name: str) -> TaskDefinition:
        return self.owner._get_app()._state.registry.find_definition(name) or self


def create_handle(app: App, job_id: int) -> Handle[Any]:
    """Return a handle of job `job_id`, whatever its task."""
    definition = _AnyTaskDefinition(app, {"name": "any task"})
    return Enqueuer[..., Any](definition).handle(job_id)


def submit_by_name(
    app: App,
    name: str,
    arguments: Mapping[str, object] | None,
    app_name: str | None,
    options: JobOptions,
) -> Operation[Handle[Any]]:
    """Store a job of the task `name`. The parameters are those of `App.enqueue_by_name`."""
    state = app._state
    try:
        # This also refuses the reserved prefix, under which messages are stored.
        name = validation.validate_queue_name("name", name)
        if app_name is not None:
            validation.validate_name("app_name", app_name)
    except ConfigurationError as error:
        raise InvalidJob(str(error)) from None
    if not options.keys().isdisjoint(("args", "kwargs")):
        raise InvalidJob(
            f"{name}: `args` and `kwargs` are not options: "
            'pass one dict by parameter name, as in enqueue_by_name(name, {"user_id": 7})'
        )
    encoded = _encode_arguments(name, {} if arguments is None else arguments)
    definition = state.registry.find_definition(name) if app_name in (None, app.name) else None
    if definition and definition.kind == "subscriber":
        raise InvalidJob(f"{name} is a subscriber: publish a message to its exchange instead")
    if definition:
        enqueuer = Enqueuer[..., Any](definition)._bind(app)
        payload = definition.codec.validate_payload(encoded)
    else:
        payload = validate_untyped_payload(encoded, state.payload_limit)
        enqueuer = yield from _get_remote_task(app, name, app_name)
    enqueuer = enqueuer.using(**options)
    handle = enqueuer._create_handle((yield from enqueuer._submit_payload(payload))[0])
    return handle if definition else replace(handle, _client=_UnscopedClient(state))


def _encode_arguments(name: str, arguments: object) -> bytes:
    if not isinstance(arguments, Mapping) or not all(isinstance(key, str) for key in arguments):
        raise InvalidJob(
            f'the arguments of {name} must be a dict by parameter name, like {{"user_id": 7}}'
        )
    try:
        encoded = encode_json(dict(arguments))
        if b"null" in encoded:
            _reject_non_finite(arguments)
    except Exception as error:
        raise InvalidJob(f"the arguments of {name} {explain_error(error)}") from None
    return encoded


def _reject_non_finite(value: object) -> None:
    if isinstance(value, float) and not isfinite(value):
        raise ValueError(f"{value} would arrive as None")
    if isinstance(value, Mapping | list | tuple | set | frozenset):
        for item in value.values() if isinstance(value, Mapping) else value:
            _reject_non_finite(item)


def _get_remote_task(app: App, name: str, app_name: str | None) -> Operation[Enqueuer[..., Any]]:
    state, key = app._state, qualify_name(name, app_name)
    cached = state.remote_tasks.get(key)
    if not cached or cached.store is not state.store or cached.expires_at < monotonic():
        task_infos = yield state.create_step(partial(_read_task_infos, state.store, name))
        enqueuer = _create_enqueuer(app, name, app_name, task_infos)
        if len(state.remote_tasks) >= MAX_CACHED_TASKS:
            state.remote_tasks.clear()
        cached = CachedTask(enqueuer, state.store, monotonic() + CACHE_TTL)
        state.remote_tasks[key] = cached
    return cached.enqueuer


def _read_task_infos(store: Store, name: str) -> dict[str, TaskInfo]:
    """Return the stored options of the task `name`, by the name of each App that declares it."""
    # Creating the schema here would wait for the lock of the caller's transaction.
    if (version := store.get_version()) is None:
        return {}
    version.check_compatible(store.display_name)
    # APP_SEPARATOR sorts before a space, and a name has no control characters.
    entries = store.read_entries(TASKS_SECTION, name, f"{name} ").entries
    return {
        key.partition(APP_SEPARATOR)[2]: json.decode(value, type=TaskInfo)
        for key, value in entries.items()
        if key.partition(APP_SEPARATOR)[0] == name
    }


def _create_enqueuer(
    app: App, name: str, app_name: str | None, task_infos: dict[str, TaskInfo]
) -> Enqueuer[..., Any]:
    if app_name is None and (app.name or "") in task_infos:
        app_name = app.name or ""
    elif app_name is None and len(task_infos) > 1:
        app_names = ", ".join(sorted(filter(None, task_infos)))
        raise InvalidJob(
            f"several Apps declare the task {name} ({app_names}): select one with app_name="
        )
    elif app_name is None:
        app_name = next(iter(task_infos), "")
    options: TaskOptions = {"name": name}
    if info := task_infos.get(app_name):
        options["queue"], options["priority"] = info.queue, info.priority
        options["idempotency_window"] = info.idempotency_window
    else:
        log.warning("no worker has declared the task %r yet: its jobs wait until one does", name)
    definition = _RemoteDefinition(app, options)
    # The option would omit `name` itself, which may be the first alias.
    definition.aliases = info.aliases if info else ()
    enqueuer = Enqueuer[..., Any](definition)
    enqueuer._attributes = replace(enqueuer._attributes, app=app_name or None)
    return enqueuer


def _remote_signature() -> Any:
    """The signature of a `_RemoteDefinition`, whose result is plain JSON."""
