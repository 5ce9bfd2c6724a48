"""Loads the SQL in statements/*.sql by name.

`-- name: x` starts a statement or a fragment, and `{x}` includes that fragment in another.
"""

import re
import sqlite3
from collections.abc import Iterator, Mapping
from pathlib import Path

from msgspec import json

_PLACEHOLDER = re.compile(r"\{(\w+)\}")


def fill_placeholders(sql: str, fragments: Mapping[str, str]) -> str:
    """Replace each `{name}` in `sql` that is a key of `fragments`, recursively."""

    def expand_match(match: re.Match[str]) -> str:
        name = match[1]
        return fill_placeholders(fragments[name], fragments) if name in fragments else match[0]

    return _PLACEHOLDER.sub(expand_match, sql)


def encode_json(value: object) -> str:
    """Return `value` as JSON text, for use as a statement's parameter."""
    return json.encode(value).decode()


def split_script(script: str) -> Iterator[str]:
    """Yield each statement of `script`. `executescript` would commit an open transaction."""
    statement = ""
    for line in script.splitlines(keepends=True):
        statement += line
        if sqlite3.complete_statement(statement):
            yield statement
            statement = ""


def _load_statements() -> dict[str, str]:
    sources = {}
    for path in (Path(__file__).parent / "statements").glob("*.sql"):
        _, *parts = re.split(r"^-- name: (\w+)\n", path.read_text("utf-8"), flags=re.MULTILINE)
        for name, text in zip(parts[::2], parts[1::2], strict=True):
            # Comments are removed, since a driver begins its transaction only if the first word
            # is INSERT, UPDATE or DELETE.
            sources[name] = re.sub(r"^ *--.*\n", "", text, flags=re.MULTILINE).strip()
    return {name: fill_placeholders(source, sources) for name, source in sources.items()}


SQL = _load_statements()
