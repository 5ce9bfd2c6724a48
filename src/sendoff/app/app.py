"""The App class, which connects an application's declarations to one store."""

import sys
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, timedelta, tzinfo
from os import PathLike
from typing import Any, Unpack, override

from msgspec.structs import replace

from sendoff.app import embedded
from sendoff.app.by_name import create_handle, submit_by_name
from sendoff.app.client import Client
from sendoff.app.declarations import Declaration, Declarations
from sendoff.app.definition import TaskDefinition
from sendoff.app.handle import Handle
from sendoff.app.job_factory import Job, submit_many
from sendoff.app.naming import resolve_module_name
from sendoff.app.options import JobOptions, TaskOptions
from sendoff.app.schedule_options import ScheduleOptions
from sendoff.app.state import AppState
from sendoff.app.store_settings import PasswordProvider
from sendoff.app.subscription_writer import SubscriptionWriter
from sendoff.app.task_registry import TaskRegistry
from sendoff.bus.subscriptions import plan_update
from sendoff.bus.system import System
from sendoff.bus.url import BusUrl
from sendoff.core import validation
from sendoff.core.codec import PAYLOAD_LIMIT
from sendoff.core.job import JobFilter
from sendoff.core.message import Subscription
from sendoff.core.recurrence import MissedRunPolicy
from sendoff.core.routing import Binding
from sendoff.core.schedules import OverlapPolicy
from sendoff.core.validation import Duration
from sendoff.errors import ConfigurationError
from sendoff.runtime.operations import arun_operation, run_operation
from sendoff.worker.config import (
    DEFAULT_GRACE,
)


