"""The data types of a queue's stored settings and job counts."""

from typing import Literal, TypedDict

from msgspec import Struct

type OverflowPolicy = Literal["block", "shed", "reject"]

OVERFLOW_POLICIES = ("block", "shed", "reject")


class QueueConfig(TypedDict, total=False):
    """The settings to store for a queue. An omitted key keeps its stored value."""

    capacity: int | None
    overflow: OverflowPolicy
    ordered: bool
    global_concurrency: int | None
    rate: str | None
    refill: float | None
    burst: float | None
    partition_concurrency: int | None
    partition_rate: str | None
    partition_refill: float | None
    partition_burst: float | None
    paused: bool


class QueueStatus(Struct):
    """A queue's job count in each state, and its settings. `oldest_age` is in seconds."""

    name: str
    ready: int
    scheduled: int
    waiting: int
    running: int
    dead: int
    done: int
    oldest_age: float | None
    shed: int
    held_keys: int
    paused: bool
    capacity: int | None
    overflow: OverflowPolicy | None
    ordered: bool
    global_concurrency: int | None
    rate: str | None
    # Whether there were too many jobs to count them all.
    estimated: bool
    partition_concurrency: int | None = None
    partition_rate: str | None = None
