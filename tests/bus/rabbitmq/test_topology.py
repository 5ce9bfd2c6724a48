"""Exchanges that another program declared, and users with restricted permissions."""

import pytest

from tests.bus.systems import RecordingSubscriber, wait_for_connection_state
from tests.monitoring.helpers import wait_for_finding


def subscribe_to_payroll(app, calls):
    app.exchange("payroll").subscribe("#", name="pay")(lambda body: calls.append(body))


@pytest.mark.parametrize(
    "options",
    [{"durable": False}, {"durable": True, "arguments": {"alternate-exchange": "amq.fanout"}}],
)
def test_exchange_with_other_options_is_used_as_it_is(bus, create_system, shop, orders, options):
    with bus.open_channel() as channel:
        channel.exchange_declare("orders", "topic", **options)
    depot = RecordingSubscriber(create_system("depot")).join_bus()
    orders.publish("order", 1)
    shop.drain()
    assert depot.drain_bodies() == [1]


def test_existing_topology_needs_no_configure_permission(bus, shop, orders, depot):
    bus.set_permissions(configure="^$")
    orders.publish("order", 1)
    shop.drain()
    assert depot.drain_bodies() == [1]


def test_unreadable_exchange_is_reported_and_bound_once_permitted(
    bus, create_system, shop, orders, monkeypatch
):
    monkeypatch.setattr("sendoff.bus.receiver.BIND_RETRY_INTERVAL", 0.1)
    bus.set_permissions(read="^(?!payroll$)")
    depot = RecordingSubscriber(create_system("depot"))
    subscribe_to_payroll(depot.app, depot.bodies)
    with depot.app.worker(), shop.worker():
        orders.publish("order", 1)
        depot.wait_for_bodies(1)
        assert (
            "exchange 'payroll'"
            in wait_for_connection_state(depot.app, "receiving", "unbound").detail
        )
        assert "read permission" in wait_for_finding(depot.app, "bus-unbound").remedy
        bus.set_permissions()
        wait_for_connection_state(depot.app, "receiving", "connected")
        shop.exchange("payroll").publish("salary", 2)
        depot.wait_for_bodies(2)


def test_prune_removes_a_subscription_to_an_unreadable_exchange(bus, create_system, caplog):
    bus.set_permissions(read="^(?!payroll$)")
    old = RecordingSubscriber(create_system("depot"))
    subscribe_to_payroll(old.app, [])
    old.join_bus()
    new = RecordingSubscriber(create_system("depot"))
    assert [pruned.binding.exchange for pruned in new.app.prune()] == ["payroll"]
    assert 'Cannot unbind queue "sendoff.depot"' in caplog.text
    wait_for_connection_state(new.join_bus().app, "receiving", "connected")


def test_receiver_reports_an_exchange_of_another_type_and_gets_the_others(bus, create_system):
    with bus.open_channel() as channel:
        channel.exchange_declare("payroll", "direct", durable=True)
    depot = RecordingSubscriber(create_system("depot"))
    subscribe_to_payroll(depot.app, [])
    depot.join_bus()
    bus.send_event(b"1", id="1")
    assert depot.drain_bodies() == [1]
    assert (
        "inequivalent arg 'type'"
        in wait_for_connection_state(depot.app, "receiving", "unbound").detail
    )
