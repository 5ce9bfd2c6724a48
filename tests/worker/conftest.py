import threading

import pytest

from tests.support.latch import latch  # noqa: F401


@pytest.fixture
def worker_threads():
    """Lists the threads that workers have started since the test began."""
    earlier = set(threading.enumerate())
    return lambda: [
        thread.name
        for thread in set(threading.enumerate()) - earlier
        if thread.name.startswith("sendoff") and thread.name != "sendoff-commit"
    ]
