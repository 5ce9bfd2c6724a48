"""The TypedDicts of task, job and queue options, and the validation of task and queue options.

Job options are declared in `sendoff.core.options`. Type checkers need the TypedDicts here.
"""

from collections.abc import Collection, Mapping
from datetime import datetime
from typing import Literal, TypedDict

from sendoff.attachments.storage import Content
from sendoff.core import validation
from sendoff.core.outcome import TaskPolicy
from sendoff.core.partitions import PartitionOverride
from sendoff.core.queue import OVERFLOW_POLICIES, OverflowPolicy, QueueConfig
from sendoff.core.rate_limit import build_rate_config
from sendoff.core.retry import Retry
from sendoff.core.routing import Header
from sendoff.core.validation import Duration
from sendoff.errors import ConfigurationError

DEFAULT_TIMEOUT = 3600.0
MAX_CAPACITY = 1_000_000_000
MAX_CONCURRENCY = 10_000


class TaskOptions(TypedDict, total=False):
    """The options of `App.task`, `App.batch` and `Exchange.subscribe`."""

    name: str
    aliases: Collection[str]
    dedicated_process: bool
    queue: str
    retry: Retry
    timeout: Duration
    priority: int
    keep: Duration | None
    on_dead: Literal["hold", "continue"]
    idempotency_window: Duration
    history: bool
    sensitive: Collection[str]


class CommonOptions(TypedDict, total=False):
    """The job options that tasks, exchanges and Django's tasks all accept."""

    order_key: str | None
    partition_key: str | None
    idempotency_key: str | None
    expires: Duration | datetime | None
    block_for: Duration
    headers: Mapping[str, Header] | None
    attachments: Mapping[str, Content] | None


class MessageOptions(CommonOptions, total=False):
    """The job options that tasks and exchanges accept. Django's tasks have equivalents."""

    tx: object
    delay: Duration | None
    at: datetime | None
    priority: int


class DebounceOptions(TypedDict, total=False):
    """The job options that tasks and Django's tasks accept, but not exchanges."""

    debounce_key: str | None
    debounce_delay: Duration | None
    debounce_max_delay: Duration | None


class JobOptions(MessageOptions, DebounceOptions, total=False):
    """The options of `Task.using`."""

    queue: str


class QueueOptions(TypedDict, total=False):
    """The options of `App.queue`."""

    capacity: int | None
    overflow: OverflowPolicy
    concurrency: int
    global_concurrency: int | None
    rate: str | None
    partition_concurrency: int | None
    partition_rate: str | None
    ordered: bool


class PartitionOptions(TypedDict, total=False):
    """The options of `Client.configure_partition`."""

    concurrency: int | None
    rate: str | None
    paused: bool


def build_policy(options: TaskOptions) -> TaskPolicy:
    """Validate the `retry`, `timeout`, `keep` and `on_dead` options, and apply their defaults."""
    retry, keep = options.get("retry", Retry()), options.get("keep")
    if not isinstance(retry, Retry):
        raise ConfigurationError(f"retry={retry!r}: pass a policy, like sendoff.Retry(attempts=5)")
    return TaskPolicy(
        retry,
        validation.validate_duration(
            "timeout", options.get("timeout", DEFAULT_TIMEOUT), positive=True
        ),
        None if keep is None else validation.validate_duration("keep", keep, positive=True),
        validation.validate_choice("on_dead", options.get("on_dead", "hold"), ("hold", "continue")),
    )


def validate_sensitive_names(options: TaskOptions) -> frozenset[str]:
    """Validate the `sensitive` and `history` options, and return the former in lower case."""
    if not isinstance(history := options.get("history", True), bool):
        raise ConfigurationError(
            f"history={history!r}: pass True or False for a task, and a duration to App(history=)"
        )
    names = options.get("sensitive", ())
    if isinstance(names, str):
        names = [names]
    if not isinstance(names, Collection):
        raise ConfigurationError(f'sensitive={names!r}: pass a list of names, like ["card_number"]')
    declared = {validation.validate_name("sensitive", name).lower() for name in names}
    # Masking is by name at any depth, so a path such as "smtp.login" masks its last component.
    field_names = {name.rpartition(".")[2] for name in declared}
    return frozenset(declared | field_names - {""})


def build_queue_config(options: QueueOptions) -> QueueConfig:
    """Validate `options` and return the settings to store. `concurrency` is not stored."""
    validation.validate_option_names(options, QueueOptions.__optional_keys__)
    config: QueueConfig = {}
    if "capacity" in options:
        config["capacity"] = _validate_limit("capacity", options["capacity"])
    if "overflow" in options:
        config["overflow"] = validation.validate_choice(
            "overflow", options["overflow"], OVERFLOW_POLICIES
        )
    if "global_concurrency" in options:
        config["global_concurrency"] = _validate_limit(
            "global_concurrency", options["global_concurrency"]
        )
    if "rate" in options:
        config |= build_rate_config(options["rate"])
    if "partition_concurrency" in options:
        config["partition_concurrency"] = _validate_limit(
            "partition_concurrency", options["partition_concurrency"]
        )
    if "partition_rate" in options:
        bucket = build_rate_config(options["partition_rate"])
        config["partition_rate"] = bucket["rate"]
        config["partition_refill"], config["partition_burst"] = bucket["refill"], bucket["burst"]
    if "ordered" in options:
        config["ordered"] = bool(options["ordered"])
    return config


def build_partition_override(options: PartitionOptions) -> PartitionOverride:
    """Validate `options` and return the changes to a partition's stored override."""
    validation.validate_option_names(options, PartitionOptions.__optional_keys__)
    override: PartitionOverride = {}
    if "concurrency" in options:
        override["concurrency"] = _validate_limit("concurrency", options["concurrency"])
    if "rate" in options:
        bucket = build_rate_config(options["rate"])
        override["rate"] = bucket["rate"]
        override["refill"], override["burst"] = bucket["refill"], bucket["burst"]
    if "paused" in options:
        override["paused"] = True if options["paused"] else None
    return override


def _validate_limit(option: str, value: int | None) -> int | None:
    return None if value is None else validation.validate_int(option, value, 1, MAX_CAPACITY)
