"""Finds and kills the subprocesses of handlers."""

import os
import signal
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path


def list_process_trees(root_pids: Iterable[int]) -> list[int]:
    """Return the live processes among `root_pids`, their sessions and all their descendants."""
    members, live_pids = defaultdict(list), set()
    for pid, parent_pid in _list_live_processes():
        with suppress(OSError):  # It has just exited.
            members[os.getsid(pid)].append(pid)
            members[parent_pid].append(pid)
            live_pids.add(pid)
    pids = list(root_pids)
    for pid in pids:
        pids += members.pop(pid, ())
    return [pid for pid in dict.fromkeys(pids) if pid in live_pids]


def kill_processes(pids: Iterable[int]) -> None:
    """Send SIGKILL to each of `pids`."""
    for pid in pids:
        with suppress(OSError):  # It has exited, or belongs to another user.
            os.kill(pid, signal.SIGKILL)


def reap_orphans(child_pids: set[int]) -> None:
    """Reap the exited processes that PID 1 inherits, but none of `child_pids`."""
    with suppress(ChildProcessError):
        while exited := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if exited.si_pid in child_pids:
                return
            os.waitpid(exited.si_pid, 0)


def _list_live_processes() -> Iterator[tuple[int, int]]:
    """Yield the pid and the parent's pid of each process that is not a zombie."""
    if sys.platform == "linux":
        # Small containers have no ps.
        for directory in Path("/proc").glob("[0-9]*"):
            with suppress(OSError, ValueError):  # It has just exited.
                state, parent_pid = (
                    (directory / "stat").read_bytes().rpartition(b")")[2].split()[:2]
                )
                if state != b"Z":
                    yield int(directory.name), int(parent_pid)
    else:
        listing = subprocess.check_output(["/bin/ps", "-A", "-o", "pid=,ppid=,stat="])
        for pid, parent_pid, state in map(bytes.split, listing.splitlines()):
            if not state.startswith(b"Z"):
                yield int(pid), int(parent_pid)
