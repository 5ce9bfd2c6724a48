import pytest

import sendoff
from tests.cli.conftest import run_cli, shop  # noqa: F401
from tests.stores.conftest import other_app  # noqa: F401
from tests.support.latch import latch  # noqa: F401


@pytest.fixture
def failing_task(app):
    """A task whose job is dead after its first attempt."""

    @app.task(name="failing_task", retry=sendoff.Retry(attempts=1))
    def failing_task(order: int = 0):
        raise ValueError(f"no such order {order}")

    return failing_task


@pytest.fixture
def blocking_task(app, latch):  # noqa: F811
    """A task whose jobs run until the latch opens."""
    return app.task(lambda: latch.hold(), name="blocking_task")