class App(Client, Declarations):
    """An application's tasks, queues, exchanges and schedules, and its connection to a store.

    Without `url`, the store is at $SENDOFF_URL, or else in the file sendoff.db. `history` is how
    long the records of finished jobs stay: True is 24 hours, and False keeps none.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        name: str | None = None,
        bus: BusUrl | None = None,
        files: str | PathLike[str] | None = None,
        max_senders: int = 1,
        payload_limit: int = PAYLOAD_LIMIT,
        history: Duration | bool = True,
        password_provider: PasswordProvider | None = None,
    ) -> None:
        module = resolve_module_name(sys._getframe(1).f_globals.get("__name__", ""))
        self._state = AppState(url, System(name, bus, files, max_senders), module, payload_limit)
        self._state.set_history(history)
        self._state.settings.configure(None, password_provider)

    @property
    def name(self) -> str | None:
        """The App's `name` argument."""
        return self._state.system.name or None

    def __repr__(self) -> str:
        return f"<App on {self._state.get_display_name()}>"

    def configure(
        self,
        *,
        url: str | None = None,
        bus: BusUrl | None = None,
        files: str | PathLike[str] | None = None,
        password_provider: PasswordProvider | None = None,
    ) -> None:
        """Set parameters of the constructor later, before the App first uses its store."""
        self._state.configure(url, bus, files, password_provider)

    def include_registry(self, registry: TaskRegistry) -> None:
        """Add the declarations of `registry`, including those that it receives later."""
        if not isinstance(registry, TaskRegistry):
            raise ConfigurationError(
                f"{registry!r} is not a TaskRegistry: create one with sendoff.TaskRegistry()"
            )
        registry._add_app(self)

    def prune(self) -> list[Subscription]:
        """Remove this App's stored subscriptions that its code no longer has, and return them."""
        registry = self._state.registry
        return self._state.system.prune(
            registry.owner, registry.list_subscriptions(), self._get_store()
        )

    def purge_files(self, older_than: Duration) -> int:
        """Delete this App's unreferenced files older than `older_than`. Returns their number."""
        return self._state.system.purge_files(
            self._get_store(), validation.validate_duration("older_than", older_than)
        )

    def upsert_schedule(
        self,
        name: str,
        expression: str | timedelta,
        job: Job[Any],
        *,
        tz: str | tzinfo = UTC,
        missed: MissedRunPolicy = "once",
        overlap: OverlapPolicy = "allow",
        tx: object = None,
    ) -> None:
        """Store the schedule `name`, or replace it. The other parameters are those of `cron`.

        A replaced schedule keeps its missed run, and stays paused if it was paused.
        """
        run_operation(ScheduleOptions(name, expression, job, tz, missed, overlap).upsert(self, tx))

    async def aupsert_schedule(
        self,
        name: str,
        expression: str | timedelta,
        job: Job[Any],
        *,
        tz: str | tzinfo = UTC,
        missed: MissedRunPolicy = "once",
        overlap: OverlapPolicy = "allow",
        tx: object = None,
    ) -> None:
        """Like `upsert_schedule`, without blocking the event loop."""
        options = ScheduleOptions(name, expression, job, tz, missed, overlap)
        await arun_operation(options.upsert(self, tx))

    def enqueue_many[Result](
        self, jobs: Iterable[Job[Result]], *, tx: object = None
    ) -> list[Handle[Result]]:
        """Store `jobs` atomically, in `tx` if it is given. Returns their handles in order."""
        return run_operation(submit_many(self, jobs, tx))

    async def aenqueue_many[Result](
        self, jobs: Iterable[Job[Result]], *, tx: object = None
    ) -> list[Handle[Result]]:
        """Like `enqueue_many`, without blocking the event loop."""
        return await arun_operation(submit_many(self, jobs, tx))

    def enqueue_by_name(
        self,
        name: str,
        arguments: Mapping[str, object] | None = None,
        *,
        app_name: str | None = None,
        **options: Unpack[JobOptions],
    ) -> Handle[Any]:
        """Store a job of the task `name`, whose code this process need not have.

        `arguments` are by parameter name. `app_name` selects one of several Apps that declare it.
        """
        return run_operation(submit_by_name(self, name, arguments, app_name, options))

    async def aenqueue_by_name(
        self,
        name: str,
        arguments: Mapping[str, object] | None = None,
        *,
        app_name: str | None = None,
        **options: Unpack[JobOptions],
    ) -> Handle[Any]:
        """Like `enqueue_by_name`, without blocking the event loop."""
        return await arun_operation(submit_by_name(self, name, arguments, app_name, options))

    def handle(self, id: int) -> Handle[Any]:
        """Return the handle of the existing job `id`, whatever its task."""
        return create_handle(self, id)

    def worker(
        self,
        *,
        queues: Iterable[str] | None = None,
        grace: Duration = DEFAULT_GRACE,
        max_concurrency: int | None = None,
    ) -> embedded.EmbeddedWorker:
        """Return an in-process worker, to use in `with` or `async with`.

        `queues` holds names, or patterns such as "tenant.*". `max_concurrency` limits the sync
        handlers that run at once across all queues.
        """
        return embedded.EmbeddedWorker(
            lambda: self._state.create_worker(
                queues, grace, drain=False, max_concurrency=max_concurrency
            )
        )

    def drain(self, *, queues: Iterable[str] | None = None) -> None:
        """Run the jobs of `queues`, or of every queue, until none is due."""
        embedded.run_worker(self._state.create_worker(queues, DEFAULT_GRACE, drain=True))

    async def adrain(self, *, queues: Iterable[str] | None = None) -> None:
        """Like `drain`, with async handlers on the caller's loop."""
        worker = self._state.create_worker(queues, DEFAULT_GRACE, drain=True)
        await embedded.astart_worker(worker)
        await embedded.await_worker_exit(worker)

    @override
    def _declare(self, declaration: Declaration) -> None:
        declaration(self)

    @override
    def _get_app(self) -> App:
        return self

    @override
    def _is_included_in(self, client: Client) -> bool:
        return client is self

    @override
    def _limit_to_own_tasks(self, job_filter: JobFilter) -> JobFilter:
        if job_filter.id or job_filter.task or not job_filter.app:
            return job_filter
        return replace(job_filter, app_tasks=self._state.registry.list_task_names())

    def _register_subscriber(
        self,
        function: Callable[..., Any],
        options: TaskOptions,
        bindings: list[Binding],
        is_ordered: bool,
    ) -> None:
        state, registry = self._state, self._state.registry
        all_bindings = [(binding, is_ordered) for binding in bindings]
        # The options and bindings of stacked decorators are merged.
        if existing := registry.find_subscriber(function):
            if any(existing.options.get(name, value) != value for name, value in options.items()):
                raise ConfigurationError(
                    f"{existing.name} subscribes twice, with different options"
                )
            del registry.definitions[existing.name]
            options = existing.options | options
            all_bindings = registry.bindings.pop(existing.name) + all_bindings
        definition = registry.register_task(
            TaskDefinition(self, function, options, is_subscriber=True)
        )
        registry.bindings[definition.name] += all_bindings
        state.subscription_writer = SubscriptionWriter(
            lambda section: plan_update(registry.list_subscriptions(), section), state.create_step
        )
