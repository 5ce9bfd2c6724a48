"""Renders templates and loads static files. `_sanitize_value` filters every rendered value."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from hashlib import sha256
from importlib.resources import files
from typing import NamedTuple
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape
from msgspec import DecodeError, json

from sendoff.core.job import UNSTARTED_STATES
from sendoff.core.message import decode_message, is_message
from sendoff.core.search import build_excerpt
from sendoff.core.text import escape_control_characters, get_first_line, truncate_text
from sendoff.core.validation import RESERVED_PREFIX
from sendoff.dashboard.totals import get_display_state
from sendoff.monitoring import formatting
from sendoff.monitoring.partitions import are_ready_jobs_paused

MAX_PREVIEW_LENGTH = 160
MAX_DOCUMENT_LENGTH = 100_000

_PASSWORD = re.compile(r'(://[^\s/:"]*:)[^\s/"]+(?=@)|([?& ]password=)[^\s&"]+', re.IGNORECASE)
_MEDIA_TYPES = {
    "style.css": "text/css",
    "live.js": "text/javascript",
    "icon.svg": "image/svg+xml",
}


class Asset(NamedTuple):
    """A static file."""

    content: bytes
    media_type: str


ASSETS = {
    name: Asset(files(__package__).joinpath("static", name).read_bytes(), media_type)
    for name, media_type in _MEDIA_TYPES.items()
}
_ASSET_VERSION = sha256(b"".join(asset.content for asset in ASSETS.values())).hexdigest()[:12]


def render_template(template: str, **context: object) -> str:
    """Return the HTML of `template`, which is a file name without its extension."""
    return _environment.get_template(f"{template}.html").render(context)


def build_link(page: str, /, **query: object) -> str:
    """Return a relative URL of `page`. Empty values in `query` are omitted."""
    query_string = urlencode({name: value for name, value in query.items() if value})
    return f"{page or './'}?{query_string}" if query_string else page or "./"


def _sanitize_value(value: object) -> object:
    if not isinstance(value, str) or isinstance(value, Markup):
        return value
    return escape_control_characters(_mask_passwords(value), keep="\n")


def _mask_passwords(text: str) -> str:
    return _PASSWORD.sub(r"\1\2***", text)


def _format_inline_code(text: str) -> Markup:
    """Escape `text`, and wrap its backtick-quoted parts in <code> elements."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(_sanitize_value(text))))


def _format_preview(payload: str, search_text: str = "") -> str:
    if is_message(payload):
        with suppress(DecodeError):  # A preview record truncates a long payload.
            message = decode_message(payload)
            payload = f"{message.exchange} · {message.key} · {bytes(message.body).decode()}"
    text = _mask_passwords(payload if search_text else payload[:MAX_DOCUMENT_LENGTH])
    if excerpt := build_excerpt(text, search_text, MAX_PREVIEW_LENGTH):
        return excerpt
    return text if len(text) <= MAX_PREVIEW_LENGTH else f"{text[:MAX_PREVIEW_LENGTH]}…"


def _format_json(text: str) -> str:
    with suppress(DecodeError, RecursionError):  # The row was edited, and is not valid JSON.
        text = json.format(text, indent=2)
    return truncate_text(_mask_passwords(text), MAX_DOCUMENT_LENGTH)


def _format_timestamp(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S} UTC"


_environment = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    finalize=_sanitize_value,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_environment.globals |= {
    # A URL is already percent-encoded, and masking would change its target.
    "build_link": lambda page, /, **query: escape(build_link(page, **query)),
    "format_count": formatting.format_count,
    "are_ready_jobs_paused": are_ready_jobs_paused,
    "get_display_state": get_display_state,
    "asset_version": _ASSET_VERSION,
    "UNSTARTED_STATES": UNSTARTED_STATES,
    "RESERVED_PREFIX": RESERVED_PREFIX,
}
_environment.filters |= {
    "number": formatting.format_number,
    "rate": formatting.format_rate,
    "duration": formatting.format_duration,
    "precise_duration": formatting.format_precise_duration,
    "first_line": get_first_line,
    "inline_code": _format_inline_code,
    "preview": _format_preview,
    "pretty_json": _format_json,
    "timestamp": _format_timestamp,
}
