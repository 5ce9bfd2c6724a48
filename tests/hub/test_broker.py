"""RabbitMQ behind the hub."""

import json
from contextlib import closing, suppress
from time import time

import pytest
from pika import BasicProperties
from pika.exceptions import AMQPError

import sendoff
from harness.ports import LOOPBACK, find_free_port
from sendoff.bus.deduplication import count_duplicates
from sendoff.bus.transports.rabbitmq import consumer
from sendoff.core.job import JobFilter
from sendoff.core.routing import Binding
from sendoff.monitoring.doctor import diagnose
from sendoff.monitoring.snapshot import StoreSnapshot
from tests.bus.systems import RecordingSubscriber
from tests.hub.environment import HubEnvironment, build_event, get_event_data
from tests.support.waiting import wait_until


@pytest.fixture
def hub(store_url, tmp_path, rabbit):
    with closing(HubEnvironment(store_url, tmp_path / "hub-files", rabbit.get_url("hub"))) as hub:
        hub.register_system("shop", amqp=True)
        yield hub.start()


def get_broker_backlog(rabbit, system):
    with suppress(AMQPError):  # The queue is not declared yet.
        return rabbit.count_backlog(system)


def wait_for_bindings(hub, count):
    def count_bindings():
        return sum(
            len(json.loads(entry))
            for entry in hub.store.read_entries("hub bindings").entries.values()
        )

    wait_until(lambda: count_bindings() == count)


def test_backlog_waits_in_the_receivers_broker_queue_and_arrives_in_order(hub, rabbit, erp, depot):
    reference = erp.post("/v1/attachments", content=b"file").json()
    events = [
        build_event(0, subject="kept", attachments={"a": reference}),
        *map(build_event, range(1, 600)),
    ]
    erp.publish(*events)
    assert erp.publish(events[5]) == ["duplicate"]
    wait_until(
        lambda: get_broker_backlog(rabbit, "depot") == 600 and not hub.store.get_stats().counts
    )
    batch = depot.receive(limit=2, hold=1)
    assert (get_event_data(batch), batch["events"][0]["subject"]) == ([0, 1], "kept")
    assert depot.get(json.loads(batch["events"][0]["attachments"])["a"]["url"]).content == b"file"
    assert hub.count_backlog("depot") <= 500
    hub.stop()
    hub.start()
    assert depot.consume_events(600) == list(range(600))
    assert depot.get("/v1/queue").json() == {"waiting": False}


def test_http_and_amqp_systems_exchange_messages_along_routes(hub, rabbit, erp, depot, create_app):
    shop = RecordingSubscriber(create_app("shop", bus=rabbit.get_url("shop"))).join_bus()
    hub.add_route("erp", "shop", "order.shared")
    route = hub.add_route("shop", "depot")
    wait_for_bindings(hub, 1)
    erp.publish(build_event("private"), build_event("shared", type="order.shared"))
    assert depot.consume_events(2) == ["private", "shared"]
    assert wait_until(shop.drain_bodies) == ["shared"]
    for source in ("erp", "stranger"):
        rabbit.send_event(b'"no route"', id="1", source=source)
    with rabbit.open_channel() as channel:
        forged = {"ce-id": "1", "ce-source": "_hub"}
        channel.basic_publish("sendoff.hub.depot", "", b"{}", BasicProperties(headers=forged))
    rabbit.publish(b"no id")
    shop.app.exchange("orders").publish("order", "from the broker")
    shop.drain_bodies()
    assert depot.consume_events(1) == ["from the broker"]
    errors = [job.failures[-1].error.partition(":")[0] for job in hub.store.list_jobs(JobFilter())]
    assert errors == ["Not allowed", "Unknown source", "Not allowed", "Undecodable"]
    hub.admin.remove_route(route.id)
    wait_for_bindings(hub, 0)


def test_hub_accepts_while_the_broker_is_down_and_declares_a_deleted_queue(rabbit, erp, depot):
    with rabbit.outage():
        erp.publish(build_event(1), build_event(2))
    wait_until(lambda: get_broker_backlog(rabbit, "depot") == 2)
    with rabbit.open_channel() as channel:
        channel.queue_delete("sendoff.depot")
    erp.publish(build_event(3))
    wait_until(lambda: get_broker_backlog(rabbit, "depot") == 1)
    assert depot.consume_events() == [3]


