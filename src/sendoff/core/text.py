"""Converts users' text and exceptions to bounded plain text that is safe to store and log."""

import re
from collections.abc import Sequence
from types import TracebackType

from sendoff.core.tracebacks import format_traceback

MASK = "***"
# A shorter secret is masked only as a whole word, so that the text around it stays readable.
MIN_EMBEDDED_SECRET_LENGTH = 4
MAX_ERROR_LENGTH = 16_000
MAX_SUMMARY_LENGTH = 300
# Fits the longest file path, and survives the truncation to MAX_ERROR_LENGTH.
MAX_LONG_SUMMARY_LENGTH = 7000

_INTERNAL_PACKAGES = ("sendoff.worker", "sendoff.core")


class LongSummaryError(Exception):
    """The base of errors whose remedy contains a path, which `format_exception` must not cut."""


def escape_control_characters(text: str, keep: str = "") -> str:
    """Escape the control characters not in `keep`, to prevent terminal and log injection."""
    if text.isprintable():
        return text
    return "".join(
        character if character.isprintable() or character in keep else ascii(character)[1:-1]
        for character in text
    )


def truncate_text(text: str, limit: int) -> str:
    """Return `text`, with its middle replaced by an ellipsis if it exceeds `limit` characters."""
    if len(text) <= limit:
        return text
    part_length = (limit - 5) // 2
    return f"{text[:part_length]} ... {text[-part_length:]}"


def mask_secrets(text: str, secrets: Sequence[str]) -> str:
    """Return `text` with each of `secrets` replaced by MASK."""
    for secret in secrets:
        if len(secret) >= MIN_EMBEDDED_SECRET_LENGTH:
            text = text.replace(secret, MASK)
        else:
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", MASK, text)
    return text


def format_exception(error: BaseException, secrets: Sequence[str] = ()) -> str:
    """Return a one-line summary and the traceback, even if the exception's `__str__` raises.

    `secrets` are masked before the text is truncated, which could split one.
    """
    summary = type.__dict__["__name__"].__get__(type(error))
    traceback_text = ""
    try:
        if message := str(error):
            summary = f"{summary}: {mask_secrets(message, secrets)}"
        if error.__traceback__:
            traceback_text = format_traceback(error, _skip_internal_frames(error))
    except BaseException:
        summary = f"{summary} (it cannot be printed)"
    is_long = issubclass(type(error), LongSummaryError)
    limit = MAX_LONG_SUMMARY_LENGTH if is_long else MAX_SUMMARY_LENGTH
    first_line = truncate_text(escape_control_characters(truncate_text(summary, limit)), limit)
    lines = truncate_text(mask_secrets(traceback_text, secrets), MAX_ERROR_LENGTH).splitlines()
    return truncate_text(
        "\n".join([first_line, *map(escape_control_characters, lines)]), MAX_ERROR_LENGTH
    )


def _skip_internal_frames(error: BaseException) -> TracebackType | None:
    """Return the traceback without the worker's leading frames, unless it has no others."""
    frame_entry = error.__traceback__
    while frame_entry and frame_entry.tb_frame.f_globals.get("__package__") in _INTERNAL_PACKAGES:
        frame_entry = frame_entry.tb_next
    return frame_entry or error.__traceback__


def get_first_line(text: str) -> str:
    """Return `text` up to its first newline."""
    return text.partition("\n")[0]
