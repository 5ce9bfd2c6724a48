"""The App of the multi-process cases. Each process writes its job starts to a file on exit."""

import atexit
import os
import time
from array import array
from pathlib import Path

import sendoff

app = sendoff.App()
numbers, times = array("q"), array("d", [0, 0])


@app.task(name="handle")
async def handle(number: int, address: str) -> None:
    times[bool(numbers)] = time.monotonic()
    numbers.append(number)


@atexit.register
def write_starts() -> None:
    if numbers:
        Path(os.environ["RECORDS"], str(os.getpid())).write_bytes(bytes(times) + bytes(numbers))
