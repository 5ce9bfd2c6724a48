"""`hub` runs on SQLite, or on each durable store in a test that is marked `on_both_stores`."""

from contextlib import ExitStack, closing

import pytest

import sendoff
from tests.bus.conftest import broker, rabbit
from tests.cli.conftest import run_cli
from tests.hub.environment import HubEnvironment

__all__ = ["broker", "rabbit", "run_cli"]


@pytest.fixture
def store_url(request, tmp_path):
    if getattr(request, "param", "sqlite") == "postgres":
        return request.getfixturevalue("postgres_url")
    return f"sqlite:///{tmp_path}/hub.db"


@pytest.fixture
def hub(store_url, tmp_path):
    with closing(HubEnvironment(store_url, tmp_path / "hub-files")) as hub:
        yield hub.start()


@pytest.fixture
def erp(hub):
    return hub.create_client("erp")


@pytest.fixture
def depot(hub):
    """A client that receives all events of "erp" in the exchange "orders"."""
    hub.add_route("erp", "depot")
    return hub.create_client("depot")


@pytest.fixture
def create_app(hub, tmp_path):
    with ExitStack() as cleanup:

        def create(name, **options):
            options = {"files": tmp_path / f"{name}-files"} | options
            bus = options.pop("bus", None) or hub.get_url(name)
            app = sendoff.App(f"sqlite:///{tmp_path}/{name}.db", name=name, bus=bus, **options)
            return cleanup.enter_context(closing(app))

        yield create
