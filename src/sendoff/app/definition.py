"""The definition of a task: its function, its validated options and its codec."""

import inspect
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from sendoff.app.client import Client
from sendoff.app.naming import get_task_name
from sendoff.app.options import TaskOptions, build_policy, validate_sensitive_names
from sendoff.app.state import AppState
from sendoff.core import validation
from sendoff.core.annotations import AnnotationResolver
from sendoff.core.callables import get_signature, is_async_callable, returns_generator
from sendoff.core.codec import PAYLOAD_LIMIT, Codec, HandlerKind
from sendoff.core.history import HistoryPolicy
from sendoff.core.input_codecs import CODEC_CLASSES, find_input_parameter
from sendoff.core.job import DEFAULT_IDEMPOTENCY_WINDOW, JobAttributes
from sendoff.core.message import MESSAGE_RETENTION
from sendoff.core.parameters import HandlerParameters
from sendoff.errors import ConfigurationError
from sendoff.worker.config import Handler, Hook
from sendoff.worker.missing_attachments import require_attachments

if TYPE_CHECKING:
    from sendoff.app.declarations import Declarations

DEFAULT_QUEUE = "default"


class TaskDefinition:
    """A function that `owner` registers as a task, a batch task or a subscriber."""

    is_workflow = False

    def __init__(
        self,
        owner: Declarations,
        function: Callable[..., Any],
        options: TaskOptions,
        batch_size: int | None = None,
        *,
        is_subscriber: bool = False,
        mix_contexts: bool = False,
    ) -> None:
        if not callable(function) and not isinstance(function, classmethod):
            raise ConfigurationError(f"{function!r} is not a function: pass options by name")
        self.owner = owner
        self.function = function
        self.name = validation.validate_name(
            "name", options["name"] if "name" in options else get_task_name(function)
        )
        self.aliases = _validate_aliases(self.name, options.get("aliases", ()), is_subscriber)
        self.is_dedicated = bool(options.get("dedicated_process"))
        if self.is_dedicated and is_async_callable(function):
            raise ConfigurationError(
                f"{self.name} is async, and dedicated_process is for CPU-bound code: "
                "define it with `def`"
            )
        self.policy = build_policy(options)
        self.attributes = JobAttributes(
            self.name,
            validation.validate_queue_name(
                "queue", options.get("queue", self.name if is_subscriber else DEFAULT_QUEUE)
            ),
            validation.validate_priority(options.get("priority", 0)),
        )
        window = options.get("idempotency_window", DEFAULT_IDEMPOTENCY_WINDOW)
        self.idempotency_window = validation.validate_duration("idempotency_window", window)
        self.options = options
        self._sensitive_names = validate_sensitive_names(options)
        self.kind: HandlerKind = (
            "subscriber" if is_subscriber else "batch" if batch_size else "task"
        )
        self._batch_size = batch_size
        self.mixes_contexts = mix_contexts
        self.payload_limit = (
            owner._state.payload_limit if isinstance(owner, Client) else PAYLOAD_LIMIT
        )
        _check_function(self.name, function)
        if self.kind != "task" and not isinstance(function, classmethod):
            # An annotation that is not defined yet is checked when the codec is built.
            resolver = AnnotationResolver(may_import=False)
            find_input_parameter(self.name, HandlerParameters(function), self.kind, resolver)

    @cached_property
    def codec(self) -> Codec:
        """The codec of the arguments and the result, built on first use."""
        codec = self.build_codec()
        codec.masker = self._build_history_policy(codec, 0).masker
        # Declared here because secret types are known only once the annotations are resolved.
        self.owner._declare(lambda app: self._declare_history_policy(codec, app._state))
        return codec

    def build_codec(self) -> Codec:
        """Return a new codec. An integration with another payload format overrides this."""
        return CODEC_CLASSES[self.kind](
            self.name, self.function, self.payload_limit, self.kind, keep=self._stores_result
        )

    def _declare_history_policy(self, codec: Codec, state: AppState) -> None:
        policy = self._build_history_policy(codec, state.history_retention)
        for name in (self.name, *self.aliases):
            state.declare_history_policy(name, policy)

    def _build_history_policy(self, codec: Codec, app_retention: float) -> HistoryPolicy:
        retention = app_retention if self.options.get("history", True) else 0.0
        return HistoryPolicy(
            retention, (*sorted(codec.list_sensitive_names(self._sensitive_names)),)
        )

    @property
    def _stores_result(self) -> bool:
        return self.policy.keep is not None and self.kind != "batch"

    def resolve_task(self, name: str) -> TaskDefinition | None:
        """Return the definition for a job of task `name`, or None if handles must not read it."""
        return self if name == self.name or name in self.aliases else None

    def set_payload_limit(self, payload_limit: int) -> None:
        """Use the `payload_limit` of an App that includes this task."""
        if payload_limit != self.payload_limit:
            self.payload_limit = payload_limit
            vars(self).pop("codec", None)

    def build_handler(self, hooks: tuple[Hook, ...]) -> Handler:
        """Return what a worker needs to run this task, with `hooks` around each call."""
        policy = self.policy
        if self.kind == "subscriber" and (system := self.owner._get_app()._state.system).open_bus:
            policy = replace(policy, keep=policy.keep or MESSAGE_RETENTION)
            if files := system.files:
                hooks = (*hooks, partial(require_attachments, files))
        is_async = is_async_callable(self.function)
        return Handler(
            self.attributes.queue,
            self.codec,
            policy,
            is_async,
            self._batch_size,
            self._stores_result,
            self.attributes.priority,
            self.idempotency_window,
            hooks,
            is_workflow=self.is_workflow,
            aliases=self.aliases,
            history=self._build_history_policy(
                self.codec, self.owner._get_app()._state.history_retention
            ),
        )

    def is_reimport_of(self, other: TaskDefinition) -> bool:
        """Return whether `other` is the same function from another import of its module.

        A script's tasks are defined a second time when another module imports the script.
        """
        function, other_function = inspect.unwrap(self.function), inspect.unwrap(other.function)
        return (
            inspect.isfunction(function)
            and inspect.isfunction(other_function)
            and function.__code__ == other_function.__code__
            and function.__globals__ is not other_function.__globals__
        )


def _validate_aliases(name: str, aliases: object, is_subscriber: bool) -> tuple[str, ...]:
    if isinstance(aliases, str) or not isinstance(aliases, Iterable):
        raise ConfigurationError(
            f'aliases={aliases!r} is invalid: pass a list of names, like ["billing.send_invoice"]'
        )
    names = dict.fromkeys(validation.validate_queue_name("aliases", alias) for alias in aliases)
    if names and is_subscriber:
        # The stored subscription of the earlier name would deliver each message a second time.
        raise ConfigurationError(
            f"{name} is a subscriber, and cannot have aliases: keep its earlier name with name="
        )
    return tuple(alias for alias in names if alias != name)


def _check_function(name: str, function: Callable[..., Any]) -> None:
    if returns_generator(function):
        raise ConfigurationError(f"{name} would never run, since it yields: return instead")
    owner = getattr(function, "__qualname__", "").rpartition(".")[0]
    if inspect.isfunction(function) and owner and not owner.endswith("<locals>"):
        first_parameter = next(iter(get_signature(function).parameters.values()), None)
        if (
            first_parameter
            and first_parameter.name in ("self", "cls")
            and first_parameter.annotation is first_parameter.empty
        ):
            raise ConfigurationError(
                f'{name} is an unbound method, and a job cannot store "{first_parameter.name}": '
                f"register a bound method, as in app.task(instance.{function.__name__}), "
                "or write @app.task above @classmethod or @staticmethod"
            )
