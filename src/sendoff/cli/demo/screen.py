"""The demo's output. Progress bars are displayed only on a terminal."""

from time import monotonic

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from sendoff.cli.demo.records import PAGE_COUNT, SIGN_UP_COUNT, VISITOR_COUNT, DemoCounts
from sendoff.monitoring.formatting import format_count

INTRODUCTION = f"""\
[bold]The email goes out even if we crash[/]

{VISITOR_COUNT} people sign up at a shop. Each user is written to SQLite in one
transaction with the job that sends their confirmation. The mail server
(simulated) is flaky, and half way we kill the worker's process. A
workflow is importing the catalog in that process, one page in each step.
"""
NEXT_STEP = "[dim]The shop's files are deleted. For the other commands: sendoff --help[/]"


class DemoScreen:
    """Prints the demo's events, progress and summary."""

    def __init__(self) -> None:
        self._console = Console(highlight=False)
        self._started = monotonic()
        self.live = Live(console=self._console, auto_refresh=False, transient=True)

    def print_markup(self, markup: str) -> None:
        """Print text that contains Rich markup."""
        self._console.print(markup, soft_wrap=True)

    def print_event(self, text: str, style: str = "") -> None:
        """Print `text` after the elapsed time."""
        timestamp = (f"{monotonic() - self._started:5.1f} s  ", "dim")
        self._console.print(Text.assemble(timestamp, (text, style)), soft_wrap=True)

    def show_progress(self, counts: DemoCounts) -> None:
        """Redraw the progress bars."""
        grid = Table.grid(padding=(0, 2))
        grid.add_row()
        for label, count in (
            ("Signed up", len(counts.users)),
            ("Delivered", len(counts.delivered)),
        ):
            bar = ProgressBar(
                SIGN_UP_COUNT, count, 44, complete_style="cyan", finished_style="green"
            )
            grid.add_row(label, bar, f"{count:>3}/{SIGN_UP_COUNT}")
        states = [job.state for job in counts.jobs]
        grid.add_row(
            "Queue",
            f"{states.count('ready')} ready, {states.count('running')} running, "
            f"[yellow]{states.count('scheduled')} to retry[/], [red]{states.count('dead')} dead[/]",
        )
        self.live.update(grid, refresh=True)

    def print_summary(self, counts: DemoCounts) -> None:
        """Print the final counts."""
        deliveries = counts.count_events("delivered")
        refusals = format_count(counts.count_events("refused").total(), "refusal")
        self.print_markup("\n[bold]Counted from the database and the mail server's log[/]\n")
        for label, count, remark in (
            (
                "Users stored",
                len(counts.users),
                f"{VISITOR_COUNT - len(counts.users)} more rolled back",
            ),
            ("Got their email", len(counts.delivered), f"despite {refusals} and a SIGKILL"),
            ("Dead letters", len(counts.dead), "kept, with arguments and tracebacks"),
            ("Lost", len(counts.lost), "users with neither"),
            ("Sent in error", len(counts.unexpected), "emails for sign-ups that rolled back"),
            ("Workflow steps", len(counts.pages), f"for {PAGE_COUNT} pages of the catalog"),
            ("Sent twice", deliveries.total() - len(deliveries), "delivery is at least once"),
        ):
            self.print_markup(f"  {label:<16}[bold]{count:>4}[/]   [dim]{remark}[/]")
