"""Validation of option values.

Each function returns the value in its stored form, or raises a ConfigurationError that names
`option`.
"""

import re
from collections.abc import Collection, Iterable
from datetime import datetime, timedelta
from reprlib import repr as short_repr

from sendoff.core.celery_hints import find_option_remedy
from sendoff.errors import ConfigurationError

type Duration = float | timedelta

MAX_DURATION = 100 * 365 * 86400.0
# A name and a key share one index entry, which PostgreSQL limits to 2,704 bytes.
MAX_NAME_BYTES = 255
MAX_KEY_BYTES = 1024
MAX_PRIORITY = 1_000_000_000
RESERVED_PREFIX = "sendoff:"

_AMQP_NAME = re.compile(r"[A-Za-z0-9_.:@#,/+ -]+")
_IDENTIFIER = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")


def validate_duration(option: str, value: object, *, positive: bool = False) -> float:
    """Return a number or timedelta as seconds. With `positive`, 0 is invalid."""
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise ConfigurationError(f"{option}={short_repr(value)}: pass seconds or a timedelta")
    if not 0 <= seconds <= MAX_DURATION or (positive and not seconds):
        minimum = "more than 0 s" if positive else "0 s or more"
        raise ConfigurationError(f"{option}={short_repr(value)}: pass {minimum}, up to 100 years")
    return float(seconds)


def validate_datetime(option: str, value: object) -> float:
    """Return an aware datetime as a Unix timestamp."""
    if not isinstance(value, datetime) or value.utcoffset() is None:
        raise ConfigurationError(
            f"{option}={value!r}: pass a datetime with a time zone, such as datetime.now(UTC)"
        )
    if not 1970 < value.year < 9999:
        raise ConfigurationError(f"{option}={value}: pass a time between 1971 and 9998")
    return value.timestamp()


def validate_int(option: str, value: object, minimum: int, maximum: int) -> int:
    """Return an integer from `minimum` to `maximum`, inclusive."""
    if isinstance(value, bool) or not isinstance(value, int) or not minimum <= value <= maximum:
        raise ConfigurationError(
            f"{option}={short_repr(value)}: pass an integer from {minimum:,} to {maximum:,}"
        )
    return int(value)


def validate_priority(value: object) -> int:
    """Return an integer whose magnitude is at most `MAX_PRIORITY`."""
    return validate_int("priority", value, -MAX_PRIORITY, MAX_PRIORITY)


def validate_name(option: str, value: object) -> str:
    """Return a printable string of 1 to `MAX_NAME_BYTES` bytes."""
    text = validate_key(option, value, MAX_NAME_BYTES)
    if not text.isprintable():
        raise ConfigurationError(
            f"{option}={short_repr(text)}: a name takes only printable characters"
        )
    return text


def validate_queue_name(option: str, value: object) -> str:
    """Return a name that does not start with `RESERVED_PREFIX`."""
    if (text := validate_name(option, value)).startswith(RESERVED_PREFIX):
        raise ConfigurationError(
            f'{option}={short_repr(text)} is invalid: the prefix "{RESERVED_PREFIX}" is reserved'
        )
    return text


def validate_identifier(option: str, value: object, max_length: int) -> str:
    """Return an ASCII name that is safe in paths, URLs and a broker's names."""
    if not isinstance(value, str) or len(value) > max_length or not _IDENTIFIER.fullmatch(value):
        raise ConfigurationError(
            f"{option}={short_repr(value)}: pass up to {max_length} ASCII letters, digits, dots, "
            "hyphens and underscores, beginning with a letter or a digit"
        )
    return value


def validate_amqp_name(option: str, value: object, max_length: int) -> str:
    """Return the name of an exchange or a queue that another program has declared on a broker."""
    if not isinstance(value, str) or len(value) > max_length or not _AMQP_NAME.fullmatch(value):
        raise ConfigurationError(
            f"{option}={short_repr(value)}: pass up to {max_length} ASCII letters, digits, spaces "
            "and characters from _.:@#,/+-"
        )
    return value


def validate_routing_key(option: str, value: object) -> str:
    """Return a key of up to `MAX_NAME_BYTES` bytes, which may be empty."""
    return "" if value == "" else validate_key(option, value, MAX_NAME_BYTES)


def validate_key(option: str, value: object, max_bytes: int = MAX_KEY_BYTES) -> str:
    """Return a non-empty string of up to `max_bytes` in UTF-8, with no NUL or lone surrogate."""
    if not isinstance(value, str) or not value:
        raise ConfigurationError(f"{option}={short_repr(value)}: pass a string that is not empty")
    encoded = value.encode(errors="replace")
    if len(encoded) > max_bytes:
        raise ConfigurationError(
            f"{option} is {len(encoded):,} bytes long: shorten it to {max_bytes:,}, or hash it"
        )
    if "\0" in value or encoded.decode() != value:
        raise ConfigurationError(
            f"{option}={short_repr(value)}: remove the NUL or the lone surrogate"
        )
    return encoded.decode()


def validate_choice[T: str](option: str, value: T, choices: Collection[str]) -> T:
    """Return `value` if it is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        choice_list = ", ".join(map(repr, choices))
        raise ConfigurationError(f"{option}={short_repr(value)}: pass one of {choice_list}")
    return value


def validate_option_names(names: Iterable[str], valid_names: Collection[str]) -> None:
    """Raise ConfigurationError for the first of `names` that is not in `valid_names`."""
    for option in names:
        if option not in valid_names:
            if remedy := find_option_remedy(option, valid_names):
                raise ConfigurationError(f"unknown option {option!r}, which is Celery's: {remedy}")
            raise ConfigurationError(
                f"unknown option {short_repr(option)}: {suggest_name(option, valid_names)}"
            )


def suggest_name(name: str, valid_names: Collection[str]) -> str:
    """Return a remedy for the misspelled `name`: its closest match, or else all `valid_names`."""
    from difflib import get_close_matches

    if matches := get_close_matches(name, valid_names, n=1):
        return f"did you mean {matches[0]!r}?"
    return f"choose from {', '.join(sorted(valid_names))}"
