"""Parses a store's URL and opens its backend. Errors omit the URL, which may hold a password."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

from sendoff.errors import ConfigurationError
from sendoff.stores.protocol import Store

DEFAULT_URL = "sqlite:///sendoff.db"

# A driver's name, as in SQLAlchemy's postgresql+asyncpg://, is accepted and ignored.
_URL_PATTERN = re.compile(r"([a-z][a-z0-9]*)(?:\+\w+)?://(.*)", re.IGNORECASE)
# SQLAlchemy passes these parameters to the application's connections. None selects a file.
_SQLITE_DRIVER_QUERY = re.compile(
    r"\?(?:(?:timeout|check_same_thread|isolation_level|detect_types|cached_statements)"
    r"=[\w.]*(?:&|$))+$"
)
_URL_EXAMPLES = "sqlite:///jobs.db, postgresql://user@host/name or memory://"


class StoreUrl(NamedTuple):
    """A parsed store URL. `target` is the file's absolute path on SQLite, and otherwise the URL."""

    backend: Literal["memory", "sqlite", "postgresql"]
    target: str
    # Returns `target` with the current credentials, if they rotate.
    get_url: Callable[[], str] | None = None

    def __repr__(self) -> str:
        return f"<{self.backend} store URL>"

    @property
    def url(self) -> str:
        """The normalized URL, including any credentials."""
        return f"sqlite:///{self.target}" if self.backend == "sqlite" else self.target

    def open_store(self) -> Store:
        """Import the backend and return a new store, which connects on first use."""
        if self.backend == "memory":
            from sendoff.stores.sqlite.memory import MemoryStore

            return MemoryStore()
        if self.backend == "sqlite":
            from sendoff.stores.sqlite.store import SqliteStore

            return SqliteStore(Path(self.target))
        try:
            from sendoff.stores.postgres.connections import ConnectionPool
            from sendoff.stores.postgres.store import PostgresStore
        except ImportError as error:
            raise ConfigurationError(
                'PostgreSQL needs psycopg: install Sendoff with its extra, as "sendoff[postgres]"'
            ) from error
        return PostgresStore(ConnectionPool(self.target, self.get_url))


def parse_store_url(url: str | None) -> StoreUrl:
    """Parse `url`. None selects SENDOFF_URL, or DEFAULT_URL if that variable is unset."""
    if url is None:
        url = os.environ.get("SENDOFF_URL", DEFAULT_URL)
        if not url.strip():
            raise ConfigurationError(
                f"SENDOFF_URL is set but empty: set it to a URL like {_URL_EXAMPLES}, "
                f"or unset it to use {DEFAULT_URL}"
            )
    if not isinstance(url, str) or not (match := _URL_PATTERN.fullmatch(url.strip())):
        raise ConfigurationError(
            f"the store's URL has no scheme: pass a string like {_URL_EXAMPLES}"
        )
    scheme, remainder = match[1].lower(), match[2]
    if "\0" in remainder:  # libpq would silently ignore the text after it.
        raise ConfigurationError("the store's URL contains a NUL character: remove it")
    if scheme == "memory":
        return StoreUrl("memory", "memory://")
    if scheme in ("postgresql", "postgres"):
        return StoreUrl("postgresql", f"postgresql://{remainder}")
    if scheme != "sqlite":
        raise ConfigurationError(f"Sendoff has no store for {scheme}://: use {_URL_EXAMPLES}")
    remainder = _SQLITE_DRIVER_QUERY.sub("", remainder)
    if remainder in ("", "/", "/:memory:", ":memory:"):
        raise ConfigurationError(
            "the SQLite URL names no file: use sqlite:///jobs.db, or memory:// for no file at all"
        )
    if not remainder.startswith("/") or "?" in remainder:
        raise ConfigurationError(
            "a SQLite URL is three slashes and a path, with no parameters: "
            "write sqlite:///relative.db or sqlite:////absolute.db"
        )
    return StoreUrl("sqlite", _resolve_path(remainder[1:]))


def _resolve_path(path: str) -> str:
    """Make `path` absolute, so that a change of directory cannot split the jobs over two files."""
    try:
        resolved = str(Path(path).expanduser().resolve())
    except RuntimeError:
        raise ConfigurationError(
            "the SQLite URL's path starts with the home directory of an unknown user: write the "
            "absolute path, as in sqlite:////var/lib/jobs.db"
        ) from None
    if resolved[-1].isspace():
        raise ConfigurationError("the SQLite URL's file name ends with white space: remove it")
    return resolved
