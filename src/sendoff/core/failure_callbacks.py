"""The data of failure callbacks, whose jobs a store inserts in the commit that makes a job dead.

A worker sends a dead job's callbacks with its outcome. Any App's worker can expire a job, so
workers also store each task's callbacks in the metadata section CALLBACKS_SECTION.
"""

from typing import Any, Literal

from msgspec import Struct

type FailureReason = Literal["error", "timeout", "crash", "expired", "undecodable"]

# The stores' SQL repeats this value. Its keys are the results of `qualify_name`.
CALLBACKS_SECTION = "failure callbacks"
# In a callback's payload, the key of `FailureCallback.sensitive_names`, and the keys that those
# names apply to. The stores' SQL repeats them.
SENSITIVE_NAMES_KEY = "$sensitive"
SENSITIVE_PAYLOAD_KEYS = ("secret_arguments", "secret_headers")


class FailedJob(Struct, frozen=True):
    """The argument of an `on_failure` callback. `error` is a summary line and a traceback."""

    id: int
    task: str
    arguments: dict[str, Any]
    headers: dict[str, Any]
    reason: FailureReason
    error: str


class FailureCallback(Struct, frozen=True):
    """The attributes of a callback's job."""

    task: str
    # None selects the dead job's queue, or `default_queue` if that one is reserved.
    queue: str | None
    default_queue: str
    priority: int
    app: str | None
    # Those of the dead job's task. If set, the payload's keys "arguments" and "headers" have the
    # prefix "secret_", so that a reader that ignores these names masks their values whole.
    sensitive_names: tuple[str, ...] | None = None
