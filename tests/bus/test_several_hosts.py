"""A bus URL with several hosts. The `rabbitmq-cluster` chaos run uses real cluster nodes."""

import pytest

import sendoff
from harness import Proxy
from harness.ports import LOOPBACK
from sendoff.bus.hosts import split_bus_urls
from tests.bus.systems import (
    RecordingSubscriber,
    group_numbers_by_key,
    publish_numbers,
    wait_for_connection_state,
)


@pytest.mark.parametrize(
    "urls",
    [
        ["amqp://u:p,w@a:1,[::1]:2/v?heartbeat=2"],
        ["amqp://u:p,w@a:1/v?heartbeat=2;amqp://u:p,w@[::1]:2/v?heartbeat=2"],
        ["amqp://u:p,w@a:1/v?heartbeat=2", "amqp://u:p,w@[::1]:2/v?heartbeat=2"],
    ],
)
def test_each_form_gives_one_url_for_each_host(urls):
    assert split_bus_urls(urls) == [
        "amqp://u:p,w@a:1/v?heartbeat=2",
        "amqp://u:p,w@[::1]:2/v?heartbeat=2",
    ]


@pytest.mark.parametrize("urls", [[], ["amqp://a/", "http://b"], ["amqp://a/", 5], "http://a,"])
def test_invalid_list_is_refused(urls):
    with pytest.raises(sendoff.ConfigurationError):
        sendoff.App("memory://", name="shop", bus=urls)


def test_sender_and_receiver_continue_on_the_next_host_in_order(bus, create_system):
    def create_app(name):
        hosts = ",".join(f"{LOOPBACK}:{proxy.port}" for proxy in (first, second))
        return create_system(name, bus=bus.get_url(name).replace(f"{LOOPBACK}:{bus.port}", hosts))

    with Proxy(bus.port) as first, Proxy(bus.port) as second:
        shop, depot = create_app("shop"), RecordingSubscriber(create_app("depot")).join_bus()
        with shop.worker(), depot.app.worker():
            publish_numbers(shop.exchange("orders"), range(200), keys=10)
            depot.wait_for_bodies(1)
            with first.refuse_connections():
                publish_numbers(shop.exchange("orders"), range(200, 400), keys=10)
                depot.wait_for_bodies(400)
                with second.refuse_connections():
                    wait_for_connection_state(depot.app, "receiving", "down")
    assert depot.group_by_key() == group_numbers_by_key(400, keys=10)
