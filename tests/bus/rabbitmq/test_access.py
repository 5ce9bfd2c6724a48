"""TLS, and credentials."""

import logging
import traceback

import pytest

import sendoff
from harness.rabbitmq import PASSWORD
from tests.bus.systems import RecordingSubscriber, wait_for_connection_state


def test_messages_travel_over_tls(bus, create_system):
    tls_url = f"{bus.broker.tls_url(bus.host)}?cafile={bus.broker.certificate}"
    depot = RecordingSubscriber(create_system("depot", bus=tls_url))
    depot.app.exchange("orders").publish("order", 1)
    assert depot.drain_bodies() == [1]


def test_white_space_around_the_url_is_ignored(bus, create_system):
    depot = RecordingSubscriber(create_system("depot", bus=f" {bus.get_url('depot')} \n"))
    depot.app.exchange("orders").publish("order", 1)
    assert depot.drain_bodies() == [1]


@pytest.mark.parametrize(
    ("build_url", "explanation"),
    [
        (lambda bus: bus.broker.tls_url(bus.host), "certificate verify failed"),
        (lambda bus: bus.broker.tls_url().replace("amqps", "amqp"), ""),
        (lambda bus: bus.broker.url().replace(PASSWORD, f"{PASSWORD}%40"), "Login was refused"),
        (lambda bus: bus.broker.url("missing"), "virtual host"),
    ],
    ids=["untrusted certificate", "no TLS", "wrong password", "missing virtual host"],
)
def test_refused_connection_is_explained_without_the_password(
    bus, create_system, build_url, explanation, caplog, tmp_path
):
    caplog.set_level(logging.DEBUG)
    shop = create_system("shop", bus=build_url(bus))
    shop.exchange("orders").publish("order", 1)
    shop.drain()
    report = wait_for_connection_state(shop, "sending", "down")
    assert explanation in report.detail
    assert report.summary in caplog.text
    assert shop.messages().waiting == 1
    stored = b"".join(file.read_bytes() for file in tmp_path.glob("shop.db*"))
    assert PASSWORD not in f"{caplog.text} {shop!r} {stored}"


@pytest.mark.parametrize(
    ("address", "remedy"),
    [
        ("amqp://user:{secret}/x@127.0.0.1:{port}/", "percent-encode"),
        ("amqp://127.0.0.1:{port}/{secret}@127.0.0.1/", "percent-encode"),
        ("amqp://127.0.0.1:{port}#{secret}@127.0.0.1/", "percent-encode"),
        ("amqp://user:{secret}@127.0.0.1:{port}/?cafile=ca.pem", "write amqps://"),
        ("redis://user:{secret}@127.0.0.1:{port}/", "amqp://"),
    ],
)
def test_invalid_url_is_refused_without_being_quoted(bus, create_system, address, remedy):
    with pytest.raises(sendoff.ConfigurationError, match=remedy) as raised:
        create_system("shop", bus=address.format(secret=PASSWORD, port=bus.port)).drain()
    assert PASSWORD not in "".join(traceback.format_exception(raised.value))


def test_prune_with_the_broker_down_removes_nothing(bus, create_system, depot, caplog):
    newer = create_system("depot")
    with bus.outage(), pytest.raises(sendoff.BusError, match="Connect call failed"):
        newer.prune()
    assert caplog.messages == []
    assert len(newer.prune()) == 1
