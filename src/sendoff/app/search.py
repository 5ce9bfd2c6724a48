"""The conditions of `Client.search_jobs`, and their validation."""

from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import TypedDict

from sendoff.core import validation
from sendoff.core.headers import decode_headers, encode_headers
from sendoff.core.job import MAX_JOB_ID, RecordState
from sendoff.core.routing import Header
from sendoff.core.search import MAX_TEXT_LENGTH, RECORD_STATES, JobQuery
from sendoff.core.validation import Duration
from sendoff.errors import ConfigurationError
from sendoff.stores.roles import StoreClock

DEFAULT_LIMIT = 100
MAX_LIMIT = 10_000_000
# As an age this is over 31 years, so a larger number is a Unix timestamp passed by mistake.
MAX_AGE_SECONDS = 1_000_000_000


class SearchOptions(TypedDict, total=False):
    """The conditions of a search. None is the same as omitting one."""

    task: str | None
    queue: str | None
    state: RecordState | None
    order_key: str | None
    partition_key: str | None
    headers: Mapping[str, Header] | None
    since: datetime | Duration | None
    until: datetime | Duration | None
    before: int | None
    limit: int


def build_query(
    text: str | None, options: SearchOptions, app_name: str | None, clock: StoreClock
) -> JobQuery:
    """Validate the arguments of a search by the App `app_name`, and return its query."""
    validation.validate_option_names(options, SearchOptions.__optional_keys__)
    task, queue, state = options.get("task"), options.get("queue"), options.get("state")
    order_key, partition_key = options.get("order_key"), options.get("partition_key")
    before = options.get("before")
    since = _resolve_time("since", options.get("since"), clock)
    until = _resolve_time("until", options.get("until"), clock)
    if since is not None and until is not None and since > until:
        raise ConfigurationError(
            "since is later than until, so no job can match: pass the earlier time, or the "
            "larger age, as since"
        )
    return JobQuery(
        _validate_text(text),
        None if task is None else validation.validate_name("task", task),
        None if queue is None else validation.validate_name("queue", queue),
        RECORD_STATES
        if state is None
        else (validation.validate_choice("state", state, RECORD_STATES),),
        None if order_key is None else validation.validate_key("order_key", order_key),
        None if partition_key is None else validation.validate_key("partition_key", partition_key),
        decode_headers(encode_headers(options.get("headers") or {})),
        since,
        until,
        MAX_JOB_ID if before is None else validation.validate_int("before", before, 1, MAX_JOB_ID),
        validation.validate_int("limit", options.get("limit", DEFAULT_LIMIT), 1, MAX_LIMIT),
        app_name,
    )


def _validate_text(text: object) -> str:
    # The value is not quoted, since a user may search for a secret.
    if not isinstance(text, str | None):
        raise ConfigurationError(f"text has the type {type(text).__name__}: pass a str")
    text = (text or "").strip()
    if len(text) > MAX_TEXT_LENGTH:
        raise ConfigurationError(
            f"text has {len(text):,} characters, over the limit of {MAX_TEXT_LENGTH:,}: "
            "search for a part of it"
        )
    # A lone surrogate, as from a command line that is not UTF-8, has no UTF-8 form.
    return text.encode(errors="replace").decode()


def _resolve_time(option: str, value: object, clock: StoreClock) -> float | None:
    """Return the Unix timestamp of a datetime, or of a duration before the store's time."""
    if value is None:
        return None
    if isinstance(value, int | float) and value > MAX_AGE_SECONDS:
        raise ConfigurationError(
            f"{option}={value!r:.30}: a number is an age in seconds. For a Unix timestamp, pass "
            "datetime.fromtimestamp(timestamp, UTC)"
        )
    if isinstance(value, timedelta | int | float):
        return clock.get_time() - validation.validate_duration(option, value)
    return validation.validate_datetime(option, value)
