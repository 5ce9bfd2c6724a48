"""Waits for conditions, and kills a process together with its children."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable

from harness.programs import find_program


def wait_until(condition: Callable[[], object], description: str, timeout: float = 60) -> None:
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout:g} s for {description}")
        time.sleep(0.01)


def kill_with_children(parent: int) -> None:
    """SIGKILL a process and its children, and return once all are dead."""
    # A frozen parent can neither start a child that the listing misses nor reap a listed one.
    os.kill(parent, signal.SIGSTOP)
    children = [child for child, parent_id in _list_live_processes().items() if parent_id == parent]
    process_ids = [*children, parent]
    for process_id in process_ids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process_id, signal.SIGKILL)
    wait_until(
        lambda: _list_live_processes().keys().isdisjoint(process_ids),
        f"processes {process_ids} to die",
    )


def _list_live_processes() -> dict[int, int]:
    """Map each process that is not a zombie to its parent."""
    program = find_program("ps", install="`apt install procps`")
    listing = subprocess.check_output([program, "-A", "-o", "pid=", "-o", "ppid=", "-o", "stat="])
    rows = (line.split() for line in listing.splitlines())
    return {int(process): int(parent) for process, parent, state in rows if state[:1] != b"Z"}
