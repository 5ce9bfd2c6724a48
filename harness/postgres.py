"""A temporary PostgreSQL server."""

import re
import signal
import uuid
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import urlsplit

from harness.ports import LOOPBACK
from harness.programs import find_program
from harness.server import Command, Server

USER = "postgres"
INSTALL_HINT = "`apt install postgresql` or `brew install postgresql`"
BIN_DIRECTORY_PATTERNS = (
    "usr/lib/postgresql/*/bin",
    "opt/homebrew/opt/postgresql*/bin",
    "usr/local/opt/postgresql*/bin",
)


class Postgres(Server):
    """A UTF-8 server at default durability. `settings` are as in postgresql.conf."""

    # PostgreSQL's "fast" shutdown; on SIGTERM it waits for its clients to disconnect.
    stop_signal = signal.SIGINT
    abort_signal = signal.SIGQUIT

    def __init__(self, settings: Mapping[str, object] | None = None) -> None:
        self._settings = dict(settings or {})

    def url(self, database: str = "postgres") -> str:
        return f"postgresql://{USER}@{LOOPBACK}:{self.port}/{database}"

    def create_database(self) -> str:
        """Create an empty database with a unique name, and return its URL."""
        name = f"scratch_{uuid.uuid4().hex}"
        self._execute_admin_statement("CREATE DATABASE {}", name)
        return self.url(name)

    def drop_database(self, url: str) -> None:
        """Drop a database, disconnecting its remaining clients."""
        self._execute_admin_statement(
            "DROP DATABASE IF EXISTS {} WITH (FORCE)", urlsplit(url).path[1:]
        )

    def _execute_admin_statement(self, statement: str, database: str) -> None:
        # Imported late, so that the rest of the harness works without the driver.
        from psycopg import connect, sql

        with connect(self.url(), autocommit=True) as connection:
            connection.execute(sql.SQL(statement).format(sql.Identifier(database)))

    def _prepare(self) -> Command:
        programs = _find_bin_directory()
        data = self.directory / "data"
        self._create_data_directory(programs, data)
        settings = {
            # Keeps shared memory files in our directory, so that a killed server leaks none.
            "dynamic_shared_memory_type": "mmap",
            **self._settings,
            "listen_addresses": LOOPBACK,
            "port": self.port,
            "unix_socket_directories": "",
        }
        flags = [f"--{name}={value}" for name, value in settings.items()]
        return [programs / "postgres", "-D", data, *flags]

    def _create_data_directory(self, programs: Path, data: Path) -> None:
        options = [f"--username={USER}", "--auth=trust", "--encoding=UTF8", "--locale=C"]
        self._run([programs / "initdb", *options, "--no-sync", data])

    def _is_ready(self, process_id: int) -> bool:
        try:
            lines = (self.directory / "data" / "postmaster.pid").read_text().splitlines()
        except FileNotFoundError:
            return False
        # A killed server leaves a stale file whose status is still "ready".
        return lines[:1] == [str(process_id)] and lines[-1].strip() == "ready"


class PostgresStandby(Postgres):
    """A streaming replica of `primary`, whose synchronous_standby_names makes it synchronous."""

    def __init__(self, primary: Postgres) -> None:
        super().__init__()
        self._primary = primary

    def add_host(self, primary_url: str) -> str:
        """Return a URL of the primary with this server as its second host."""
        primary_port = f":{self._primary.port}/"
        return primary_url.replace(primary_port, f"{primary_port[:-1]},{LOOPBACK}:{self.port}/")

    def promote(self) -> None:
        """Make this server the primary, and wait until it accepts writes."""
        self._run([_find_bin_directory() / "pg_ctl", "promote", "-D", self.directory / "data"])

    def _create_data_directory(self, programs: Path, data: Path) -> None:
        options = ["--write-recovery-conf", "--checkpoint=fast", "--no-sync"]
        self._run([programs / "pg_basebackup", "-d", self._primary.url(), *options, "-D", data])


def _find_bin_directory() -> Path:
    """Return the bin directory of the newest PostgreSQL installation.

    PATH is searched last, because it can hold a wrapper that switches user or selects a cluster.
    """
    candidates = [
        directory for pattern in BIN_DIRECTORY_PATTERNS for directory in Path("/").glob(pattern)
    ]
    installations = [directory for directory in candidates if (directory / "initdb").exists()]
    if installations:
        return max(
            installations, key=lambda directory: [*map(int, re.findall(r"\d+", str(directory)))]
        )
    return find_program("initdb", install=INSTALL_HINT).parent
