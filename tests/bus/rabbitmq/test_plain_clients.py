"""Interoperability with programs that use pika and the CloudEvents SDK without Sendoff."""

import json
from datetime import UTC, datetime
from decimal import Decimal

import pamqp.decode
import pytest
from cloudevents.core.bindings import rabbitmq as sdk
from cloudevents.core.v1.event import CloudEvent

from tests.bus.systems import RecordingSubscriber, list_undecodable
from tests.monitoring.helpers import wait_for_finding

STRUCTURED = "application/cloudevents+json"


def test_plain_client_reads_what_is_published(bus, shop, orders):
    with bus.open_channel() as channel:
        channel.exchange_declare("orders", "topic", durable=True)
        channel.queue_declare("plain", exclusive=True)
        channel.queue_bind("plain", "orders", "#")
        expires = datetime(2100, 1, 1, tzinfo=UTC)
        options = {"order_key": "o:1", "headers": {"region": "eu"}, "priority": 2}
        orders.using(**options, expires=expires).publish("order.eu", {"total": 5})
        shop.drain()
        _, properties, body = channel.basic_get("plain")
    assert (json.loads(body), properties.delivery_mode) == ({"total": 5}, 2)
    assert properties.headers["region"] == "eu"
    received = sdk.RabbitMQMessage(properties.headers, properties.content_type, body)
    event = sdk.from_rabbitmq_event(received)
    attributes = dict(event.get_attributes())
    assert attributes.pop("time").timestamp() == pytest.approx(shop.jobs()[0].created_at, abs=0.01)
    assert event.get_data() == {"total": 5}
    assert attributes == {
        "specversion": "1.0",
        "id": properties.message_id,
        "source": "shop",
        "type": "order.eu",
        "datacontenttype": "application/json",
        "sendoff": "1",
        "partitionkey": "o:1",
        "priority": "2",
        "expirytime": "2100-01-01T00:00:00+00:00",
    }


@pytest.mark.parametrize("encode", [sdk.to_binary_event, sdk.to_structured_event])
def test_event_from_the_sdk_is_delivered(bus, depot, encode):
    attributes = {"id": "1", "source": "/till", "type": "sold", "partitionkey": "o:1"}
    attributes |= {"specversion": "1.0", "time": datetime.now(UTC)}
    sent = encode(CloudEvent(attributes | {"datacontenttype": "application/json"}, {"total": 5}))
    bus.publish(sent.body, content_type=sent.content_type, headers=sent.headers)
    assert depot.drain_bodies() == [{"total": 5}]
    [job] = depot.jobs
    assert (job.source, job.message_id, job.order_key, job.headers) == ("/till", "1", "o:1", {})


def test_every_way_of_giving_an_identity_names_the_same_message(bus, depot):
    for prefix in ("ce-", "CE-", "ce_", "cloudEvents_", "cloudEvents:"):
        bus.publish(b"1", headers={f"{prefix}id": "1", f"{prefix}source": "till"})
    bus.publish(b"1", message_id="1", app_id="till")
    bus.publish(b'{"id": "1", "source": "till", "data": 1}', content_type=STRUCTURED)
    bus.publish(b"2", message_id="1")
    assert sorted(depot.drain_bodies()) == [1, 2]
    assert list_undecodable(depot.app) == []


def test_messages_without_an_id_are_all_handled(bus, depot):
    bus.publish_all([("order", b"1", {})] * 2)
    assert depot.drain_bodies() == [1, 1]


def test_reused_id_is_counted_dead_lettered_or_handled_by_its_content(bus, create_system, url):
    depot = RecordingSubscriber(create_system("depot", url)).join_bus()
    variants = [("created", b"1"), ("paid", b"1"), ("created", b"2")]
    for _ in range(2):
        bus.publish_all((key, data, {"message_id": "7"}) for key, data in variants * 2)
        depot.drain_bodies()
    assert sorted(job.routing_key for job in depot.jobs) == ["created", "paid"]
    assert depot.app.messages().duplicates == 9
    metrics = {metric.name: metric for metric in depot.app.collector().collect()}
    assert metrics["sendoff_duplicate_messages"].samples[0].value == 9
    [conflict] = depot.app.jobs(state="dead")
    assert 'already used id "7"' in conflict.failures[-1].error
    assert "--task sendoff:id-conflict" in wait_for_finding(depot.app, "bus-id-conflict").remedy
    depot.app.retry(conflict.id)
    assert depot.drain_bodies() == [1, 1, 2]


