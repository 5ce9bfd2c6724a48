"""Logs the messages that one commit has dead-lettered."""

import logging
from collections.abc import Iterable

from sendoff.core.message_move import FinalState, RejectedMessage
from sendoff.core.text import get_first_line

log = logging.getLogger("sendoff")


def log_dead_letters(queue: str, entries: Iterable[FinalState | RejectedMessage]) -> None:
    """Log one line for those of `entries` that have an error, if any has."""
    if errors := [entry.error for entry in entries if entry.error]:
        log.error(
            "Dead-lettered %d messages in queue %r. First error: %s",
            len(errors),
            queue,
            get_first_line(errors[0]),
        )
