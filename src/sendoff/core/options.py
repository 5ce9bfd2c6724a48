"""The single declaration of each job option.

`using()`, Django's tasks, the flags of `sendoff enqueue` and its JSON Lines input derive from
`JOB_OPTIONS`, and the stores derive their inserts from `JobAttributes`. A new option needs an
entry here, a field there, and a key in the TypedDicts of `sendoff.app.options`.
"""

from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Annotated, Any, NamedTuple

from msgspec import Meta

from sendoff.core import validation
from sendoff.core.headers import encode_headers
from sendoff.core.job import JobAttributes
from sendoff.core.routing import Header
from sendoff.errors import ConfigurationError

# Values of `JobAttributes` fields, by field name.
type AttributeChanges = dict[str, Any]

AwareDatetime = Annotated[datetime, Meta(tz=True)]


class JobOption(NamedTuple):
    """An option that is stored with a job.

    `parse` takes the option's name and value, validates the value and returns the attributes that
    it sets. `json_type` is the value's type in JSON input, and `description` is its CLI help.
    """

    parse: Callable[[str, Any], AttributeChanges]
    json_type: Any
    description: str


def _parse_queue(name: str, value: object) -> AttributeChanges:
    return {name: validation.validate_queue_name(name, value)}


def _parse_priority(name: str, value: object) -> AttributeChanges:
    return {name: validation.validate_priority(value)}


def _parse_key(name: str, value: object) -> AttributeChanges:
    return {name: None if value is None else validation.validate_key(name, value)}


def _parse_delay(name: str, value: object) -> AttributeChanges:
    if value is None:
        return {name: None}
    return {name: validation.validate_duration(name, value), "at": None}


def _parse_duration(name: str, value: object) -> AttributeChanges:
    return {name: None if value is None else validation.validate_duration(name, value)}


def _parse_start_time(name: str, value: object) -> AttributeChanges:
    if value is None:
        return {name: None}
    return {name: validation.validate_datetime(name, value), "delay": None}


def _parse_expiry(name: str, value: object) -> AttributeChanges:
    if isinstance(value, datetime):
        return {"expires_at": validation.validate_datetime(name, value), "expires_in": None}
    duration = None if value is None else validation.validate_duration(name, value)
    return {"expires_in": duration, "expires_at": None}


def _parse_headers(name: str, value: Any) -> AttributeChanges:
    return {name: encode_headers(value) if value else None}


JOB_OPTIONS = {
    "queue": JobOption(
        _parse_queue, str, "By default, the queue that the task's jobs have used so far."
    ),
    "priority": JobOption(_parse_priority, int, "Jobs with a higher priority start first."),
    "order_key": JobOption(_parse_key, str, "Jobs with the same key run one at a time, in order."),
    "partition_key": JobOption(
        _parse_key,
        str,
        "Workers serve the keys of a queue round-robin, such as one for each tenant.",
    ),
    "idempotency_key": JobOption(_parse_key, str, "Enqueues with the same key create one job."),
    "delay": JobOption(_parse_delay, float, "Seconds to wait before the job may start."),
    "at": JobOption(
        _parse_start_time,
        AwareDatetime,
        "The earliest start time, with a zone, such as 2030-01-31T09:00:00+01:00.",
    ),
    "expires": JobOption(
        _parse_expiry,
        float | AwareDatetime,
        "Seconds after which the job is dead if it has not started.",
    ),
    "debounce_key": JobOption(
        _parse_key,
        str,
        "Enqueues with the same key collapse into one job with the latest arguments.",
    ),
    "debounce_delay": JobOption(
        _parse_duration, float, "Seconds from a debounce key's last enqueue to the job's start."
    ),
    "debounce_max_delay": JobOption(
        _parse_duration, float, "The most seconds from a debounce key's first enqueue to the start."
    ),
    "headers": JobOption(_parse_headers, dict[str, Header], "Metadata for the handler."),
}
# Options of the enqueue call, which exist only in Python and set no attribute directly.
CALL_OPTION_NAMES = ("tx", "block_for", "attachments")
OPTION_NAMES = (*JOB_OPTIONS, *CALL_OPTION_NAMES)


def build_attribute_changes(options: Mapping[str, Any]) -> AttributeChanges:
    """Validate `options` and return the attributes that they set. None clears an earlier value."""
    changes: AttributeChanges = {}
    for name, value in options.items():
        if option := JOB_OPTIONS.get(name):
            changes |= option.parse(name, value)
        elif name not in CALL_OPTION_NAMES:
            validation.validate_option_names([name], OPTION_NAMES)
    if "debounce_key" in changes and changes["debounce_key"] is None:
        changes = {"debounce_delay": None, "debounce_max_delay": None} | changes
    if "at" in options and options["at"] is not None and options.get("delay") is not None:
        raise ConfigurationError("`delay` and `at` are mutually exclusive: pass only one")
    return changes


def validate_expiry(attributes: JobAttributes) -> None:
    """Raise ConfigurationError if the job would expire before it becomes due."""
    if attributes.expires_in is None and attributes.expires_at is None:
        return
    pairs = (attributes.delay, attributes.expires_in), (attributes.at, attributes.expires_at)
    for due, expiry in pairs:
        if due and expiry is not None and expiry <= due:
            raise ConfigurationError(
                "the job would expire before it is due: `expires` is measured from the enqueue, "
                "so add the delay to it"
            )
