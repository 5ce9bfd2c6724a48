"""`sendoff demo`: runs the shop and a worker, kills the worker's process, and checks the result."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from sendoff.cli.demo.records import PAGE_COUNT, SIGN_UP_COUNT, DemoCounts, DemoDatabase
from sendoff.cli.demo.screen import INTRODUCTION, NEXT_STEP, DemoScreen
from sendoff.core.text import get_first_line
from sendoff.errors import Error
from sendoff.monitoring.formatting import format_count

SHOP_MODULE = "sendoff.cli.demo.shop"
POLL_INTERVAL = 0.08
TIMEOUT = 90.0


def run_demo() -> None:
    """Watch sign-up emails and a workflow survive a killed worker."""
    screen = DemoScreen()
    with (
        _record_signals() as signals,
        TemporaryDirectory(prefix="sendoff-demo-") as name,
        closing(DemoDatabase(directory := Path(name))) as records,
        _DemoProcess(
            directory, "worker", "sendoff", "worker", f"{SHOP_MODULE}:app", "--grace=1"
        ) as worker,
        _DemoProcess(directory, "shop", SHOP_MODULE) as shop,
    ):
        screen.print_markup(INTRODUCTION)
        scenario = _Scenario(screen)
        deadline = time.monotonic() + TIMEOUT
        with screen.live:
            while True:
                has_shop_exited = shop.poll() is not None
                counts = records.read_counts()
                if signals:
                    sys.exit(128 + signals[0])
                shop.raise_if_failed()
                worker.raise_if_failed()
                scenario.advance(counts)
                if has_shop_exited and counts.jobs == counts.dead:
                    break
                if time.monotonic() > deadline:
                    raise Error(f"the demo has not finished in {TIMEOUT:g} s")
                time.sleep(POLL_INTERVAL)
    scenario.print_result(counts)


class _Scenario:
    """Reports the first occurrence of each event, and kills the worker's process halfway."""

    def __init__(self, screen: DemoScreen) -> None:
        self._screen = screen
        self._reported_events: set[str] = set()
        self._killed_pid = 0

    def advance(self, counts: DemoCounts) -> None:
        self._screen.show_progress(counts)
        print_event, process_id = (
            self._screen.print_event,
            counts.log[-1].process_id if counts.log else 0,
        )
        if self._is_first_occurrence("start", process_id):
            print_event(f"Worker process {process_id} is sending emails.")
        if self._is_first_occurrence("refusal", counts.count_events("refused")):
            print_event("The mail server refuses one. It is retried, with backoff.", "yellow")
        if self._is_first_occurrence("poison", counts.dead):
            job = counts.dead[0]
            print_event(
                f"Job {job.id} is poison: a dead letter after {job.attempts} attempts.", "yellow"
            )
            print_event(f"  {get_first_line(job.failures[-1].error)}", "dim")
        if self._is_first_occurrence("kill", len(counts.delivered) >= SIGN_UP_COUNT / 2):
            self._killed_pid = process_id
            os.kill(process_id, signal.SIGKILL)
            print_event(
                f"kill -9 {process_id}, with {len(counts.delivered)} emails delivered.", "bold red"
            )
        if self._is_first_occurrence(
            "recovery", self._killed_pid and process_id != self._killed_pid
        ):
            unsent = format_count(len(counts.count_interrupted(self._killed_pid)), "email")
            print_event(
                f"Process {process_id} takes over, including {unsent} in progress.", "green"
            )
        resumed = [page for page, pid in counts.pages if pid != counts.pages[0][1]]
        if self._is_first_occurrence("resumption", resumed):
            print_event(f"The workflow has resumed at step {resumed[0]} of {PAGE_COUNT}.", "green")

    def print_result(self, counts: DemoCounts) -> None:
        self._screen.print_event("No job is left to run.")
        self._screen.print_summary(counts)
        if counts.lost or counts.unexpected:
            raise Error(
                f"the count is wrong for {', '.join(sorted(counts.lost | counts.unexpected))}"
            )
        if (pages := [page for page, _ in counts.pages]) != list(range(1, PAGE_COUNT + 1)):
            raise Error(f"the workflow imported pages {pages}, and not each page once")
        self._screen.print_markup(f"\n[bold green]Nothing was lost.[/]\n{NEXT_STEP}")

    def _is_first_occurrence(self, event: str, condition: object) -> bool:
        if not condition or event in self._reported_events:
            return False
        self._reported_events.add(event)
        return True


class _DemoProcess(subprocess.Popen[bytes]):
    """A Python module that runs in `directory`, and is terminated when its `with` block ends."""

    def __init__(self, directory: Path, role: str, *arguments: str) -> None:
        self._role = role
        self._log = directory / f"{role}.log"
        command = [sys.executable, "-P", "-m", *arguments]
        with self._log.open("wb") as log:
            super().__init__(
                command, cwd=directory, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def __exit__(self, *_: object) -> None:
        self.terminate()
        self.wait()

    def raise_if_failed(self) -> None:
        if self.poll():
            last_line = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise Error(f"the demo's {self._role} ended, status {self.returncode}: {last_line}")


@contextmanager
def _record_signals() -> Iterator[list[int]]:
    """Record termination signals in a list, since an exception could interrupt setup or cleanup."""
    received: list[int] = []
    previous_handlers = {
        signal_number: signal.signal(
            signal_number, lambda signal_number, _: received.append(signal_number)
        )
        for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    }
    try:
        yield received
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
