"""Replaces an App's store and clock for the duration of a test."""

import tempfile
import time
from collections.abc import Iterable
from contextlib import ExitStack, nullcontext
from datetime import UTC, datetime
from math import inf
from typing import Any, Self, Unpack
from unittest.mock import patch

from sendoff.app.app import App
from sendoff.app.client import get_state
from sendoff.app.exchange import Exchange
from sendoff.app.job_factory import JobFactory
from sendoff.app.options import QueueOptions, build_queue_config
from sendoff.app.producer import Producer
from sendoff.app.task_registry import use_app_by_default
from sendoff.attachments.storage import FileStore
from sendoff.bus import subscriptions
from sendoff.bus.router import OutboxRouter
from sendoff.core import validation
from sendoff.core.job import MAX_JOB_ID, JobFilter, JobRecord
from sendoff.core.message import OUTBOX, is_message
from sendoff.core.retry import Permanent
from sendoff.core.validation import Duration
from sendoff.errors import ConfigurationError
from sendoff.monitoring import worker_info
from sendoff.runtime.operations import Operation, arun_operation, run_operation
from sendoff.stores.backends import parse_store_url
from sendoff.testing.database import SandboxDatabase
from sendoff.testing.recorder import JobRecorder
from sendoff.testing.records import Enqueued, Published, decode_enqueued, decode_published
from sendoff.testing.step_failures import StepFailureInjector
from sendoff.worker.config import WorkerConfig
from sendoff.worker.inline import InlineWorker

# A smaller step could be lost to floating-point rounding.
MIN_CLOCK_STEP = 0.001


