"""The pytest plugin, which provides the `sandbox` fixture."""

from collections.abc import Iterator
from pkgutil import resolve_name

import pytest

from sendoff.app.app import App
from sendoff.testing.sandbox import Sandbox


def pytest_addoption(parser: pytest.Parser) -> None:
    """Register the `sendoff_app` setting."""
    parser.addini("sendoff_app", "The App's import path, such as shop.tasks:app.")


@pytest.fixture
def sendoff_app(pytestconfig: pytest.Config) -> App:
    """The App under test. Set the option of this name, or override this fixture."""
    target = pytestconfig.getini("sendoff_app")
    app = resolve_name(target.removesuffix("()")) if target else None
    if target.endswith("()") and callable(app):
        app = app()
    if not isinstance(app, App):
        pytest.fail(
            'name your App in the pytest settings, as sendoff_app = "shop.tasks:app", '
            "or define a fixture sendoff_app that returns it",
            pytrace=False,
        )
    return app


@pytest.fixture
def sendoff_url() -> str | None:
    """Override this to use a real test database, and not a fresh store in memory."""
    return None


@pytest.fixture
def sendoff_schedules() -> bool:
    """Override this to return False, so that advancing the clock runs no schedule."""
    return True


@pytest.fixture
def sandbox(
    sendoff_app: App, sendoff_url: str | None, sendoff_schedules: bool
) -> Iterator[Sandbox]:
    """A Sandbox that gives the App an empty store and a frozen clock for this test."""
    with Sandbox(sendoff_app, sendoff_url, schedules=sendoff_schedules) as sandbox:
        yield sandbox
