"""`sendoff systemd`: prints a service unit for a worker."""

import getpass
import os
import re
import sys
from math import ceil
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from sendoff.app.options import MAX_CONCURRENCY
from sendoff.cli.loading import DJANGO_MODULE, load_app
from sendoff.cli.options import Integer, Seconds
from sendoff.cli.worker import MAX_PROCESS_COUNT
from sendoff.core import validation
from sendoff.errors import ConfigurationError
from sendoff.worker.config import DEFAULT_GRACE

# Seconds added to the grace period, in which handlers clean up and the last outcomes are stored.
STOP_MARGIN = 10

UNIT_TEMPLATE = """\
[Unit]
Description=Sendoff worker for {target}
Wants=network-online.target
After=network-online.target postgresql.service
# Restart without limit during a database outage.
StartLimitIntervalSec=0

[Service]
Type=exec
User={user}
WorkingDirectory={directory}
# {environment_note}
EnvironmentFile={optional}/etc/sendoff/{name}.env
ExecStart={command}
Restart=always
RestartSec=2
# The worker stops its own processes, and replaces one that runs out of memory.
KillMode=mixed
OOMPolicy=continue
TimeoutStopSec={stop_timeout}

[Install]
WantedBy=multi-user.target"""


def print_systemd_unit(
    target: Annotated[str, Parameter(name="MODULE:APP")],
    /,
    *,
    queues: str | None = None,
    processes: Integer | None = None,
    max_concurrency: Integer | None = None,
    grace: Seconds = DEFAULT_GRACE,
    metrics_port: Integer | None = None,
    user: str | None = None,
) -> None:
    """Print a systemd unit that runs `sendoff worker` in this directory, with this Python.

    Parameters
    ----------
    target
        The App, such as shop.tasks:app. The other options are passed to the worker.
    user
        The account that runs it. By default, the current user.
    """
    load_app(target)
    options = {
        "--queues": queues,
        "--processes": processes
        if processes is None
        else validation.validate_int("--processes", processes, 1, MAX_PROCESS_COUNT),
        "--max-concurrency": max_concurrency
        if max_concurrency is None
        else validation.validate_int("--max-concurrency", max_concurrency, 1, MAX_CONCURRENCY),
        "--grace": None
        if grace == DEFAULT_GRACE
        else validation.validate_duration("--grace", grace),
        "--metrics-port": metrics_port
        if metrics_port is None
        else validation.validate_int("--metrics-port", metrics_port, 1, 65535),
    }
    flags = [f"{name}={value}" for name, value in options.items() if value is not None]
    arguments = [
        argument.replace("$", "$$") for argument in ("-m", "sendoff", "worker", target, *flags)
    ]
    # The URL may contain a password, and unit files are world-readable.
    needs_url = "SENDOFF_URL" in os.environ
    module = target.partition(":")[0]
    # Every Django project has the same target, but needs its own environment file.
    project = Path.cwd().name if module == DJANGO_MODULE else module
    print(
        UNIT_TEMPLATE.format(
            target=_escape_value(target),
            user=_escape_value(user or getpass.getuser()),
            directory=_escape_value(str(Path.cwd())),
            environment_note="SENDOFF_URL must be set here."
            if needs_url
            else "For SENDOFF_URL and secrets.",
            optional="" if needs_url else "-",
            name=re.sub(r"[^A-Za-z0-9]+", "-", project).strip("-"),
            command=" ".join(map(_quote_argument, [sys.executable, *arguments])),
            stop_timeout=ceil(grace) + STOP_MARGIN,
        )
    )


def _escape_value(text: str) -> str:
    if not text.isprintable() or text != text.strip() or text.endswith("\\"):
        raise ConfigurationError(f"a systemd unit cannot hold {text!r}: rename it")
    return text.replace("%", "%%")


def _quote_argument(text: str) -> str:
    if re.fullmatch(r"[\w./:=,-]+", text):
        return text
    return _escape_value('"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"')