def test_data_and_headers_of_any_kind_are_delivered(bus, depot):
    depot.app.queue("record", concurrency=1)
    bus.send_event(b'{\n "a": 1\n}', "application/problem+json; charset=utf-8", id="1")
    bus.send_event(b"", id="2")
    bus.send_event("é\0".encode(), "text/plain", id="3")
    bus.send_event(b"\xff\x00", "image/png", id="4")
    event = {"id": "5", "source": "till", "data_base64": "/wA="}
    bus.publish(json.dumps(event), content_type=STRUCTURED)
    headers = {"list": ["a", "b"], "table": {"a": "b"}, "raw": b"\xff", "exact": Decimal("1.5")}
    bus.publish(b"6", message_id="6", headers=headers)
    assert depot.drain_bodies() == [{"a": 1}, None, "é\0", b"\xff\0", b"\xff\0", 6]
    assert depot.jobs[-1].headers == {
        "list": '["a","b"]',
        "table": '{"a":"b"}',
        "raw": "/w==",
        "exact": "1.5",
    }


def test_invalid_messages_are_dead_lettered_with_their_bytes_and_others_are_delivered(
    bus, create_system, url
):
    depot = RecordingSubscriber(create_system("depot", url)).join_bus()
    cases = {
        b'{"source": "till"}': ({"content_type": STRUCTURED}, "no id"),
        b"{not json": ({"id": "1"}, "not valid JSON"),
        b'"\xff"': ({"id": "2"}, "not valid JSON"),
        b"[" * 50_000 + b"]" * 50_000: ({"id": "3"}, "nested over 100"),
        b"[1]": ({"content_type": STRUCTURED}, "not a CloudEvent"),
        b"5": ({"id": "5", "sendoff": "2"}, "newer wire format"),
        b"6": ({"id": "6", "time": "yesterday"}, "its time must be like"),
        b"7": ({"id": "7", "partitionkey": "a\0b"}, "remove the NUL"),
        b"8": ({"id": "8", "priority": "high"}, "priority"),
        b"9": ({"id": "9", "attachments": "[]"}, "attachments"),
        b"10": ({"id": "x" * 2000}, "shorten it"),
    }
    for data, (attributes, _) in cases.items():
        bus.send_event(data, **attributes)
    bus.send_event(b'"good"', id="good")
    assert depot.drain_bodies() == ["good"]
    errors = dict(list_undecodable(depot.app))
    assert list(errors) == list(cases)
    assert [errors[data] for data, (_, reason) in cases.items() if reason not in errors[data]] == []
    depot.app.retry()
    assert (depot.drain_bodies(), depot.app.messages().dead) == (["good"], len(cases))


def test_binary_properties_do_not_block_the_queue(bus, depot):
    bus.publish(b"1", message_id="1", correlation_id=b"\xff\xfe")
    bus.publish(b"2", message_id="2", timestamp=1_900_000_000_000_000)
    bus.publish(b"3", message_id="3", key=b"\xff\0")
    bus.publish(b"4", message_id=b"\xff")
    bus.publish(b"5", message_id=b"\xfe")
    assert sorted(depot.drain_bodies()) == [1, 2, 3, 4, 5]


def test_message_with_unreadable_headers_is_dead_lettered(bus, depot):
    bus.publish(b"1", message_id="1", headers={b"\xff": "name"})
    bus.publish(b"2", message_id="2")
    assert depot.drain_bodies() == [2]
    [(data, error)] = list_undecodable(depot.app)
    assert data == b"1"
    assert "its headers cannot be read" in error
    assert "its headers cannot be read" in wait_for_finding(depot.app, "bus-unreadable").evidence


def test_client_library_stays_strict_for_the_rest_of_the_application(depot):
    with pytest.raises(UnicodeDecodeError):
        pamqp.decode.by_type(b"\x01\xff", "shortstr")
