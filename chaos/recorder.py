"""Writes one process's events to the history, as JSON Lines."""

import json
import os
import time
from pathlib import Path


class Recorder:
    """A callable that appends an event to this process's file in `directory`."""

    def __init__(self, directory: Path, role: str) -> None:
        # Unbuffered, so that whatever was recorded survives a kill.
        path = directory / f"{role}-{os.getpid()}-{time.monotonic_ns()}.jsonl"
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def __call__(self, event: str, **fields: object) -> None:
        # All processes of a machine share the monotonic clock.
        line = json.dumps({"event": event, "at": time.monotonic(), **fields})
        os.write(self._file, f"{line}\n".encode())

    def close(self) -> None:
        os.close(self._file)
