"""Apps that share a store move to the bus and back, on every transport."""

import sqlite3
from contextlib import closing
from itertools import permutations

import pytest

import sendoff
from tests.bus.systems import RecordingSubscriber, group_numbers_by_key, publish_numbers
from tests.monitoring.helpers import list_checks, running_worker, wait_for_finding

on_sqlite = pytest.mark.stores("sqlite")


class Deployment:
    """The running version of each App. All of them subscribe to the orders."""

    def __init__(self, create_system, url):
        self.subscribers = {}
        self.published_count = 0
        self._system, self._url = create_system, url

    def deploy_app(self, name, *, has_bus):
        subscriber = RecordingSubscriber(
            self._system(name, self._url, **({} if has_bus else {"bus": None}))
        )
        if previous := self.subscribers.get(name):
            subscriber.bodies, subscriber.jobs = previous.bodies, previous.jobs
        self.subscribers[name] = subscriber
        return subscriber.app

    def publish_orders(self):
        start, self.published_count = self.published_count, self.published_count + 4
        orders = self.subscribers["shop"].app.exchange("orders")
        publish_numbers(orders, range(start, self.published_count), keys=2)

    def drain_apps(self, *names):
        for name in names:
            self.subscribers[name].drain_bodies()

    def assert_delivered_once_in_order(self):
        self.drain_apps("shop", "depot")
        for subscriber in self.subscribers.values():
            assert subscriber.group_by_key() == group_numbers_by_key(self.published_count, keys=2)
            assert subscriber.app.jobs(state="dead") == []


@pytest.fixture
def deployment(create_system, url):
    deployment = Deployment(create_system, url)
    for name in ("shop", "depot"):
        deployment.deploy_app(name, has_bus=False).drain()
    return deployment


@pytest.fixture
def on_bus(deployment):
    for name in ("shop", "depot"):
        deployment.deploy_app(name, has_bus=True).drain()
    return deployment


@pytest.mark.parametrize("names", list(permutations(["shop", "depot"])), ids="-".join)
@on_sqlite
def test_every_order_of_deployment_delivers_once_and_in_order(deployment, names):
    for has_bus in (True, False):
        for name in names:
            if has_bus:  # These are pending during the switch.
                deployment.publish_orders()
            deployment.deploy_app(name, has_bus=has_bus)
            deployment.publish_orders()
            deployment.drain_apps(name)
            deployment.assert_delivered_once_in_order()


@pytest.mark.stores("postgres")
def test_message_for_only_a_local_subscriber_counts_as_sent(create_system, url):
    depot = RecordingSubscriber(create_system("depot", url, bus=None)).join_bus()
    shop = create_system("shop", url)
    shop.exchange("orders").publish("order", 1)
    shop.drain()
    assert depot.drain_bodies() == [1]
    assert (shop.messages().sent, shop.messages().unroutable) == (1, 0)


@on_sqlite
def test_app_that_moved_to_its_own_store_gets_no_delivery_in_the_old_one(on_bus, create_system):
    moved = RecordingSubscriber(create_system("depot"))
    on_bus.publish_orders()
    on_bus.drain_apps("shop")
    assert sorted(moved.drain_bodies()) == [0, 1, 2, 3]
    assert on_bus.subscribers["shop"].app.messages().received == 0


@pytest.mark.parametrize(
    ("name", "is_sent", "error"),
    [
        ("shop", False, '"sendoff:outbox:shop" holds messages'),
        ("shop", True, 'from "shop" to "depot" are still on the bus'),
        ("depot", True, 'from "shop" to "depot" are still on the bus'),
    ],
)
@on_sqlite
def test_leaving_with_messages_in_transit_is_refused(on_bus, name, is_sent, error):
    on_bus.publish_orders()
    if is_sent:
        on_bus.drain_apps("shop")
    app = on_bus.deploy_app(name, has_bus=False)
    with pytest.raises(sendoff.ConfigurationError, match=error):
        app.drain()
    with pytest.raises(sendoff.ConfigurationError, match=error):
        app.exchange("orders").using(order_key="0").publish("order", -1)
    on_bus.deploy_app(name, has_bus=True)
    on_bus.assert_delivered_once_in_order()
    on_bus.deploy_app(name, has_bus=False).drain()
    on_bus.publish_orders()
    on_bus.assert_delivered_once_in_order()


@pytest.mark.stores("postgres")
def test_prune_permits_leaving_and_doctor_reports_the_abandoned_queue(on_bus):
    on_bus.publish_orders()
    on_bus.drain_apps("shop")
    depot = on_bus.deploy_app("depot", has_bus=False)
    with pytest.raises(sendoff.ConfigurationError, match="--prune"):
        depot.drain()
    depot.prune()
    depot.drain()
    assert '"sendoff.depot"' in wait_for_finding(depot, "bus-left").remedy
    depot.prune()
    assert "bus-left" not in list_checks(depot)


@on_sqlite
def test_doctor_reports_an_outbox_whose_workers_have_no_bus(create_system, url):
    without_bus = create_system("shop", url, bus=None)
    with running_worker(without_bus):
        create_system("shop", url).exchange("orders").publish("order", 1)
        assert wait_for_finding(without_bus, "bus-stranded").severity == "critical"


@pytest.mark.parametrize("has_schema", [False, True])
def test_first_keyed_publish_without_a_bus_works_in_a_write_transaction(tmp_path, has_schema):
    url = f"sqlite:///{tmp_path}/shop.db"
    if has_schema:
        with closing(sendoff.App(url)) as app:
            app.drain()
    with (
        closing(sendoff.App(url, name="shop")) as app,
        closing(sqlite3.connect(tmp_path / "shop.db")) as connection,
    ):
        connection.execute("BEGIN IMMEDIATE")
        app.exchange("orders").using(order_key="key", tx=connection).publish("order", 1)
        connection.commit()
        assert app.messages().waiting == 1
