"""A fake mail server with latency and transient failures. It only logs each request."""

import os
import random
import time
from pathlib import Path
from typing import Literal

from msgspec import Struct, json

LOG_FILE = "mail.jsonl"
FAILURE_PROBABILITY = 0.15

type MailEvent = Literal["started", "refused", "delivered"]


class LogEntry(Struct):
    """One line of the mail server's log."""

    event: MailEvent
    address: str
    process_id: int


def send_email(address: str, attempt: int) -> None:
    """Simulate a delivery to `address`. Raises ConnectionError for a transient failure."""
    if "@" not in address:
        raise ValueError(f"{address!r} is not an address")
    _log_event("started", address)
    time.sleep(random.uniform(0.15, 0.35))
    # The third attempt always succeeds, so that random failures never dead-letter a job.
    if attempt < 3 and random.random() < FAILURE_PROBABILITY:
        _log_event("refused", address)
        raise ConnectionError("451 try again later")
    _log_event("delivered", address)


def read_log(directory: Path) -> list[LogEntry]:
    """Return the entries of the log in `directory`."""
    # Another process may still be writing the last line.
    complete_lines = (directory / LOG_FILE).read_bytes().rpartition(b"\n")[0]
    return json.Decoder(LogEntry).decode_lines(complete_lines)


def _log_event(event: MailEvent, address: str) -> None:
    with Path(LOG_FILE).open("ab", buffering=0) as log:
        log.write(json.encode(LogEntry(event, address, os.getpid())) + b"\n")
