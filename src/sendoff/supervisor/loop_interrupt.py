"""Interrupts an async handler that blocks the event loop past its timeout.

The other async jobs of the process could otherwise never finish. A signal handler runs in the main
thread, even during a blocking call or a regular expression match, so the loop runs in that thread.
"""

import asyncio
import signal
from math import inf
from time import monotonic
from types import FrameType

from sendoff.worker.attempt import current_attempt
from sendoff.worker.watchdog import LOOP_BLOCKED_THRESHOLD

# Applications do not use it, and a process that has no handler for it ignores it.
INTERRUPT_SIGNAL = signal.SIGURG


class LoopInterrupter:
    """Handles INTERRUPT_SIGNAL, which the supervisor repeats while any attempt is overdue."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._ping_sent_at = inf

    def handle_signal(self, signal_number: int, frame: FrameType | None) -> None:
        """Raise CancelledError in the code that blocks the loop, if its attempt has timed out."""
        if self._ping_sent_at == inf:
            self._ping_sent_at = monotonic()
            if not self._loop.is_closed():
                self._loop.call_soon_threadsafe(setattr, self, "_ping_sent_at", inf)
        elif monotonic() - self._ping_sent_at > LOOP_BLOCKED_THRESHOLD:
            attempt = current_attempt.get(None)
            if attempt and attempt.has_timed_out and not attempt.cancelled_by:
                # The handler's cleanup gets the same time before the next interrupt.
                self._ping_sent_at = monotonic()
                raise asyncio.CancelledError
