"""Formats numbers and durations for display."""

from decimal import Decimal

_DURATION_UNITS = (("d", 86400), ("h", 3600), ("min", 60))


def format_duration(seconds: float) -> str:
    """Return `seconds` as an integer in the largest unit of which it is at least 2."""
    for unit, unit_seconds in _DURATION_UNITS:
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:,.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def format_precise_duration(seconds: float) -> str:
    """Like `format_duration`, but with tenths below 10 s and milliseconds below 1 s."""
    if seconds >= 10:
        return format_duration(seconds)
    return f"{seconds:.1f} s" if seconds >= 0.9995 else f"{format_number(seconds * 1000)} ms"


def format_number(number: float) -> str:
    """Return `number` with thousands separators, or with up to two decimals if it is below 10."""
    return f"{number:,.0f}" if number >= 10 else f"{round(max(number, 0), 2):g}"


def format_rate(rate: float) -> str:
    """Like `format_number`, but with two significant digits below 0.1, so that none becomes 0."""
    return f"{Decimal(f'{rate:.2g}'):f}" if 0 < rate < 0.1 else format_number(rate)


def format_count(count: float, noun: str, *, estimated: bool = False) -> str:
    """Return text such as "1 job", "2 jobs" or, if `estimated`, "about 2 jobs"."""
    return f"{'about ' if estimated else ''}{count:,.0f} {noun}{'' if count == 1 else 's'}"
