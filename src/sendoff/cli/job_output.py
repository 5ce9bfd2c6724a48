"""Formats jobs as table rows and as JSON, for `sendoff jobs` and `sendoff search`."""

from datetime import UTC, datetime

import msgspec
from msgspec.structs import asdict

from sendoff.cli.output import Preview
from sendoff.core.job import JobRecord
from sendoff.core.message import build_message_record, decode_message
from sendoff.core.search import build_excerpt
from sendoff.core.text import get_first_line, truncate_text
from sendoff.core.value_codec import HINTS_KEY

MAX_PREVIEW_LENGTH = 60

_TIME_FIELDS = ("created_at", "due_at", "expires_at", "started_at", "finished_at")


def build_table_row(job: JobRecord, time_text: str, search_text: str = "") -> tuple[object, ...]:
    """Return the id, queue, task, state, attempts, `time_text`, arguments and last error.

    The last two are shortened to the part that contains `search_text`.
    """
    error = get_first_line(job.failures[-1].error) if job.failures else ""
    state, arguments = str(job.state), job.payload
    if message := build_message_record(job):
        state = state if message.passage == state else f"{state} ({message.passage})"
        arguments = f"{message.routing_key} {bytes(decode_message(arguments).body).decode()}"
    elif (hints_index := arguments.rfind(f',"{HINTS_KEY}":')) > 0:
        arguments = arguments[:hints_index] + "}"
    previews = (
        Preview(
            build_excerpt(text, search_text, MAX_PREVIEW_LENGTH)
            or truncate_text(text, MAX_PREVIEW_LENGTH)
        )
        for text in (arguments, error)
    )
    return (job.id, job.queue, job.task, state, job.attempts, time_text, *previews)


def build_json_object(job: JobRecord) -> dict[str, object]:
    """Return the fields of `job` as `--json` prints them."""
    fields = asdict(job)
    fields["arguments"] = fields.pop("payload")
    return (
        fields
        | {name: format_timestamp(fields[name]) for name in _TIME_FIELDS}
        | {name: parse_json(fields[name]) for name in ("arguments", "headers", "context", "result")}
        | {"message": (message := build_message_record(job)) and asdict(message)}
        | {
            "failures": [
                asdict(failure) | {"at": format_timestamp(failure.at)} for failure in job.failures
            ]
        }
    )


def format_timestamp(seconds: float | None) -> str | None:
    """Return a Unix timestamp in ISO 8601, or None for None."""
    if seconds is None:
        return None
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")


def parse_json(text: str | None) -> object:
    """Return stored JSON `text` as a value that `--json` prints unquoted."""
    try:
        # Raw JSON preserves the precision of its numbers.
        return text and msgspec.json.decode(text, type=msgspec.Raw)
    except msgspec.DecodeError, RecursionError:  # The row was edited, and is not valid JSON.
        return text
