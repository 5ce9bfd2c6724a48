"""The workers and producers of a run, which are restarted when they exit."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Self

from harness.programs import find_program

RESTART_DELAY = 0.5
ROOT = Path(__file__).parent.parent


class Program:
    """A `python -m` subprocess in its own operating system process group."""

    def __init__(self, name: str, command: list[str], environment: Mapping[str, str], log: Path):
        self.name = name
        self.log = log
        self.frozen = False
        self._command = [sys.executable, "-m", *command]
        self._environment = os.environ | environment
        self._start()

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def exit_status(self) -> int | None:
        return self._process.poll()

    def list_children(self) -> list[int]:
        ps = find_program("ps", install="`apt install procps`")
        listing = subprocess.check_output([ps, "-A", "-o", "pid=", "-o", "ppid="])
        rows = (map(int, line.split()) for line in listing.splitlines())
        return sorted(process for process, parent in rows if parent == self.pid)

    def signal_group(self, signal_number: signal.Signals) -> None:
        # macOS refuses to signal a group of zombies.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal_number)

    def restart_if_exited(self) -> None:
        if self.exit_status is not None and time.monotonic() > self._started + RESTART_DELAY:
            self._start()

    def kill(self) -> None:
        if self.exit_status is None:
            self.signal_group(signal.SIGKILL)
        self._process.wait()

    def _start(self) -> None:
        with self.log.open("ab") as log:
            self._process = subprocess.Popen(
                self._command,
                cwd=ROOT,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,
            )
        self._started = time.monotonic()


class ProcessGroup:
    """The programs of a run. Leaving its `with` block kills them."""

    def __init__(self, directory: Path) -> None:
        self.workers: list[Program] = []
        # A producer exits with 0 once its share of the jobs is accepted.
        self.producers: list[Program] = []
        self._directory = directory

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for program in self.workers + self.producers:
            program.kill()

    @property
    def is_producing(self) -> bool:
        return any(producer.exit_status != 0 for producer in self.producers)

    def start(self, name: str, command: list[str], environment: Mapping[str, str]) -> Program:
        return Program(name, command, environment, self._directory / f"{name}.log")

    def restart_exited(self) -> None:
        for worker in self.workers:
            worker.restart_if_exited()
        for producer in self.producers:
            if (exit_status := producer.exit_status) and exit_status > 0:
                raise RuntimeError(f"{producer.name} failed:\n{producer.log.read_text()[-3000:]}")
            if exit_status:
                producer.restart_if_exited()
