"""The internal state of a Django project's App: its store, its workers and its Django tasks."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, override

import django
from django.apps import apps
from django.conf import settings
from django.db import DEFAULT_DB_ALIAS
from django.tasks import Task, task_backends
from django.tasks.backends.base import BaseTaskBackend
from django.utils.module_loading import autodiscover_modules
from msgspec.structs import replace

from sendoff.app.app import App
from sendoff.app.definition import TaskDefinition
from sendoff.app.producer import Producer
from sendoff.app.state import AppState
from sendoff.bus.router import OutboxRouter
from sendoff.bus.subscriptions import store_subscriptions
from sendoff.bus.system import System
from sendoff.contrib.django.database import DjangoConnectionProvider, is_test_run
from sendoff.contrib.django.definition import DjangoDefinition
from sendoff.contrib.django.discovery import import_task
from sendoff.contrib.django.handlers import (
    reset_request_state,
    wrap_inline_handler,
    wrap_worker_handler,
)
from sendoff.contrib.django.producer import DjangoProducer, DjangoThreadCall, SandboxProducer
from sendoff.contrib.django.task import SendoffTask
from sendoff.core import validation
from sendoff.core.codec import PAYLOAD_LIMIT
from sendoff.core.validation import Duration
from sendoff.errors import ConfigurationError
from sendoff.runtime.forks import get_runtime_key
from sendoff.runtime.operations import run_operation
from sendoff.stores.backends import StoreUrl
from sendoff.stores.protocol import Store
from sendoff.worker.config import DEFAULT_GRACE, Handler, Hook, WorkerConfig
from sendoff.worker.inline import InlineWorker
from sendoff.worker.worker import Worker

SETTING_NAMES = ("DATABASE", "NAME", "BUS", "FILES", "MAX_SENDERS", "PAYLOAD_LIMIT", "HISTORY")
# Stored as the owner of the project's subscriptions.
OWNER_MODULE = "sendoff.contrib.django.project"


class DjangoAppState(AppState):
    """Takes the store from Django's settings, and enqueues on Django's connection."""

    create_step = DjangoThreadCall

    def __init__(self, app: App) -> None:
        options = dict(getattr(settings, "SENDOFF", {}))
        validation.validate_option_names(options, SETTING_NAMES)
        self.database = DjangoConnectionProvider(options.get("DATABASE", DEFAULT_DB_ALIAS))
        self._app = app
        # The producer, with the database name and the process for which it was created.
        self._cached_producer: tuple[object, DjangoProducer] | None = None
        system = System(
            options.get("NAME"),
            options.get("BUS"),
            options.get("FILES"),
            options.get("MAX_SENDERS", 1),
        )
        payload_limit = options.get("PAYLOAD_LIMIT", PAYLOAD_LIMIT)
        super().__init__("memory://", system, OWNER_MODULE, payload_limit)
        self.set_history(options.get("HISTORY", True))

    # The store

    @property
    @override
    def store_url(self) -> StoreUrl:
        return self.database.store_url

    @property
    @override
    def producer(self) -> Producer:
        return self._sandbox_producer or self.database_producer

    @property
    def database_producer(self) -> DjangoProducer:
        """The producer on Django's connection, even inside a Sandbox."""
        key = (self.database.settings["NAME"], get_runtime_key())
        if (cached := self._cached_producer) is None or cached[0] != key:
            cached = (key, DjangoProducer(self.database))
            self.declare_queues(cached[1].store)
            self._cached_producer = cached
        return cached[1]

    @property
    @override
    def is_in_use(self) -> bool:
        return True

    @override
    def configure(self, *_: object) -> None:
        raise ConfigurationError(
            "Django's settings configure this App: set DATABASES and SENDOFF there instead"
        )

    def reset_connections(self) -> None:
        """Replace this process's producer with one that has no open connections."""
        self._cached_producer = None

    @contextmanager
    @override
    def override_producer(self, producer: Producer) -> Iterator[None]:
        original, store = self._sandbox_producer, producer.store
        self._sandbox_producer = (
            producer if store.is_durable else SandboxProducer(store, self.database)
        )
        try:
            self.declare_queues(store)
            yield
        finally:
            self._sandbox_producer.close()
            self._sandbox_producer = original
            self.declare_queues(self.store)

    # Workers

    def import_task_modules(self) -> None:
        """Import each installed app's `tasks` module, after setting Django up if necessary."""
        if not apps.ready:
            django.setup()
        autodiscover_modules("tasks")

    @override
    def prepare_for_command(self) -> None:
        self.import_task_modules()
        # Under DEBUG, Django's default handler would repeat the worker's log, at its own level.
        if not settings.LOGGING and (console := logging.getHandlerByName("console")):
            logging.getLogger("django").removeHandler(console)

    @override
    def get_worker_store(self) -> Store:
        if self._sandbox_producer:
            return self._sandbox_producer.store
        if self.database.is_in_memory or (is_test_run() and self.database.is_in_transaction):
            raise ConfigurationError(
                "a worker's own connections cannot see an in-memory database or a test's "
                "transaction: run the jobs with app.drain()"
            )
        store = self.store_url.open_store()
        self.declare_queues(store)
        return store

    @override
    def create_worker(
        self,
        queues: Iterable[str] | None,
        grace: Duration,
        *,
        drain: bool,
        max_concurrency: int | None = None,
    ) -> Worker:
        config = self._build_config(
            queues, grace, drain=drain, is_inline=False, max_concurrency=max_concurrency
        )
        store = self.get_worker_store()
        # Django cannot drop a test database to which a connection is open.
        return Worker(store, config, on_thread_exit=store.close)

    @override
    def build_worker_config(
        self,
        queues: Iterable[str] | None,
        grace: Duration,
        *,
        drain: bool,
        max_concurrency: int | None = None,
    ) -> WorkerConfig:
        is_inline = self._sandbox_producer is not None
        return self._build_config(
            queues, grace, drain=drain, is_inline=is_inline, max_concurrency=max_concurrency
        )

    @override
    def list_hooks(self) -> tuple[Hook, ...]:
        return (reset_request_state, *super().list_hooks())

    def must_drain_inline(self) -> bool:
        """Whether jobs must run in the calling thread, to see what its connection sees."""
        database = self.database
        return bool(
            self._sandbox_producer
            or is_test_run()
            or database.is_in_transaction
            or database.is_in_memory
        )

    def drain_inline(self, queues: Iterable[str] | None) -> None:
        """Run the due jobs of `queues` one at a time, on the calling thread's connections."""
        config = self._build_config(queues, DEFAULT_GRACE, drain=True, is_inline=True)
        store = self.store
        store.prepare()
        if subscriptions := self.registry.list_subscriptions():
            store_subscriptions(store, subscriptions)
        with closing(InlineWorker(store, OutboxRouter(store, expects_messages=True))) as worker:
            run_operation(worker.run(config))

    def _build_config(
        self,
        queues: Iterable[str] | None,
        grace: Duration,
        *,
        drain: bool,
        is_inline: bool,
        max_concurrency: int | None = None,
    ) -> WorkerConfig:
        wrap_handler: Callable[[Handler], Handler] = (
            partial(wrap_inline_handler, self.database) if is_inline else wrap_worker_handler
        )

        def discover_handlers(names: list[str]) -> dict[str, Handler]:
            return {
                definition.name: wrap_handler(self.build_handler(definition))
                for definition in filter(None, map(self.find_definition, names))
            }

        self.import_task_modules()
        config = super().build_worker_config(
            queues, grace, drain=drain, max_concurrency=max_concurrency
        )
        handlers = {name: wrap_handler(handler) for name, handler in config.handlers.items()}
        return replace(config, handlers=handlers, discover_handlers=discover_handlers)

    # Django's tasks

    def register_task(self, task: Task[..., Any], backend: BaseTaskBackend) -> DjangoDefinition:
        """Return the definition of `task`'s function, and register it on first use."""
        existing = self.registry.definitions.get(task.module_path)
        if isinstance(existing, DjangoDefinition) and existing.function is task.func:
            return existing
        definition = DjangoDefinition(self._app, task, backend)
        if existing and not isinstance(existing, DjangoDefinition):
            raise ConfigurationError("a task of the App has this name: give that one another name=")
        self.registry.definitions.pop(definition.name, None)
        self.registry.register_task(definition)
        return definition

    def find_definition(self, name: str) -> TaskDefinition | None:
        """Return the task called `name`, importing it by that path if it is not registered."""
        # A task that was declared for another backend is not registered by its import.
        if name not in self.registry.definitions and (task := import_task(name)):
            for backend in task_backends.all():
                if backend.task_class is SendoffTask:
                    return self.register_task(task, backend)
        return self.registry.find_definition(name)

    def reload_task_options(self) -> None:
        """Register the Django tasks again, with the current OPTIONS of their backends."""
        for name, definition in list(self.registry.definitions.items()):
            if (
                isinstance(definition, DjangoDefinition)
                and definition.task.backend in task_backends.settings
                and (backend := definition.task.get_backend()).task_class is SendoffTask
            ):
                del self.registry.definitions[name]
                self.register_task(definition.task, backend)
