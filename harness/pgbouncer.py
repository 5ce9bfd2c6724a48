"""A temporary PgBouncer."""

import re
from pathlib import Path

from harness.ports import LOOPBACK, replace_port
from harness.postgres import USER, Postgres
from harness.programs import find_program
from harness.server import Command, Server

CONFIGURATION = """\
[databases]
* = host={host} port={server_port} user={user}

[pgbouncer]
listen_addr = {host}
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = {pool_mode}
max_client_conn = 500
"""


class PgBouncer(Server):
    """Pools every database of a running `Postgres`."""

    def __init__(self, postgres: Postgres, pool_mode: str = "transaction") -> None:
        self._pool_mode = pool_mode
        self._postgres = postgres

    def url(self, database: str = "postgres") -> str:
        return self.get_pooled_url(self._postgres.url(database))

    def get_pooled_url(self, url: str) -> str:
        """Turn a direct URL into one that goes through the pool."""
        return replace_port(url, self.port)

    def _prepare(self) -> Command:
        program = find_program(
            "pgbouncer",
            install="`apt install pgbouncer` or `brew install pgbouncer`",
            also_in=[Path("/usr/sbin")],
        )
        file = self.directory / "pgbouncer.ini"
        file.write_text(
            CONFIGURATION.format(
                host=LOOPBACK,
                port=self.port,
                server_port=self._postgres.port,
                user=USER,
                pool_mode=self._pool_mode,
            )
        )
        file.chmod(0o644)
        return [program, file]

    def _is_ready(self, process_id: int) -> bool:
        return re.search(rf"\[{process_id}\] LOG process up", self.log()) is not None
