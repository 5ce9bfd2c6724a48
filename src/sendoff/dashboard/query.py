"""Parses the query parameters of pages and actions."""

from collections.abc import Callable
from math import isfinite
from reprlib import repr as short_repr

from litestar.exceptions import NotFoundException

from sendoff.core import validation
from sendoff.core.job import MAX_JOB_ID
from sendoff.core.queue import QueueStatus
from sendoff.errors import ConfigurationError
from sendoff.monitoring.snapshot import StoreSnapshot

type Query = dict[str, str]
type Context = dict[str, object]

PAGE_SIZE = 50


def parse_integer(query: Query, name: str, *, minimum: int = 1, default: int | None = None) -> int:
    """Return the query parameter `name`. Raises ConfigurationError unless it is a valid integer."""
    text = query.get(name, "")
    value = int(text) if text.isdecimal() and len(text) < 20 else text or default
    return validation.validate_int(name, value, minimum, MAX_JOB_ID)


def parse_job_id(query: Query) -> int:
    """Return the parameter `id`, which may be written as the pages display it: "#3282"."""
    return parse_integer({"id": query.get("id", "").strip().removeprefix("#")}, "id")


def parse_cursor(query: Query) -> int:
    """Return the parameter `after`: the last row of the previous page, or 0 on the first page."""
    return parse_integer(query, "after", minimum=0, default=0)


def parse_timestamp(query: Query, name: str) -> float:
    """Return the parameter `name`. Raises ConfigurationError unless it is a finite number."""
    try:
        if isfinite(timestamp := float(query.get(name, ""))):
            return timestamp
    except ValueError:
        pass
    raise ConfigurationError(f"{name}={short_repr(query.get(name))}: pass a Unix timestamp")


def parse_optional(
    query: Query, name: str, validate: Callable[[str, str], str] = validation.validate_name
) -> str | None:
    """Return the parameter `name` as `validate` accepts it, or None if it is absent or empty."""
    return validate(name, query[name]) if query.get(name) else None


def get_queue(snapshot: StoreSnapshot, name: str) -> QueueStatus:
    """Return the status of the queue `name`, or raise a 404 error."""
    if name not in snapshot.queues:
        raise NotFoundException(
            f"There is no queue {short_repr(name)}: a queue is created by its first job."
        )
    return snapshot.queues[name]
