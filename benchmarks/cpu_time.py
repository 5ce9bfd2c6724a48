"""Reads the processor time of other processes. Linux only."""

import os
from contextlib import suppress
from pathlib import Path

import psycopg


def read_cpu_time(pid: int | str) -> float:
    """Return the CPU seconds of process `pid`, including those of its children that exited."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")


def read_server_cpu_time(connection: psycopg.Connection) -> float:
    """Return the CPU seconds of all the server's processes, including those that exited."""
    [(directory,)] = connection.execute("SHOW data_directory")
    postmaster_pid = Path(directory, "postmaster.pid").read_text().split()[0]
    children = Path(f"/proc/{postmaster_pid}/task/{postmaster_pid}/children").read_text().split()
    seconds = 0.0
    for pid in (postmaster_pid, *children):
        with suppress(FileNotFoundError, ProcessLookupError):
            seconds += read_cpu_time(pid)
    return seconds
