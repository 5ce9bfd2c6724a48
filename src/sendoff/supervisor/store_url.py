"""Gives the supervisor's connections the credentials that only a child's application can supply."""

import threading

# How long a new connection waits for a child's answer before it uses the previous credentials.
RESPONSE_TIMEOUT = 1.0


class StoreUrlCache:
    """The last URL that a child has reported. If it `is_rotating`, `get_url` requests a new one."""

    def __init__(self) -> None:
        self.is_rotating = False
        # The supervisor's loop clears this when it forwards the request to its children.
        self.is_requested = False
        self._url = ""
        self._received = threading.Event()

    def set_url(self, url: str) -> None:
        """Store `url`, and wake the threads that wait for it."""
        self._url = url
        self._received.set()

    def get_url(self) -> str:
        """Return the URL for a new connection. It must not be called by the supervisor's loop."""
        if self.is_rotating:
            self._received.clear()
            self.is_requested = True
            self._received.wait(RESPONSE_TIMEOUT)
        return self._url
