"""Parses cron expressions and computes their due times, in seconds since the epoch."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import lru_cache
from itertools import takewhile
from typing import cast, override
from zlib import crc32

from cronsim import CronSim, CronSimError
from msgspec import json

from sendoff.core import validation
from sendoff.core.job import InsertBatch
from sendoff.core.message import is_message
from sendoff.core.recurrence import INTERVAL_PREFIX, Interval, MissedRunPolicy, Recurrence
from sendoff.errors import ConfigurationError

CRON_ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_WEEKDAY_NAMES = ("sun", "mon", "tue", "wed", "thu", "fri", "sat")
_WEEKDAY_NUMBERS = {
    **{str(number): number for number in range(8)},
    **{name: number for number, name in enumerate(_WEEKDAY_NAMES)},
}
# The name that `str` gives a `datetime.timezone`.
_FIXED_OFFSET = re.compile(r"UTC([+-])([01][0-9]|2[0-3]):([0-5][0-9])")


def parse_recurrence(
    expression: str | timedelta, tz: str | tzinfo, missed: MissedRunPolicy
) -> Recurrence:
    """Return the due times of a cron expression in the time zone `tz`, or of an interval."""
    if isinstance(expression, timedelta):
        _resolve_time_zone(tz)
        return Interval(expression, missed)
    text = validation.validate_key("cron expression", expression)
    if text.lower().split()[:1] == [INTERVAL_PREFIX]:
        _resolve_time_zone(tz)
        return Interval(text, missed)
    return CronExpression(text, tz, missed)


# Stored schedules share few expressions, and parsing one costs more than evaluating it.
parse_stored_recurrence = lru_cache(1024)(parse_recurrence)


class CronExpression(Recurrence):
    """A cron expression in the time zone `tz`."""

    def __init__(self, expression: str, tz: str | tzinfo, missed: MissedRunPolicy) -> None:
        super().__init__(missed)
        text = validation.validate_key("cron expression", expression).strip().lower()
        if text.startswith("@"):
            text = CRON_ALIASES[validation.validate_choice("cron expression", text, CRON_ALIASES)]
        fields = text.split()
        self.expression = " ".join(fields)
        self.zone = _resolve_time_zone(tz)
        # cronsim handles DST changes only without a seconds field, so seconds are added here.
        try:
            fields[-1:] = map(_expand_wrapping_weekdays, fields[-1:])
            self._minute_expression = " ".join(fields[-5:])
            parsed = CronSim(" ".join(fields), datetime(2000, 1, 1, tzinfo=UTC))
            next(parsed)
        except (CronSimError, StopIteration) as error:
            raise ConfigurationError(
                f"cron expression {expression!r} is not valid ({str(error) or 'it never fires'}): "
                'write minute, hour, day, month and weekday, like "30 2 * * *"'
            ) from None
        self._seconds = sorted(parsed.seconds)

    @override
    def get_next_run(self, timestamp: float) -> float:
        return next(self._iterate_runs_after(timestamp))

    @override
    def get_latest_run(self, after: float, now: float) -> float | None:
        window = 2.0
        while True:
            start = max(after, now - window)
            run_times = list(
                takewhile(lambda run_at: run_at <= now, self._iterate_runs_after(start))
            )
            if run_times or start == after:
                return max(run_times, default=None)
            window *= 8

    def _iterate_runs_after(self, timestamp: float) -> Iterator[float]:
        for minute in CronSim(
            self._minute_expression, datetime.fromtimestamp(timestamp - 60, self.zone)
        ):
            start = minute.timestamp()
            yield from (start + second for second in self._seconds if start + second > timestamp)


def _expand_wrapping_weekdays(field: str) -> str:
    """Rewrite ranges that reach or pass Sunday, such as "sat-sun" and "fri-mon", as lists."""

    def expand_range(term: str) -> str:
        if not (match := re.fullmatch(r"(\w+)-(\w+)(?:/([1-9][0-9]{0,3}))?", term)):
            return term
        first, last = map(_WEEKDAY_NUMBERS.get, match.group(1, 2))
        if first is None or last is None or first <= last:
            return term
        return ",".join(str(day % 7) for day in range(first, last + 8, int(match[3] or 1)))

    return ",".join(map(expand_range, field.split(",")))


def compute_fingerprint(batch: InsertBatch) -> str:
    """Return a hash of a schedule's job that is the same in every process."""
    arguments = json.decode(batch.payloads[0])
    if is_message(batch.payloads[0]):
        arguments.pop("nonce", None)
    attributes = batch.attributes
    identity = [
        attributes.queue,
        attributes.order_key,
        attributes.headers,
        attributes.delay,
        _sort_recursively(arguments),
        # Omitted if unset, since stored schedules' names contain the hash.
        *filter(None, [attributes.partition_key, attributes.debounce_key]),
    ]
    return f"{crc32(json.encode(identity)):08x}"


def _sort_recursively(value: object) -> object:
    # A set's order differs from process to process.
    if isinstance(value, dict):
        return {name: _sort_recursively(value[name]) for name in sorted(value)}
    return (
        sorted(map(_sort_recursively, value), key=json.encode) if isinstance(value, list) else value
    )


def _resolve_time_zone(tz: str | tzinfo) -> tzinfo:
    if isinstance(tz, timezone):
        return tz
    if isinstance(tz, str) and (match := _FIXED_OFFSET.fullmatch(tz)):
        offset = timedelta(hours=int(match[2]), minutes=int(match[3]))
        return timezone(offset if match[1] == "+" else -offset)
    from zoneinfo import ZoneInfo  # It is slow to import, and few programs need it.

    if isinstance(tz, tzinfo):
        # A pytz zone gives wrong offsets outside its own localize(), so zones are used by name.
        name = getattr(tz, "zone", None) or getattr(tz, "key", None)
        with suppress(KeyError, ValueError, TypeError, OSError):
            return tz if isinstance(tz, ZoneInfo) else ZoneInfo(cast(str, name))
        return tz
    try:
        return ZoneInfo(tz)
    except KeyError, ValueError, TypeError, OSError:
        raise ConfigurationError(
            f'tz={tz!r} is not a known time zone: pass a name like "Europe/Berlin"'
        ) from None
