"""Dumps and restores the schema of a PostgreSQL store, with pg_dump and pg_restore."""

import os
import subprocess
from contextlib import closing
from pathlib import Path

from psycopg.conninfo import make_conninfo

from sendoff.errors import ConfigurationError, StoreError
from sendoff.stores.postgres import schema
from sendoff.stores.postgres.base import ADMIN_TIMEOUT
from sendoff.stores.postgres.connections import ConnectionPool
from sendoff.stores.postgres.url import parse_url

_ADVANCE_JOB_IDS = b"SELECT setval('sendoff.jobs_id_seq', nextval('sendoff.jobs_id_seq') + $1)"


def dump_store(target: str, dump_path: Path) -> None:
    """Write one snapshot of the store at the URL `target` to the new file `dump_path`."""
    _run_program("pg_dump", target, "--format=custom", "--schema=sendoff", f"--file={dump_path}")


def restore_store(target: str, dump_path: Path, skipped_id_count: int) -> None:
    """Create the store at the URL `target`, whose next job id is `skipped_id_count` higher."""
    with closing(ConnectionPool(target)) as connections:
        if schema.read_version(connections, ADMIN_TIMEOUT):
            raise ConfigurationError(
                f"{connections.display_name} already has a store: pass an empty database as --url"
            )
        _run_program(
            "pg_restore", target, "--single-transaction", "--no-owner", str(dump_path.absolute())
        )
        connections.execute(_ADVANCE_JOB_IDS, [b"%d" % skipped_id_count], ADMIN_TIMEOUT)


def _run_program(program: str, url: str, *arguments: str) -> None:
    parameters, environment = parse_url(url), dict(os.environ)
    # Other users of the machine can read a command line.
    if password := parameters.pop("password", None):
        environment["PGPASSWORD"] = password
    if "," in parameters.get("host", ""):
        parameters.setdefault("target_session_attrs", "read-write")
    command = [program, "--no-password", f"--dbname={make_conninfo(**parameters)}", *arguments]
    try:
        subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    except FileNotFoundError:
        raise ConfigurationError(
            f"{program} is not on PATH: install the client programs of the server's version"
        ) from None
    except subprocess.CalledProcessError as error:
        raise StoreError(f"{program} failed: {' '.join(error.stderr.split())}") from None