@pytest.mark.parametrize(
    "binding",
    [
        Binding("orders", "topic", "order.*"),
        Binding("orders", "direct", "order.created"),
        Binding("orders", "fanout"),
        Binding("orders", "headers", headers={"region": "eu"}),
    ],
    ids=lambda binding: binding.type,
)
def test_amqp_receiver_gets_events_sent_before_its_first_run(hub, rabbit, erp, create_app, binding):
    hub.add_route("erp", "shop", binding=binding)
    hub.add_route("shop", "erp", binding=binding)
    wait_for_bindings(hub, 1)
    erp.publish(*(build_event(number, headers={"region": "eu"}) for number in (1, 2)))
    wait_until(lambda: get_broker_backlog(rabbit, "shop") == 2)
    app, calls = create_app("shop", bus=rabbit.get_url("shop")), []
    exchange = app.exchange("orders", type=binding.type)

    @exchange.subscribe(*filter(None, [binding.pattern]), headers=binding.headers or None)
    def record_call(number: int):
        calls.append((number, sendoff.current().headers))

    app.drain()
    assert sorted(calls) == [(1, {"region": "eu"}), (2, {"region": "eu"})]
    assert (erp.consume_events(), hub.store.list_jobs(JobFilter())) == ([], [])


def test_route_to_an_amqp_receiver_adds_no_other_publishers_messages(hub, rabbit, erp):
    hub.add_route("erp", "shop")
    erp.publish(build_event(1))
    wait_until(lambda: get_broker_backlog(rabbit, "shop") == 1)
    rabbit.send_event(b"2", id="2")
    erp.publish(build_event(3))
    wait_until(lambda: not hub.store.list_jobs(JobFilter()))
    assert get_broker_backlog(rabbit, "shop") == 2


def test_message_without_a_route_is_dead_lettered_and_delivered_after_a_retry(
    hub, rabbit, run_cli, erp
):
    for name in ("till", "web"):
        hub.register_system(name, amqp=True)
    hub.add_route("shop", "erp")
    hub.add_route("web", "archive")
    wait_for_bindings(hub, 2)
    for source in ("kiosk", "till", "web", "shop"):
        rabbit.send_event(json.dumps(source).encode(), id="1", source=source)
    assert erp.consume_events(1) == ["shop"]
    report = run_cli("doctor --url", hub.store_url).out
    assert "sendoff hub system add kiosk --amqp" in report
    hub.register_system("kiosk", amqp=True)
    hub.add_route("kiosk", "erp")
    assert (
        run_cli("retry --task sendoff:no-hub-route --url", hub.store_url).text
        == "Retried 2 jobs.\n"
    )
    assert erp.consume_events(1) == ["kiosk"]
    [dead] = hub.store.list_jobs(JobFilter())
    assert "sendoff hub route add till erp --exchange orders" in dead.failures[-1].error


def test_broker_duplicate_is_counted_and_a_reused_id_is_dead_lettered(hub, rabbit, erp):
    hub.add_route("shop", "erp")
    wait_for_bindings(hub, 1)
    for message_id, body in [("a", b"1"), ("a", b"1"), ("a", b"2"), ("b", b"3")]:
        rabbit.send_event(body, id=message_id, source="shop")
    assert (erp.consume_events(2), count_duplicates(hub.store)) == ([1, 3], 1)
    assert len(hub.store.retry_jobs(JobFilter(states=("dead",)))) == 1
    assert erp.consume_events(1) == [2]


def test_event_for_an_amqp_system_waits_until_the_hub_has_a_broker(hub, rabbit, erp, store_url):
    hub.add_route("erp", "shop")
    hub.stop()
    with closing(HubEnvironment(store_url, None).start()) as without_bus:
        without_bus.create_token_client(erp.token).publish(build_event(1))
        without_bus.store.clock = lambda: time() + 60
        [finding] = diagnose(StoreSnapshot(without_bus.store)).findings
        assert "sendoff hub serve --bus" in finding.remedy
    hub.start()
    wait_until(lambda: get_broker_backlog(rabbit, "shop") == 1)


def test_hub_refuses_to_drop_its_broker_while_events_wait_for_it(tmp_path, run_cli):
    url, unused_broker = f"sqlite:///{tmp_path}/other.db", f"amqp://{LOOPBACK}:{find_free_port()}/"
    with closing(HubEnvironment(url, None, unused_broker).start()) as hub:
        hub.add_route("erp", "depot")
        hub.create_client("erp").publish(build_event(1))
    assert "run with --bus" in run_cli("hub serve --port 0 --url", url).error_line


def test_receiver_that_polls_rarely_causes_no_redelivery(hub, rabbit, erp, depot, monkeypatch):
    def decode_delivery(delivery):
        redelivery_flags.append(delivery.delivery.redelivered)
        return original(delivery)

    original, redelivery_flags = consumer.decode_delivery, []
    monkeypatch.setattr(consumer, "decode_delivery", decode_delivery)
    monkeypatch.setattr("sendoff.hub.broker_consumer.IDLE_TIMEOUT", 0)
    monkeypatch.setattr("sendoff.hub.broker_consumer.PREFETCH_COUNT", 4)
    erp.publish(*map(build_event, range(12)))
    wait_until(lambda: get_broker_backlog(rabbit, "depot") == 12)
    for number in range(12):
        batch = depot.receive(limit=1, wait=30)
        assert get_event_data(batch) == [number]
        wait_until(hub.service._broker.get_consumer("depot")._task.done)
        depot.acknowledge(batch)
    assert redelivery_flags == [False] * 12
