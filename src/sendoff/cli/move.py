"""`sendoff move`: moves all of a store's rows into an empty store."""

from typing import Annotated

from cyclopts import Parameter
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from sendoff.app import store_move
from sendoff.cli.options import AsJson, Flag
from sendoff.cli.output import print_json
from sendoff.core.text import escape_control_characters
from sendoff.errors import ConfigurationError
from sendoff.stores.backends import parse_store_url


def move_store(
    *,
    source: Annotated[str | None, Parameter(name="--from", env_var="SENDOFF_MOVE_FROM")] = None,
    target: Annotated[str | None, Parameter(name="--to", env_var="SENDOFF_MOVE_TO")] = None,
    cancel: Flag = False,
    as_json: AsJson = False,
) -> None:
    """Move a store to another database. Stop its workers first. If interrupted, run it again.

    Parameters
    ----------
    source
        The store to move, which then refuses all work.
    target
        A database with no store, or with an unused one.
    cancel
        Abandon an unfinished move, so that the --from store accepts work again.
    """
    if source is None or (target is None and not cancel):
        raise ConfigurationError("pass the two stores, as --from URL --to URL")
    if cancel:
        name = store_move.cancel_move(parse_store_url(source))
        result: object = {"from": name, "cancelled": True}
        message = f"The store at {name} accepts work."
    else:
        result = report = _move_with_progress_bar(source, target)
        job_count, row_count = report.row_counts["jobs"], sum(report.row_counts.values())
        message = (
            f"The store at {report.source} has already moved to {report.target}."
            if report.was_complete
            else f"Moved {row_count:,} rows, {job_count:,} of them jobs, to {report.target}. "
            "Start the workers and producers with its URL."
        )
    if as_json:
        print_json(result)
    else:
        print(escape_control_characters(message))


def _move_with_progress_bar(source: str, target: str | None) -> store_move.MoveReport:
    console, columns = Console(stderr=True), (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task_id = bar.add_task("Moving", total=None)
        return store_move.move_store(
            parse_store_url(source),
            parse_store_url(target),
            lambda completed, total: bar.update(task_id, completed=completed, total=total),
        )
