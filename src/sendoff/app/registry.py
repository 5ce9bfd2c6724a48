"""The tasks, queues, schedules, hooks and subscribers that an App's code declares."""

from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from sendoff.bus.subscriptions import Owner
from sendoff.core.cron import compute_fingerprint
from sendoff.core.failure_callbacks import FailureCallback
from sendoff.core.message import Destination, Subscription
from sendoff.core.queue import QueueConfig
from sendoff.core.routing import Binding
from sendoff.core.schedules import ScheduleDefinition
from sendoff.errors import ConfigurationError
from sendoff.worker.config import Handler, Hook
from sendoff.worker.propagation import ContextPropagator

if TYPE_CHECKING:
    from sendoff.app.definition import TaskDefinition
    from sendoff.app.exchange import Exchange
    from sendoff.app.task_registry import TaskRegistry
    from sendoff.worker.lifespans import Lifespan


class AppRegistry:
    """An App's declarations, held in memory. `owner` identifies the App in stored subscriptions."""

    def __init__(self, owner: Owner) -> None:
        self.owner = owner
        self.definitions: dict[str, TaskDefinition] = {}
        self._alias_owners: dict[str, TaskDefinition] = {}
        self.queue_configs: dict[str, QueueConfig] = {}
        # The entries of POLICIES_SECTION, for the tasks whose policy is not the default.
        self.history_policies: dict[str, str] = {}
        self.concurrency: dict[str, int] = {}
        self.schedules: dict[str, ScheduleDefinition] = {}
        # The names of the callbacks of each task. Those of every task have the key None.
        self.failure_callbacks: dict[str | None, list[str]] = {}
        self.hooks: list[Hook] = []
        self.has_async_hooks = False
        self.lifespans: list[Lifespan] = []
        self.propagator = ContextPropagator()
        self.task_registries: list[TaskRegistry] = []
        self.exchanges: dict[str, Exchange] = {}
        self.consumed_queues: set[str] = set()
        # By subscriber name: each binding, and whether its exchange is ordered.
        self.bindings: defaultdict[str, list[tuple[Binding, bool]]] = defaultdict(list)

    def register_task(self, definition: TaskDefinition) -> TaskDefinition:
        """Add `definition` and return it. Raises ConfigurationError if its name is in use."""
        for name in (definition.name, *definition.aliases):
            owner = self._alias_owners.get(name) or self.definitions.get(name)
            if owner and owner.name != definition.name:
                raise ConfigurationError(
                    f'"{name}" is a name or an alias of both {owner.name} and {definition.name}: '
                    "remove it from the aliases of one of them"
                )
        self._alias_owners |= dict.fromkeys(definition.aliases, definition)
        existing = self.definitions.setdefault(definition.name, definition)
        if existing is not definition and not definition.is_reimport_of(existing):
            raise ConfigurationError(
                f'two tasks are named "{definition.name}": give one of them another name='
            )
        return definition

    def find_definition(self, name: str) -> TaskDefinition | None:
        """Return the task that has `name` as its name or as an alias, if any."""
        return self.definitions.get(name) or self._alias_owners.get(name)

    def list_task_names(self) -> list[str]:
        """Return the name and the aliases of every task."""
        return [*self.definitions, *self._alias_owners]

    def register_failure_callback(self, task: str | None, callback: TaskDefinition) -> None:
        """Add `callback` for `task`, or for every task. One function may serve several tasks."""
        existing = self.definitions.get(callback.name)
        if type(existing) is not type(callback) or existing.function != callback.function:
            self.register_task(callback)
        elif existing.options != callback.options:
            raise ConfigurationError(
                f"the failure callback {callback.name} is registered twice, with different "
                "options: pass the same options, or another name="
            )
        self.failure_callbacks.setdefault(task, []).append(callback.name)

    def list_failure_callbacks(
        self, definition: TaskDefinition, handler: Handler
    ) -> tuple[FailureCallback, ...]:
        """Return the jobs to insert when a job of `definition` is dead. A callback has none."""
        callbacks = self.failure_callbacks
        names = callbacks.get(definition.name, []) + callbacks.get(None, [])
        if not names or any(definition.name in others for others in callbacks.values()):
            return ()
        # A message can have a second, encoded copy of its body, which masking by name would miss.
        sensitive_names = handler.history.sensitive_names
        has_secrets = sensitive_names or definition.kind == "subscriber"
        return tuple(
            FailureCallback(
                callback.name,
                callback.options.get("queue"),
                handler.queue,
                callback.attributes.priority,
                self.owner.name or None,
                sensitive_names if has_secrets else None,
            )
            for callback in map(self.definitions.__getitem__, dict.fromkeys(names))
        )

    def register_exchange(self, exchange: Exchange) -> None:
        """Add `exchange`. Raises ConfigurationError if its name is in use with other options."""
        if self.exchanges.setdefault(exchange.name, exchange)._settings != exchange._settings:
            raise ConfigurationError(
                f'exchange "{exchange.name}" is declared twice, with different options'
            )

    def register_schedule(self, task_name: str, schedule: ScheduleDefinition) -> None:
        """Add `schedule`, with a `declaration` that is stable across processes and restarts."""
        recurrence, batch, name = schedule.recurrence, schedule.batch, schedule.name
        policies = f" missed={recurrence.missed} overlap={schedule.overlap}" if name else ""
        declaration = (
            f'{task_name} "{recurrence.expression}" {recurrence.zone}{policies} '
            f"{compute_fingerprint(batch)}"
        )
        while True:
            schedule = replace(schedule, declaration=declaration)
            existing = self.schedules.setdefault(name or declaration, schedule)
            if name and existing.declaration != declaration:
                raise ConfigurationError(
                    f"two schedules are named {name!r}: give one of them another name="
                )
            if name or existing.batch == batch:
                return
            declaration += "+"

    def find_subscriber(self, function: Callable[..., Any]) -> TaskDefinition | None:
        """Return the definition under which `function` already subscribes, if any."""
        definitions = (self.definitions[task_name] for task_name in self.bindings)
        return next((item for item in definitions if item.function is function), None)

    def check_consumed_queues(self) -> None:
        """Raise ConfigurationError if a call of `consume` was given no handler."""
        served = {subscription.binding.consumed_queue for subscription in self.list_subscriptions()}
        if unserved := self.consumed_queues - served:
            raise ConfigurationError(
                f"consume({min(unserved)!r}) has no handler: use it as a function's decorator"
            )

    def list_subscriptions(self) -> list[Subscription]:
        """Return one subscription for each binding of each subscriber."""
        subscriptions = []
        for task_name, bindings in self.bindings.items():
            definition = self.definitions[task_name]
            queue, priority = definition.attributes.queue, definition.attributes.priority
            has_default_queue = "queue" not in definition.options
            for binding, is_ordered in bindings:
                destination = self.owner.assign_order_group(
                    Destination(
                        task_name, queue, priority, is_ordered, has_default_queue=has_default_queue
                    )
                )
                subscriptions.append(
                    Subscription(self.owner.name, binding, destination, self.owner.module)
                )
        return subscriptions
