"""Fork detection.

uWSGI and other C programs fork without running Python's at-fork hooks, so state that must not be
shared with a child is looked up by process id each time that it is used.
"""

import os
import threading
from collections.abc import Callable, Hashable


def get_runtime_key() -> Hashable:
    """Return a key that changes after a fork, and after gevent has patched `threading`.

    A lock that predates the patch would block every greenlet of its thread, including its holder.
    """
    return os.getpid(), threading.Lock


class ProcessLocal[T]:
    """Holds one value for each result of `get_key`.

    A parent's value stays referenced in its child, where collecting it could close the parent's
    connections.
    """

    def __init__(self, get_key: Callable[[], Hashable] = os.getpid) -> None:
        self._get_key = get_key
        self._values: dict[Hashable, T] = {}
        # A lock that another thread held during the fork is never released in the child.
        self._locks: dict[Hashable, threading.RLock] = {}

    def get(self, create: Callable[[], T]) -> T:
        """Return this process's value. The first call makes it with `create`."""
        key = self._get_key()
        try:
            return self._values[key]
        except KeyError:
            pass
        with self._locks.setdefault(key, threading.RLock()):
            if key not in self._values:
                self._values[key] = create()
        return self._values[key]

    def set(self, value: T) -> None:
        """Replace this process's value."""
        self._values[self._get_key()] = value
