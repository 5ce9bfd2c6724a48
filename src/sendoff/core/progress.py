"""The progress that a handler reports, and its validation."""

from numbers import Integral, Real

from msgspec import Struct, json

from sendoff.core.text import escape_control_characters, truncate_text
from sendoff.errors import ConfigurationError

MAX_MESSAGE_LENGTH = 1000
# Every store and JSON parser represents counts up to this exactly.
MAX_COUNT = 2**53


class Progress(Struct, frozen=True):
    """The arguments of a job's last `set_progress` call."""

    completed: int | float
    total: int | float | None = None
    message: str | None = None


class ProgressUpdate(Struct):
    """Sets the progress of job `id` to the JSON text `progress`, if `claim_token` holds the job.

    With `is_completed`, it also applies to a job that `complete(tx=...)` has made done.
    """

    id: int
    claim_token: int
    progress: str
    is_completed: bool


def validate_count(name: str, value: object) -> float:
    """Return `value` as an int or a float. Raises ConfigurationError unless it is a count."""
    if isinstance(value, Real) and not isinstance(value, bool):
        count = int(value) if isinstance(value, Integral) else float(value)
        if 0 <= count <= MAX_COUNT:
            return count
    raise ConfigurationError(
        f"set_progress: {name} is invalid ({type(value).__name__}): pass a number from 0 to 2**53"
    )


def encode_progress(completed: float, total: float | None, message: str | None) -> str:
    """Return the JSON text to store, with `message` as one line of bounded length."""
    if message is not None:
        message = escape_control_characters(truncate_text(message, MAX_MESSAGE_LENGTH))
    return json.encode(Progress(completed, total, message)).decode()
