"""Reads the files of a history."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

type Event = dict[str, Any]


def read_events(directory: Path, role: str = "*") -> Iterator[Event]:
    for path in directory.glob(f"{role}-*.jsonl"):
        # The text after the last newline is empty, or a partial line from a killed process.
        *lines, _ = path.read_text().split("\n")
        yield from map(json.loads, lines)
