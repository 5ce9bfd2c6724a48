"""Graphile Worker, in a Node.js process that times its own drain."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.cpu_time import read_cpu_time
from benchmarks.subjects.base import Subject, SubjectOptions
from harness.programs import find_program

# `make bench` installs it here.
MODULES = Path(sys.prefix, "node", "node_modules")


def get_version() -> str:
    return json.loads((MODULES / "graphile-worker/package.json").read_text())["version"]


class Graphile(Subject):
    def __init__(self, options: SubjectOptions) -> None:
        super().__init__(options)
        node = find_program("node", install="your system's package of Node.js")
        script = Path(__file__).with_suffix(".mjs")
        command = [node, script, f"{MODULES}/", options.url, options.text]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._process = self.cleanup.enter_context(process)

    def enqueue_many(self, numbers: Sequence[int]) -> None:
        self._send_command("enqueue", first=numbers[0], count=len(numbers), keys=self.options.keys)

    async def aenqueue_in_transaction(self, connection: Any, number: int) -> None:
        payload = json.dumps({"number": number, "address": self.options.text})
        await connection.execute("SELECT graphile_worker.add_job('handle', $1)", payload)

    def read_worker_cpu_time(self) -> float:
        return read_cpu_time(self._process.pid)

    @contextmanager
    def run_worker(self) -> Iterator[None]:
        self._send_command("start", duration=self.options.handler_duration)
        yield
        for number in self._send_command("stop"):
            self.options.on_start(number)

    def drain(self, all_started: Callable[[], bool]) -> float:
        report = self._send_command("drain", keys=self.options.keys)
        # The starts are replayed below, so the first start is recorded as now.
        finished = time.monotonic() + report["seconds"]
        for number in report["numbers"]:
            self.options.on_start(number)
        return finished

    def count_unfinished(self) -> int:
        return self._send_command("unfinished")

    def _send_command(self, command: str, **parameters: object) -> Any:
        self._process.stdin.write(json.dumps({"command": command, **parameters}).encode() + b"\n")
        self._process.stdin.flush()
        return json.loads(self._process.stdout.readline())
