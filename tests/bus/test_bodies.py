"""A body reaches its subscriber as it was sent, on every path."""

import zlib
from base64 import b64encode
from contextlib import ExitStack, closing
from dataclasses import dataclass

import pytest

import sendoff
from sendoff.core import cloudevents
from tests.core.samples import create_handler
from tests.core.test_typed_values import TYPED_VALUES, describe_value
from tests.hub.environment import HubEnvironment, build_event, get_problem_detail
from tests.support.waiting import wait_until

XML = "<order>Заказ 7</order>"
DECLARED_XML = f'<?xml version="1.0" encoding="koi8-r"?>{XML}'
# The content type, the bytes that are sent, and their text.
BODIES = [
    ("application/xml", XML.encode(), XML),
    ("application/soap+xml", XML.encode("utf-16"), XML),
    ("application/xml", DECLARED_XML.encode("koi8-r"), DECLARED_XML),
    ('text/xml; charset="windows-1251"', XML.encode("cp1251"), XML),
    ("text/csv", b"\xef\xbb\xbfa;b\r\n", "a;b\r\n"),
    ("text/plain", b"PAID", "PAID"),
    ("text/plain", b"", ""),
    ("application/octet-stream", b"PAID", "PAID"),
    ("application/json", b'{"id": 7}', '{"id": 7}'),
    ("text/plain; charset=unknown", b"\xff", None),
    ("image/png", b"\x89PNG\xff\0", None),
]


@dataclass
class Charge:
    amount: int


@dataclass
class Refund:
    amount: int


def build_ledger(length):
    """Return items whose JSON is alike, so that only the hints distinguish their classes."""
    return [(Charge if index % 3 else Refund)(1) for index in range(length)]


@pytest.fixture(params=["local", "rabbit", "hub", "hub with a broker"])
def apps(request, tmp_path):
    """A publishing App and a subscribing App."""
    with ExitStack() as cleanup:

        def create_app(name, bus):
            app = sendoff.App(f"sqlite:///{tmp_path}/{name}.db", name=name, bus=bus)
            return cleanup.enter_context(closing(app))

        if request.param == "local":
            yield (create_app("shop", None),) * 2
        elif request.param in ("rabbit", "hub"):
            bus = request.getfixturevalue(request.param)
            yield create_app("shop", bus.get_url("shop")), create_app("depot", bus.get_url("depot"))
        else:
            rabbit = request.getfixturevalue("rabbit")
            hub = HubEnvironment(
                f"sqlite:///{tmp_path}/hub.db", tmp_path / "files", rabbit.get_url("hub")
            )
            cleanup.enter_context(closing(hub)).start().add_route("shop", "depot")
            yield create_app("shop", hub.get_url("shop")), create_app("depot", hub.get_url("depot"))


def deliver_messages(apps, messages, is_complete):
    publisher, subscriber = apps
    subscriber.drain()
    publisher.enqueue_many(messages)
    publisher.drain()
    with subscriber.worker():
        wait_until(is_complete, timeout=60)


def test_text_and_bytes_arrive_as_sent(apps):
    publisher, subscriber = apps
    texts, data = {}, {}

    @subscriber.exchange("orders").subscribe("text")
    def receive_text(body: str):
        texts[sendoff.current().subject] = body

    @subscriber.exchange("orders").subscribe("#")
    def receive_bytes(body: bytes):
        job = sendoff.current()
        data[job.attributes["subject"]] = (job.content_type, body)

    messages = [
        publisher.exchange("orders")
        .using(subject=str(index))
        .message("binary" if text is None else "text", body, content_type=content_type)
        for index, (content_type, body, text) in enumerate(BODIES)
    ]
    expected = {str(index): body[2] for index, body in enumerate(BODIES) if body[2] is not None}
    deliver_messages(apps, messages, lambda: len(data) + len(texts) == len(BODIES) + len(expected))
    assert texts == expected
    assert data == {str(index): body[:2] for index, body in enumerate(BODIES)}


def test_typed_bodies_arrive_identical(apps):
    publisher, subscriber = apps
    received = {name: [] for name in TYPED_VALUES}
    messages = []
    for name, (annotation, value) in TYPED_VALUES.items():
        subscribe = subscriber.exchange("orders").subscribe(name, name=name, queue="typed")
        subscribe(create_handler(annotation, received[name].append))
        messages.append(publisher.exchange("orders").message(name, value))
    deliver_messages(apps, messages, lambda: all(received.values()))
    assert {name: describe_value(values[0]) for name, values in received.items()} == {
        name: describe_value(value) for name, (_, value) in TYPED_VALUES.items()
    }


def test_body_with_large_hints_arrives_identical(apps):
    publisher, subscriber = apps
    ledger, bodies = build_ledger(1000), []
    subscribe = subscriber.exchange("orders").subscribe("#")
    subscribe(create_handler(list[Charge | Refund], bodies.append))
    deliver_messages(apps, [publisher.exchange("orders").message("ledger", ledger)], lambda: bodies)
    assert bodies == [ledger]


