"""The internal interface of an App, for the CLI, the dashboard, the sandbox and integrations."""

import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from functools import partial
from typing import TYPE_CHECKING

from msgspec import json
from msgspec.structs import replace

from sendoff.app.options import MAX_CONCURRENCY
from sendoff.app.producer import Producer
from sendoff.app.registry import AppRegistry
from sendoff.app.store_settings import PasswordProvider, StoreSettings, create_in_use_error
from sendoff.app.subscription_writer import SubscriptionWriter
from sendoff.bus.subscriptions import Owner
from sendoff.bus.system import System
from sendoff.bus.url import BusUrl
from sendoff.core import validation
from sendoff.core.codec import PAYLOAD_LIMIT
from sendoff.core.history import DEFAULT_POLICY, DEFAULT_RETENTION, HistoryPolicy
from sendoff.core.job import qualify_name
from sendoff.core.queue import QueueConfig
from sendoff.core.validation import Duration
from sendoff.errors import ConfigurationError
from sendoff.monitoring.tracing import get_active_tracer, trace_processing
from sendoff.runtime.background_service import BackgroundService
from sendoff.runtime.forks import ProcessLocal, get_runtime_key
from sendoff.runtime.operations import BlockingCall, Step
from sendoff.stores.backends import StoreUrl
from sendoff.stores.protocol import Store
from sendoff.worker.config import Handler, Hook, WorkerConfig
from sendoff.worker.context import WorkerContext

if TYPE_CHECKING:
    from sendoff.app.by_name import CachedTask
    from sendoff.app.definition import TaskDefinition
    from sendoff.worker.worker import Worker

MIN_PAYLOAD_LIMIT = 1024
MAX_PAYLOAD_LIMIT = 64 * PAYLOAD_LIMIT


