"""A test that requests `bus`, or a system on it, runs once on each transport."""

from contextlib import ExitStack, closing

import pytest

import sendoff
from harness import RabbitMQ
from tests.bus.rabbit import RabbitBus
from tests.bus.systems import RecordingSubscriber
from tests.hub.bus import HubBus

# Each is the name of a fixture, whose value has the methods of RabbitBus up to `send_event`.
TRANSPORTS = ("rabbit", "hub")
MAX_MESSAGE_BYTES = 2_000_000
FRAME_MAX = 12_000


@pytest.fixture(scope="session")
def broker():
    with RabbitMQ(
        {"max_message_size": MAX_MESSAGE_BYTES, "frame_max": FRAME_MAX}, tls=True
    ) as server:
        yield server


@pytest.fixture
def rabbit(broker):
    with closing(RabbitBus(broker)) as bus:
        yield bus


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with closing(HubBus(tmp_path, monkeypatch)) as bus:
        yield bus.start()


@pytest.fixture(params=TRANSPORTS)
def bus(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def create_system(bus, tmp_path):
    """Creates an App on the bus. Apps with the same name share a store."""
    with ExitStack() as cleanup:

        def create_system(name, url=None, **options):
            url = url or f"sqlite:///{tmp_path}/{name}.db"
            app = sendoff.App(url, name=name, **{"bus": bus.get_url(name)} | options)
            return cleanup.enter_context(closing(app))

        yield create_system


@pytest.fixture
def shop(create_system):
    return create_system("shop")


@pytest.fixture
def orders(shop):
    return shop.exchange("orders")


@pytest.fixture
def depot(create_system):
    """A subscriber to all orders. Its worker has run once, so the bus retains its messages."""
    return RecordingSubscriber(create_system("depot")).join_bus()
