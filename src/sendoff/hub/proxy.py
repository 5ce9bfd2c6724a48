"""Support for a reverse proxy in front of the hub: its path prefix and its read timeout."""

import re
from typing import Any

from msgspec import Raw, json

from sendoff.errors import ConfigurationError

# Ends a long poll before the 60 s read timeout that nginx and most load balancers have by default.
MAX_LONG_POLL_DURATION = 55

_PATH_PREFIX = re.compile(r"(/[\w~%:@+=-][\w.~%:@+=-]*)*", re.ASCII)


def parse_path_prefix(name: str, text: str) -> str:
    """Return `text` without a trailing slash. `name` is the option or header that it came from."""
    prefix = text.removesuffix("/")
    if not _PATH_PREFIX.fullmatch(prefix):
        raise ConfigurationError(f'{name}={text!r} is not a URL path: write it like "/hub"')
    return prefix


def prefix_attachment_urls(event: Raw, prefix: str) -> Raw:
    """Put `prefix` in front of the `url` of each of the event's attachments."""
    attributes = json.decode(event, type=dict[str, Raw])
    if not (text := json.decode(attributes.get("attachments", b"null"))):
        return event
    links: dict[str, dict[str, Any]] = json.decode(text)
    for link in links.values():
        link["url"] = prefix + link["url"]
    return Raw(json.encode(attributes | {"attachments": json.encode(links).decode()}))
