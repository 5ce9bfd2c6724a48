"""An auto-reset event for one waiting thread."""

import threading


class WakeupEvent:
    """Wakes one waiting thread. It is several times cheaper than `threading.Event`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lock.acquire()

    def set(self) -> None:
        """End the current or the next `wait`. Safe in any thread and in a signal handler."""
        if self._lock.locked():
            try:  # noqa: SIM105
                self._lock.release()
            except RuntimeError:  # Another thread released it first.
                pass

    def wait(self, timeout: float = -1) -> None:
        """Block until `set` is called or `timeout` seconds have passed, and reset the event."""
        self._lock.acquire(timeout=timeout)
