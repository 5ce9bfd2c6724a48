"""Measures this process's memory, and counts the CPUs that it may use."""

import mmap
import os
import resource
import sys
from contextlib import suppress
from math import ceil
from pathlib import Path

CGROUP_CPU_LIMIT = Path("/sys/fs/cgroup/cpu.max")


def get_resident_bytes() -> int:
    """Return the resident set size: the current one on Linux, and the peak on macOS."""
    if sys.platform == "linux":
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def count_usable_cpus(limit_file: Path = CGROUP_CPU_LIMIT) -> int:
    """Return the number of CPUs, within the container's limit in `limit_file` if it has one."""
    cpu_count = os.process_cpu_count() or 1
    with suppress(OSError, ValueError):  # The file is missing, or its quota is "max".
        quota, period = map(int, limit_file.read_text().split())
        return min(cpu_count, ceil(quota / period))
    return cpu_count
