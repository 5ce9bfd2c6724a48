"""Failures of the client library itself."""

import asyncio
import threading

from aiormq import Channel

from harness import Proxy
from tests.bus.systems import RecordingSubscriber


def test_publish_that_is_left_waiting_on_a_dead_connection_is_repeated(
    bus, create_system, monkeypatch
):
    # The client does this when a connection dies while its queue of frames is full.
    async def wait_forever(*_, **__):
        monkeypatch.undo()
        is_blocked.set()
        await asyncio.Event().wait()

    is_blocked, depot = threading.Event(), RecordingSubscriber(create_system("depot"))
    with Proxy(bus.port) as proxy:
        shop = create_system("shop", bus=proxy.get_proxied_url(bus.get_url("shop")))
        with depot.app.worker(), shop.worker():
            monkeypatch.setattr(Channel, "basic_publish", wait_forever)
            shop.exchange("orders").publish("order", 1)
            assert is_blocked.wait(30)
            proxy.cut()
            depot.wait_for_bodies(1)
    assert depot.bodies == [1]
