"""Blocks handlers until the test releases them."""

import threading

import pytest

from tests.support.waiting import await_until, wait_until


class Latch:
    """Blocks each caller of `hold` or `ahold` until `open`, and lists their labels."""

    def __init__(self):
        self.arrivals = []
        self._opened = threading.Event()

    def hold(self, label=None):
        self.arrivals.append(label)
        assert self._opened.wait(60)

    async def ahold(self, label=None):
        self.arrivals.append(label)
        await await_until(self._opened.is_set, 60)

    def wait_for(self, arrival_count):
        wait_until(lambda: len(self.arrivals) >= arrival_count)

    def open(self):
        self._opened.set()


@pytest.fixture
def latch(app):
    """A `Latch` that opens before `app` is closed."""
    latch = Latch()
    yield latch
    latch.open()
