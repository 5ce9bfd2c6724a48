"""Dispatches to a command, and reports any error as one line and an exit code."""

import os
import re
import signal
import sys
from collections.abc import Callable
from io import TextIOWrapper
from itertools import pairwise
from typing import NoReturn

import cyclopts

from sendoff.cli.attachments import manage_attachments
from sendoff.cli.cancel import cancel_jobs
from sendoff.cli.dashboard import dashboard
from sendoff.cli.delete_queue import delete_queue
from sendoff.cli.demo.command import run_demo
from sendoff.cli.doctor import run_doctor
from sendoff.cli.enqueue import enqueue_jobs
from sendoff.cli.hub import hub
from sendoff.cli.jobs import list_jobs
from sendoff.cli.migrate import migrate_schema
from sendoff.cli.move import move_store
from sendoff.cli.pause import pause_queue
from sendoff.cli.purge import purge_jobs
from sendoff.cli.resume import resume_queue
from sendoff.cli.retry import retry_jobs
from sendoff.cli.routes import manage_routes
from sendoff.cli.run_now import run_jobs_now
from sendoff.cli.schedules import schedules
from sendoff.cli.search import search_jobs
from sendoff.cli.signal import send_signal
from sendoff.cli.status import show_status
from sendoff.cli.systemd import print_systemd_unit
from sendoff.cli.trace import show_trace
from sendoff.cli.why import show_explanation
from sendoff.cli.worker import worker
from sendoff.core.text import escape_control_characters
from sendoff.errors import Error

COMMANDS: dict[str, Callable[..., None]] = {
    "demo": run_demo,
    "worker": worker,
    "status": show_status,
    "jobs": list_jobs,
    "search": search_jobs,
    "why": show_explanation,
    "trace": show_trace,
    "doctor": run_doctor,
    "dashboard": dashboard,
    "enqueue": enqueue_jobs,
    "signal": send_signal,
    "retry": retry_jobs,
    "run-now": run_jobs_now,
    "cancel": cancel_jobs,
    "purge": purge_jobs,
    "attachments": manage_attachments,
    "pause": pause_queue,
    "resume": resume_queue,
    "delete-queue": delete_queue,
    "routes": manage_routes,
    "systemd": print_systemd_unit,
    "migrate": migrate_schema,
    "move": move_store,
}

_STORE_URL = re.compile(r"\s*(postgres(ql)?|sqlite)(\+\w+)?://", re.IGNORECASE)
_CREDENTIALS = re.compile(r"(?<=://).*(?=@)|(?<=password=).*")


def main(arguments: list[str] | None = None) -> None:
    """Run the command in `arguments`, or in `sys.argv`."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # A URL parsed as a task or queue name would be stored or printed with its password.
    for previous, argument in pairwise(["sendoff", *arguments]):
        if _STORE_URL.match(argument) and previous not in ("--url", "--from", "--to"):
            _exit_with_error(
                "a store's URL goes after --url or in SENDOFF_URL; a worker uses its App's", 2
            )
    parser = cyclopts.App(
        name="sendoff",
        help="A job queue that lives in your application's own database.",
        default_parameter=cyclopts.Parameter(negative=()),
        result_action="return_none",
        suppress_keyboard_interrupt=False,
    )
    for index, (name, command) in enumerate(COMMANDS.items()):
        config = cyclopts.config.Env("SENDOFF_", command=False) if command is worker else None
        parser.command(command, name=name, sort_key=index, config=config)
    parser.command(schedules)
    parser.command(hub)
    try:
        parser(arguments, print_error=False, exit_on_error=False)
        print(end="", flush=True)
    except cyclopts.CycloptsError as error:
        # The message may quote an argument that contains a password.
        _exit_with_error(f"{_CREDENTIALS.sub('***', _format_usage_error(error))} See --help.", 2)
    except Error as error:
        _exit_with_error(str(error), 1)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:
        # sys.exit would flush the closed pipe again, and print an error.
        os._exit(128 + signal.SIGPIPE)
    except OSError as error:  # For example, standard output is a file on a full disk.
        sys.stdout = None
        _exit_with_error(str(error), 1)


def _format_usage_error(error: cyclopts.CycloptsError) -> str:
    if isinstance(error, cyclopts.UnusedCliTokensError):
        return f'Unexpected argument "{" ".join(error.unused_tokens or ())}".'
    error.verbose = False
    return " ".join(str(error).split())


def _exit_with_error(message: str, exit_code: int) -> NoReturn:
    print(f"sendoff: {escape_control_characters(message)}", file=sys.stderr)
    sys.exit(exit_code)