def test_hints_too_large_for_a_bus_are_refused_only_on_a_bus(rabbit, calls):
    ledger = build_ledger(20_000)
    with closing(sendoff.App("memory://", name="shop", bus=rabbit.get_url("shop"))) as app:
        with pytest.raises(sendoff.InvalidJob, match=r"type hints.*split it"):
            app.exchange("orders").publish("ledger", ledger)
        assert app.jobs() == []
    with closing(sendoff.App("memory://")) as app:
        app.exchange("orders").subscribe("#")(create_handler(list[Charge | Refund], calls.append))
        app.exchange("orders").publish("ledger", ledger)
        app.drain()
    assert calls == [ledger]


@pytest.mark.parametrize(
    "hints",
    ["{", "!", "é", "AAAA", b64encode(zlib.compress(b'{"a":"%s"}' % (b"x" * 2**21))).decode()],
    ids=range(5),
)
def test_invalid_or_oversized_hints_of_another_program_are_ignored(hints):
    attributes = {"id": "1", "source": "till", "sendoffhints": hints}
    assert cloudevents.decode_binary_event(attributes, None, b"1", "orders", "", {}).hints is None


def test_attributes_of_a_plain_client_reach_the_handler(bus, depot):
    bus.send_event(
        XML.encode("cp1251"), "text/xml; charset=cp1251", id="1", subject="7", tenant="acme"
    )
    assert depot.drain_bodies() == [XML]
    [job] = depot.jobs
    assert (job.subject, job.content_type) == ("7", "text/xml; charset=cp1251")
    assert job.attributes.items() >= {"id": "1", "tenant": "acme", "type": "order"}.items()


@pytest.mark.stores("memory")
def test_text_is_published_in_its_charset(app, calls):
    orders = app.exchange("orders")
    orders.subscribe("#")(create_handler(bytes, calls.append))
    orders.using(content_type="text/xml; charset=cp1251").publish_many([("order", XML)])
    app.drain()
    assert calls == [XML.encode("cp1251")]


@pytest.mark.parametrize(
    ("body", "content_type", "problem"),
    [
        (XML, "text/xml; charset=ascii", "cannot be sent as"),
        (XML, "text/xml; charset=zlib", "unknown"),
        ({"id": 7}, "text/xml", "str or bytes"),
        ("{", "application/json", "cannot be sent as"),
        (XML, "xml", "media type"),
        ("{}", "application/cloudevents+json", "media type"),
        (bytes(2**20 + 1), "image/png", "over the limit"),
    ],
    ids=range(7),
)
def test_body_that_does_not_match_its_content_type_is_refused(body, content_type, problem):
    with pytest.raises(sendoff.InvalidJob, match=problem):
        sendoff.App("memory://").exchange("orders").message("k", body, content_type=content_type)


@pytest.mark.parametrize(("annotation", "expected"), [(str, "/wA="), (bytes, b"\xff\0")])
def test_message_stored_by_release_0_1_is_decoded_as_before(annotation, expected, calls):
    app = sendoff.App("memory://")
    app.exchange("orders").subscribe("#", name="receive")(create_handler(annotation, calls.append))
    payload = '{"$":"message","exchange":"orders","key":"order","body":"/wA="}'
    app._state.registry.definitions["receive"].codec.call_handler(payload)
    assert calls == [expected]


def test_hub_validates_events_as_cloudevents_specifies(hub):
    hub.add_route("erp", "depot")
    erp, depot = hub.create_client("erp"), hub.create_client("depot")
    headers = {"ce-id": '"1"', "ce-type": '"a \\"b\\""', "ce-exchange": "orders"}
    erp.post("/v1/events", content=b"1", headers=headers).raise_for_status()
    erp.publish(build_event(2, data_base64=None, time="2030-01-31t12:00:00z"))
    erp.publish(build_event(XML, datacontenttype="application/xml"))
    quoted, timed, structured = depot.receive()["events"]
    assert (quoted["id"], quoted["type"]) == ("1", 'a "b"')
    assert (timed["data"], timed["time"]) == (2, "2030-01-31T12:00:00+00:00")
    assert structured["data"] == XML
    for name, value in [("subject", ""), ("subject", 7), ("dataschema", True)]:
        assert name in get_problem_detail(
            erp.post("/v1/events", json=build_event(1, **{name: value})), 400
        )


def test_nested_event_cannot_replace_the_source_on_a_broker(rabbit, tmp_path):
    hub = HubEnvironment(f"sqlite:///{tmp_path}/hub.db", tmp_path / "files", rabbit.get_url("hub"))
    app = sendoff.App("memory://", name="shop", bus=rabbit.get_url("shop"))
    with closing(hub), closing(app):
        hub.register_system("shop", amqp=True)
        hub.start().add_route("erp", "shop")
        sources = []
        app.exchange("orders").subscribe("#", name="receive")(
            lambda body: sources.append(sendoff.current().source)
        )
        app.drain()
        nested = {"id": "1", "source": "bank", "data": 1}
        hub.create_client("erp").publish(
            build_event(nested, datacontenttype="application/cloudevents+json")
        )
        with app.worker():
            wait_until(lambda: sources, timeout=60)
    assert sources == ["erp"]