class Sandbox:
    """A context manager that gives `app` an empty store, with its clock frozen at `start`.

    With no `url` or "memory://", the store is in memory and accepts any `tx`. With another `url`,
    that database's store is emptied first. Messages are routed locally instead of to the bus, and
    attachments are stored in a temporary directory.
    With `schedules=False`, no schedule becomes due.
    """

    def __init__(
        self,
        app: App,
        url: str | None = None,
        *,
        start: datetime | None = None,
        schedules: bool = True,
        lifespans: bool = True,
    ) -> None:
        now = time.time() // 1 if start is None else validation.validate_datetime("start", start)
        self._app, self._state = app, get_state(app)
        self._database = SandboxDatabase(None if url is None else parse_store_url(url), now)
        self._store = self._database.store
        self._recorder = JobRecorder(self._store, self._state.system)
        self._worker = InlineWorker(
            self._store,
            OutboxRouter(self._store, expects_messages=True),
            self._recorder,
            runs_schedules=schedules,
        )
        self._worker.lifespans.is_enabled = lifespans
        self._step_failures = StepFailureInjector(self._worker.errors)
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        app, system = self._app, self._state.system
        with ExitStack() as cleanup:
            cleanup.enter_context(self._state.override_producer(Producer(self._store)))
            cleanup.enter_context(use_app_by_default(app))
            cleanup.enter_context(self._database)
            if system.files:
                directory = cleanup.enter_context(tempfile.TemporaryDirectory())
                cleanup.enter_context(patch.object(system, "files", FileStore(directory)))
            # A real worker would run jobs concurrently with the test, and connect to the bus.
            cleanup.enter_context(
                patch.multiple(
                    app,
                    worker=lambda **_: nullcontext(),
                    drain=lambda queues=None: run_operation(self._advance_clock(0, queues)),
                    adrain=lambda queues=None: self._aadvance_clock(0, queues),
                )
            )
            cleanup.callback(self._worker.close)
            self._state.declare_queues(self._store)
            self._store.prepare()
            self._prepare_worker(None)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @property
    def now(self) -> datetime:
        """The store's time. Only `advance` changes it."""
        return datetime.fromtimestamp(self._database.now, UTC)

    @property
    def errors(self) -> list[BaseException]:
        """The exceptions that handlers have raised, oldest first."""
        return self._worker.errors

    @property
    def resources(self) -> dict[str, Any]:
        """Resources that handlers get instead of those that the lifespans yield."""
        return self._worker.lifespans.overrides

    def queue(self, name: str, **options: Unpack[QueueOptions]) -> None:
        """Like `app.queue`, for this test only."""
        self._store.prepare()
        self._store.upsert_queue(
            validation.validate_name("queue", name), build_queue_config(options)
        )

    def fail_step(
        self, name: str, error: Exception | None = None, *, attempts: int | None = None
    ) -> None:
        """Make the workflow step `name`, or its jobs, raise `error` instead of running.

        By default `error` is Permanent. `attempts` limits how often it is raised.
        """
        self._step_failures.add_failure(
            validation.validate_name("name", name),
            error or Permanent(f'the test has made step "{name}" fail'),
            inf if attempts is None else validation.validate_int("attempts", attempts, 0, 10**9),
        )

    def enqueued(self, task: object = None) -> list[Enqueued]:
        """Return the jobs of `task`, oldest first, including finished but not cancelled ones."""
        name, definitions = _get_name(task), self._state.registry.definitions
        return [
            decode_enqueued(job, definitions[job.task].codec if job.task in definitions else None)
            for job in self._recorder.list_all_jobs()
            if name in (None, job.task) and not is_message(job.payload)
        ]

    def published(
        self, exchange: Exchange | str | None = None, *, type: object = Any
    ) -> list[Published]:
        """Return the messages of `exchange`, oldest first, with bodies decoded as `type`."""
        name = _get_name(exchange)
        return [
            decode_published(job, type)
            for job in self._recorder.list_all_jobs()
            if job.queue.startswith(OUTBOX) and name in (None, decode_published(job, Any).exchange)
        ]

    def dead(self) -> list[JobRecord]:
        """Return the jobs and messages that are currently dead-lettered."""
        return self._store.list_jobs(JobFilter(states=("dead",), limit=MAX_JOB_ID))

    def run(self) -> int:
        """Run the due jobs, and those that they enqueue, in this thread. Returns their count."""
        return self.advance(0)

    async def arun(self) -> int:
        """Like `run`, with async handlers on the test's event loop."""
        return await self.aadvance(0)

    def advance(self, duration: Duration) -> int:
        """Advance the clock by `duration`, running each job at its due time. Returns the count."""
        return run_operation(
            self._advance_clock(validation.validate_duration("duration", duration))
        )

    async def aadvance(self, duration: Duration) -> int:
        """Like `advance`, with async handlers on the test's event loop."""
        return await self._aadvance_clock(validation.validate_duration("duration", duration))

    async def _aadvance_clock(self, seconds: float, queues: Iterable[str] | None = None) -> int:
        try:
            return await arun_operation(self._advance_clock(seconds, queues))
        finally:
            await self._worker.lifespans.release()

    def _advance_clock(self, seconds: float, queues: Iterable[str] | None = None) -> Operation[int]:
        database, config = self._database, self._prepare_worker(queues)
        end = database.now + seconds
        job_count = yield from self._worker.run(config)
        while database.now < end:
            database.set_time(
                min(database.now + max(self._worker.next_due_in, MIN_CLOCK_STEP), end)
            )
            job_count += yield from self._worker.run(config)
        return job_count

    def _prepare_worker(self, queues: Iterable[str] | None) -> WorkerConfig:
        """Store the declarations that a starting worker stores. Returns its config."""
        config, store = self._state.build_worker_config(queues, 0, drain=True), self._store
        store.prepare()
        subscriptions.store_subscriptions(store, self._state.registry.list_subscriptions())
        worker_info.store_task_info(store, config.handlers, config.app_name)
        self._worker.store_schedules(config)
        return self._step_failures.add_hooks(config)


def _get_name(subject: object) -> str | None:
    if subject is None or isinstance(subject, str):
        return subject
    if isinstance(subject, JobFactory):
        return subject.name
    # A Django task's name is its import path.
    if path := getattr(subject, "module_path", None):
        return str(path)
    raise ConfigurationError(f"{subject!r} is not a task or an exchange: pass one, or its name")
