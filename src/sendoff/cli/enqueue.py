"""`sendoff enqueue`: enqueues jobs from JSON arguments or a JSON Lines file."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import make_dataclass
from typing import Annotated, Any

from cyclopts import Parameter
from rich.console import Console
from rich.progress import Progress

from sendoff.app.client import get_state
from sendoff.app.producer import DEFAULT_BLOCK_FOR
from sendoff.cli.connection import open_client
from sendoff.cli.job_input import JobInputParser, read_lines
from sendoff.cli.loading import load_app
from sendoff.cli.options import AsJson, Integer, Seconds, Timestamp, Url
from sendoff.cli.output import print_json, print_note
from sendoff.core.job import InsertBatch, InsertResult
from sendoff.core.options import JOB_OPTIONS, AwareDatetime
from sendoff.errors import ConfigurationError, Error, InvalidJob
from sendoff.monitoring.formatting import format_count
from sendoff.runtime.operations import run_operation

# The flag's type for each JSON type. An option of any other type has no flag.
FLAG_TYPES: dict[Any, Any] = {
    str: str,
    int: Integer,
    float: Seconds,
    AwareDatetime: Timestamp,
    float | AwareDatetime: Seconds,
}
JobFlags: Any = make_dataclass(
    "JobFlags",
    [
        (name, Annotated[flag_type | None, Parameter(help=option.description)], None)
        for name, option in JOB_OPTIONS.items()
        if (flag_type := FLAG_TYPES.get(option.json_type))
    ],
    kw_only=True,
    frozen=True,
)
NO_FLAGS = JobFlags()


def enqueue_jobs(
    task: str | None = None,
    arguments: str | None = None,
    /,
    *,
    file: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    flags: Annotated[JobFlags, Parameter(name="*")] = NO_FLAGS,
    app: str | None = None,
    app_name: str | None = None,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Enqueue one job, or the jobs of a JSON Lines file in one transaction.

    Parameters
    ----------
    task
        The task's name, such as shop.confirm.
    arguments
        Its arguments by name, as a JSON object.
    file
        JSON Lines, or - for standard input. With TASK, each line is one job's arguments. Without,
        each is like {"task": "shop.confirm", "arguments": {"user": 7}, "order_key": "user:7"}.
    app
        MODULE:APP. Checks the arguments against the task, and uses the task's options and store.
    app_name
        Without --app: the name of the App that owns the jobs. By default any App may run them.
    """
    if (task is None and file is None) or (arguments is not None and file is not None):
        raise ConfigurationError("pass a task and its arguments, or --file with JSON Lines")
    if app is not None and url is not None:
        raise ConfigurationError("--app and --url are mutually exclusive")
    if app is not None and app_name is not None:
        raise ConfigurationError("--app and --app-name are mutually exclusive")
    if file and flags.idempotency_key:
        raise ConfigurationError(
            "--file and --idempotency-key are mutually exclusive: put a key on each line"
        )
    client = open_client(url, app_name) if app is None else load_app(app)
    parser = JobInputParser(client, task, flags)
    lines = None if file is None else read_lines(file)
    console = Console(stderr=True)
    hide_progress = lines is None or not console.is_terminal
    with Progress(console=console, transient=True, disable=hide_progress) as progress:
        if lines is None:
            parser.add_job("{}" if arguments is None else arguments)
        else:
            _add_lines(parser, progress.track(lines, description="Checking"))
        progress.add_task("Storing", total=None)
        batches = parser.batches
        results = (
            run_operation(get_state(client).producer.submit(batches, None, DEFAULT_BLOCK_FOR))
            if batches
            else []
        )
    for note in dict.fromkeys(parser.notes):
        print_note(note)
    _print_results(batches, results, as_json=as_json)


def _add_lines(parser: JobInputParser, lines: Iterable[str]) -> None:
    for line_number, line in enumerate(lines, 1):
        try:
            if line.strip():
                parser.add_job(line)
        except Error as error:
            raise InvalidJob(f"line {line_number}: {error} (nothing was stored)") from None


def _print_results(
    batches: list[InsertBatch], results: list[InsertResult], *, as_json: bool
) -> None:
    counts = Counter({"accepted": 0, "duplicate": 0, "shed": 0})
    ids: list[int | None] = []
    for batch, result in zip(batches, results, strict=True):
        shed_count = len(batch.payloads) - len(result.ids)
        counts["duplicate" if result.duplicate else "accepted"] += len(result.ids)
        counts["shed"] += shed_count
        ids += [*result.ids, *[None] * shed_count]
    if as_json:
        print_json({**counts, "ids": ids})
    elif len(ids) == 1 and counts["accepted"]:
        print(f'Enqueued job {ids[0]} in queue "{batches[0].attributes.queue}".')
    elif len(ids) == 1 and counts["duplicate"]:
        print(f"Enqueued nothing: job {ids[0]} has this idempotency key.")
    else:
        other_counts = "".join(
            f", {counts[outcome]:,} {outcome}"
            for outcome in ("duplicate", "shed")
            if counts[outcome]
        )
        print(f"Enqueued {format_count(counts['accepted'], 'job')}{other_counts}.")