class AppState:
    """The declarations, connections and worker set-up behind an App or a Client.

    `sendoff.app.client.get_state` returns it. An integration subclasses it, overrides its public
    methods and installs it with `set_state`. `module` names the module that creates the App.
    """

    # Wraps a blocking store call in a Step, and so selects its thread for async callers.
    create_step: Callable[[Callable[[], object]], Step] = BlockingCall

    def __init__(
        self, url: str | None, system: System, module: str = "", payload_limit: int = PAYLOAD_LIMIT
    ) -> None:
        self.payload_limit = validation.validate_int(
            "payload_limit", payload_limit, MIN_PAYLOAD_LIMIT, MAX_PAYLOAD_LIMIT
        )
        self.system = system
        # The seconds for which records stay in the history, or 0 for none.
        self.history_retention = DEFAULT_RETENTION
        self.registry = AppRegistry(Owner(system.name, module))
        # None until the App has a subscriber.
        self.subscription_writer: SubscriptionWriter | None = None
        self.settings = StoreSettings(url)
        # Whether `Exchange.message` has encoded a message, whose form depends on the bus.
        self.has_prebuilt_messages = False
        self.remote_tasks: dict[str, CachedTask] = {}
        self._sandbox_producer: Producer | None = None
        self._producers = ProcessLocal[Producer](get_runtime_key)
        # A new producer loses the jobs of memory://, so only a fork replaces that one.
        self._memory_producers = ProcessLocal[Producer]()

    @property
    def store_url(self) -> StoreUrl:
        """The parsed URL of the store. Reading it counts as the App's first use."""
        return self.settings.freeze_url()

    @property
    def producer(self) -> Producer:
        """This process's producer, which owns its connections, locks and threads."""
        return self._sandbox_producer or self._producers.get(self._open_producer)

    @property
    def is_in_use(self) -> bool:
        """Whether `store` exists already, so that reading it does not freeze the settings."""
        return self.settings.is_frozen or self._sandbox_producer is not None

    @property
    def store(self) -> Store:
        """The producer's store. Reading this property does not connect or check the schema."""
        return self.producer.store

    async def acall_blocking[T](self, function: Callable[[], T]) -> T:
        """Call `function`, which uses the store, without blocking the event loop."""
        result: T = await self.create_step(function).arun()
        return result

    def get_checked_store(self) -> Store:
        """Return the store after checking its schema, without writing the App's queue settings."""
        store = self.store
        if store.pending_queue_configs or store.pending_history_policies:
            store.check_schema()
        elif not store.is_prepared:
            # Later enqueues in a caller's transaction then skip their own schema check.
            store.prepare()
        return store

    def get_display_name(self) -> str:
        """Return the store's name without credentials. This does not count as a use."""
        store = self.store if self.is_in_use else self.settings.resolve_url().open_store()
        return store.display_name

    def configure(
        self,
        url: str | None,
        bus: BusUrl | None,
        files: str | os.PathLike[str] | None,
        password_provider: PasswordProvider | None,
    ) -> None:
        """Replace the settings that are not None. The parameters are those of `App`."""
        system = self.system
        if bus is not None or files is not None:
            if self.settings.is_frozen:
                raise create_in_use_error()
            if bus is not None and self.has_prebuilt_messages:
                raise ConfigurationError(
                    "exchange.message(...) was called before configure(bus=...), and that message "
                    "would not reach the bus: configure the bus first"
                )
            # A new object, since tasks compare it by identity to detect a change.
            system, changes = copy(system), System(system.name or None, bus, files)
            system.files = changes.files or system.files
            if changes.open_bus:
                system.open_bus, system.needs_order_check = changes.open_bus, False
        self.settings.configure(url, password_provider)
        self.system = system

    @property
    def is_sandboxed(self) -> bool:
        """Whether a test's sandbox has replaced the store."""
        return self._sandbox_producer is not None

    @contextmanager
    def override_producer(self, producer: Producer) -> Iterator[None]:
        """Use `producer` and its store until the block exits, and then close it."""
        original, self._sandbox_producer = self._sandbox_producer, producer
        try:
            self.declare_queues(producer.store)
            yield
        finally:
            producer.close()
            self._sandbox_producer = original
            # A module that was first imported inside the block may have declared queues.
            if self.is_in_use:
                self.declare_queues(self.store)

    def declare_queue(self, name: str, config: QueueConfig) -> None:
        """Merge `config` into the settings that the App declares for the queue `name`."""
        self.registry.queue_configs[name] = self.registry.queue_configs.get(name, {}) | config
        if self.is_in_use:
            self.store.declare_queue(name, config)

    def set_history(self, history: Duration | bool) -> None:
        """Validate and apply the `history` parameter of `App`."""
        if isinstance(history, bool):
            self.history_retention = DEFAULT_RETENTION * history
        else:
            self.history_retention = validation.validate_duration("history", history)

    def declare_history_policy(self, task: str, policy: HistoryPolicy) -> None:
        """Store `policy` before the first job of `task`, for processes that lack its code."""
        if policy != DEFAULT_POLICY:
            entry = {qualify_name(task, self.system.name): json.encode(policy).decode()}
            self.registry.history_policies |= entry
            if self.is_in_use:
                self.store.declare_history_policies(entry)

    def declare_queues(self, store: Store) -> None:
        """Give `store` the App's queue settings and history policies, for its next `prepare`."""
        store.declare_history_policies(self.registry.history_policies)
        for name, config in self.registry.queue_configs.items():
            store.declare_queue(name, config)

    def prepare_for_command(self) -> None:
        """Run the set-up that an integration needs after the CLI has imported its App."""

    def create_worker(
        self,
        queues: Iterable[str] | None,
        grace: Duration,
        *,
        drain: bool,
        max_concurrency: int | None = None,
    ) -> Worker:
        """Return an unstarted in-process worker. The parameters are `build_worker_config`'s."""
        # Only workers need this, and it would slow `import sendoff`.
        from sendoff.worker.worker import Worker

        config = self.build_worker_config(
            queues, grace, drain=drain, max_concurrency=max_concurrency
        )
        return Worker(self.get_worker_store(), config)

    def get_worker_store(self) -> Store:
        """Return the store that a worker in this process uses."""
        return self.store

    def build_worker_config(
        self,
        queues: Iterable[str] | None,
        grace: Duration,
        *,
        drain: bool,
        max_concurrency: int | None = None,
    ) -> WorkerConfig:
        """Return the configuration of a worker for `queues`, or for every queue if that is None.

        `queues` holds names and patterns. `grace` is the shutdown timeout. With `drain`, the worker
        stops when no job is due. `max_concurrency` limits its running sync handlers.
        """
        self.registry.check_consumed_queues()
        if max_concurrency is not None:
            validation.validate_int("max_concurrency", max_concurrency, 1, MAX_CONCURRENCY)
        if queues is not None:
            names = [queues] if isinstance(queues, str) else queues
            queues = [validation.validate_queue_name("queues", name) for name in names]
            if not queues:
                raise ConfigurationError(
                    "queues is empty: pass at least one name, or omit it to serve every queue"
                )
        return WorkerConfig(
            self._build_handlers(self.registry.list_task_names()),
            dict(self.registry.concurrency),
            self.registry.schedules,
            queues,
            validation.validate_duration("grace", grace),
            drain,
            max_concurrency=max_concurrency,
            files=self.system.files,
            app_name=self.system.name,
            app_state=self,
            queue_configs=self.registry.queue_configs,
            lifespans=tuple(self.registry.lifespans),
            propagator=self.registry.propagator if self.registry.propagator.is_active else None,
            create_services=self._create_services,
            # A task can be defined after an embedded worker has started.
            discover_handlers=self._build_handlers,
        )

    def build_handler(self, definition: TaskDefinition) -> Handler:
        """Return the handler of `definition`, with this App's hooks and context propagation."""
        handler, propagator = definition.build_handler(self.list_hooks()), self.registry.propagator
        callbacks = self.registry.list_failure_callbacks(definition, handler)
        return replace(
            handler,
            policy=replace(handler.policy, failure_callbacks=callbacks),
            is_dedicated=definition.is_dedicated,
            awaits_hooks=handler.is_async and self.registry.has_async_hooks,
            propagator=propagator if propagator.is_active else None,
            separates_contexts=bool(propagator.variables) and not definition.mixes_contexts,
        )

    def list_hooks(self) -> tuple[Hook, ...]:
        """Return the context manager factories that wrap each handler call, outermost first."""
        tracer = get_active_tracer()
        return (*([partial(trace_processing, tracer)] if tracer else []), *self.registry.hooks)

    def _build_handlers(self, names: list[str]) -> dict[str, Handler]:
        return {
            name: self.build_handler(definition)
            for name in names
            if (definition := self.registry.find_definition(name))
        }

    def _create_services(self, context: WorkerContext) -> list[BackgroundService]:
        from sendoff.monitoring.reporter import MetricsReporter

        reporter = MetricsReporter(context, self.system.name)
        config = context.config
        # A dedicated process's handler may hold the GIL, and would then stall these services.
        if not config.runs_ordinary or (config.is_dedicated and not config.drain):
            return [reporter]
        services = self.system.create_services(
            self.registry.list_subscriptions(),
            {name: exchange._declares for name, exchange in self.registry.exchanges.items()},
            context.store,
            context.worker_id,
            self.history_retention,
        )
        return [*services, reporter]

    def _open_producer(self) -> Producer:
        if self.store_url.backend == "memory":
            return self._memory_producers.get(self._create_producer)
        return self._create_producer()

    def _create_producer(self) -> Producer:
        producer = Producer(self.store_url.open_store())
        weakref.finalize(self, _close_producer, producer, os.getpid())
        self.declare_queues(producer.store)
        return producer


_inherited_producers: list[Producer] = []


def _close_producer(producer: Producer, process_id: int) -> None:
    if process_id == os.getpid():
        producer.close()
    else:
        # Closing or collecting a parent's connections would close them for the parent too.
        _inherited_producers.append(producer)
