"""The parameter types that commands share, with strict parsers for their values."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Annotated

from cyclopts import Parameter, Token
from msgspec import DecodeError, json

from sendoff.core.job import MAX_JOB_ID
from sendoff.core.routing import Header
from sendoff.errors import ConfigurationError


def _create_converter(parse: Callable[[str], object], expected: str) -> Parameter:
    def convert(_: object, tokens: Sequence[Token]) -> object:
        try:
            return parse(tokens[0].value)
        except ValueError:
            raise ValueError(f"{tokens[0].value!r} is not {expected}.") from None

    return Parameter(converter=convert)


def _parse_job_id(text: str) -> int:
    if not 1 <= (job_id := int(text)) <= MAX_JOB_ID:
        raise ValueError
    return job_id


def _parse_timestamp(text: str) -> datetime:
    if (timestamp := datetime.fromisoformat(text)).tzinfo is None:
        raise ValueError
    return timestamp


def _parse_duration(text: str) -> float:
    unit_seconds = {"s": 1, "m": 60, "h": 3600, "d": 86400}
    return float(text[:-1]) * unit_seconds[text[-1]] if text[-1:] in unit_seconds else float(text)


def _parse_size(text: str) -> int:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMG])(i?)B?", text, re.IGNORECASE)):
        raise ValueError
    base: int = 1024 if match[3] else 1000
    return int(float(match[1]) * base ** ("KMG".index(match[2].upper()) + 1))


def _parse_time_or_age(text: str) -> datetime | float:
    with suppress(ValueError):
        return _parse_duration(text)
    return _parse_timestamp(text)


def parse_header(text: str) -> tuple[str, Header]:
    """Parse NAME=VALUE. The value is a JSON scalar if it is valid as one, and otherwise text."""
    name, separator, value = text.partition("=")
    if not separator:
        raise ConfigurationError(f"--header {text!r} has no value: write it like region=eu")
    with suppress(DecodeError):
        return name, json.decode(value, type=Header)
    return name, value


# Cyclopts's own converter rounds 1.5 to 2, which would select the wrong job.
Integer = Annotated[int, _create_converter(int, "an integer")]
JobId = Annotated[int, _create_converter(_parse_job_id, "a job id, as `sendoff jobs` lists it")]
Seconds = Annotated[
    float, _create_converter(_parse_duration, "a duration, such as 90, 30s, 5m, 2h or 7d")
]
Age = Seconds
Size = Annotated[int, _create_converter(_parse_size, "a size with a unit, such as 512MiB or 2GB")]
Timestamp = Annotated[
    datetime,
    _create_converter(
        _parse_timestamp, "a timestamp with a time zone, such as 2030-01-31T09:00+01:00"
    ),
]
TimeOrAge = Annotated[
    datetime | float,
    _create_converter(_parse_time_or_age, "an age such as 2h, or a timestamp with a time zone"),
]

Url = Annotated[
    str | None, Parameter(help="The store. By default $SENDOFF_URL, else sqlite:///sendoff.db.")
]
Flag = Annotated[bool, Parameter(show_default=False)]
AsJson = Annotated[Flag, Parameter(name="--json", help="Print JSON.")]
QueueName = Annotated[str, Parameter(help="The queue's name.")]
QueueFilter = Annotated[str | None, Parameter(help="Only this queue's jobs.")]
PartitionFilter = Annotated[str | None, Parameter(help="Only the jobs with this partition_key.")]
TaskFilter = Annotated[str | None, Parameter(help="Only this task's jobs.")]
