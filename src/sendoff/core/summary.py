"""Shortens JSON text for the history. PostgreSQL repeats `summarize_json` in history.sql."""

from json.decoder import scanstring  # type: ignore[attr-defined]

from msgspec import json

from sendoff.core.masking import Masker, mask_url_passwords

MAX_SUMMARY_BYTES = 1024
# In text that exceeds MAX_SUMMARY_BYTES, longer strings are cut to this many characters.
MAX_STRING_LENGTH = 100
# Ends a string that was cut, and is the only key of a summary that is just a prefix.
ELLIPSIS = "..."


def summarize_json(text: str, masker: Masker) -> str:
    """Return the JSON `text` masked, and in at most MAX_SUMMARY_BYTES bytes of valid JSON.

    Long strings are cut first, so that a short value that follows a long one stays searchable.
    """
    if _is_within_limit(text):
        # A mask can be longer than its value.
        return _shorten_json(masker.mask_json(text))
    # A cut within a URL's password would leave a part that cannot be recognized.
    summary = _shorten_json(text := mask_url_passwords(text))
    # A name precedes its value, so only a summary that has a sensitive name can have its value.
    return _shorten_json(masker.mask_json(text)) if masker.may_have_secrets(summary) else summary


def _shorten_json(text: str) -> str:
    if _is_within_limit(text) or _is_within_limit(text := _cut_strings(text)):
        return text
    text = text[:MAX_SUMMARY_BYTES]
    while len(summary := json.encode({ELLIPSIS: text})) > MAX_SUMMARY_BYTES:
        text = text[: len(text) * MAX_SUMMARY_BYTES // len(summary) - 1]
    return summary.decode()


def _is_within_limit(text: str) -> bool:
    return len(text) <= MAX_SUMMARY_BYTES and len(text.encode()) <= MAX_SUMMARY_BYTES


def _cut_strings(text: str) -> str:
    """Cut the long strings of `text`. It stops once the result exceeds MAX_SUMMARY_BYTES."""
    result, index = "", 0
    while len(result) <= MAX_SUMMARY_BYTES and (start := text.find('"', index)) >= 0:
        try:
            value, end = scanstring(text, start + 1)
        except ValueError:
            break
        # A name stays whole, since its end may be what marks its value as sensitive.
        if len(value) > MAX_STRING_LENGTH and not text[end : end + 20].lstrip().startswith(":"):
            # A lone surrogate, which JSON can escape, has no UTF-8 form.
            prefix = value[:MAX_STRING_LENGTH].encode(errors="replace").decode()
            result += text[index:start] + json.encode(prefix + ELLIPSIS).decode()
        else:
            result += text[index:end]
        index = end
    return result + text[index : index + MAX_SUMMARY_BYTES + 1]
