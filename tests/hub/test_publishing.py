"""What the hub accepts from a source, and what it refuses."""

import json
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor

import pytest
from cloudevents.core.bindings import http
from cloudevents.core.v1.event import CloudEvent

from sendoff.core.routing import Binding
from tests.hub.environment import build_event, get_problem_detail, on_both_stores
from tests.support.waiting import wait_until

BINARY_MODE_HEADERS = {"ce-id": "1", "ce-type": "order", "ce-exchange": "orders"}


@on_both_stores
def test_each_receiver_gets_one_delivery_of_each_matching_event(hub, erp):
    for pattern in ("order.eu.*", "*.eu.#"):
        hub.add_route("erp", "logistics", pattern)
    hub.add_route("erp", "fraud", binding=Binding("orders", "headers", headers={"large": True}))
    hub.add_route("shop", "fraud")
    statuses = erp.publish(
        build_event(1, type="order.eu.new", headers={"large": True}),
        build_event(2, type="other", routingkey="order.eu.new"),
        build_event(3, type="order.us.new", headers='{"large": true}'),
        build_event(4, type="order.us.new"),
        build_event(5, type="order.eu.new", exchange="refunds"),
    )
    assert statuses == ["accepted"] * 3 + ["unroutable"] * 2
    assert (
        hub.create_client("logistics").consume_events(),
        hub.create_client("fraud").consume_events(),
    ) == ([1, 2], [1, 3])
    assert hub.store.get_stats().counts == []


@on_both_stores
def test_duplicate_is_dropped_even_after_the_first_was_acknowledged(hub, erp, depot):
    one, two = build_event(1), build_event(2)
    assert erp.publish(one, one) == ["accepted", "duplicate"]
    assert depot.consume_events() == [1]
    hub.add_route("shop", "depot")
    assert erp.publish(two, one, one | {"source": "erp/other"})[1] == "duplicate"
    assert hub.create_client("shop").publish(one) == ["accepted"]
    assert depot.consume_events() == [2, 1, 1]


@on_both_stores
def test_concurrent_duplicates_are_accepted_once(erp, depot):
    events = [build_event(number) for number in range(30)]
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda _: [erp.publish(event)[0] for event in events], range(8))
    assert sum(statuses.count("accepted") for statuses in results) == 30
    assert depot.consume_events() == list(range(30))


def test_unroutable_event_is_refused_and_can_be_sent_again_once_it_has_a_route(hub, erp):
    unroutable_event = build_event(1)
    assert "no route" in get_problem_detail(erp.post("/v1/events", json=unroutable_event), 422)
    assert "1 of 1" in get_problem_detail(erp.post("/v1/events", json=[unroutable_event]), 422)
    route = hub.add_route("erp", "depot")
    assert erp.publish(unroutable_event) == ["accepted"]
    hub.admin.remove_route(route.id)
    assert erp.publish(build_event(2)) == ["unroutable"]
    assert hub.create_client("depot").consume_events() == [1]


def test_batch_with_more_deliveries_than_fit_in_one_commit_arrives_completely(
    hub, erp, depot, monkeypatch
):
    monkeypatch.setattr("sendoff.core.fifo_batches.MAX_DELIVERIES_PER_MOVE", 7)
    events = [build_event(number) for number in range(30)]
    assert erp.publish(*events, *events) == ["accepted"] * 30 + ["duplicate"] * 30
    assert depot.consume_events() == list(range(30))


@on_both_stores
def test_event_arrives_as_it_was_sent(erp, depot):
    sent = build_event(
        subject="é\n\0", traceparent="00-ab", count=3, time="2030-01-01T00:00:00+02:00"
    )
    text = json.dumps(sent).replace("null", '{\n"exact": [1.10, 1e400, 123456789012345678901234]}')
    erp.post("/v1/events", content=b"\xef\xbb\xbf" + text.encode()).raise_for_status()
    received = depot.post("/v1/queue/receive").text
    assert '{"exact":[1.10,1e400,123456789012345678901234]}' in received
    added = {"specversion": "1.0", "source": "erp", "data": None}
    assert json.loads(received)["events"][0] | {"data": None} == sent | added


def test_time_is_normalized_to_rfc_3339(erp, depot):
    erp.publish(build_event(time="2030-01-31 12:00+0100"))
    assert depot.receive()["events"][0]["time"] == "2030-01-31T12:00:00+01:00"


def test_binary_mode_carries_json_text_and_bytes(erp, depot):
    bodies = {
        "application/x-www-form-urlencoded": b'{"by": "curl"}',
        "text/csv": "é;1\r\n".encode(),
        "application/pdf": b"\xff\0",
    }
    for number, (content_type, body) in enumerate(bodies.items()):
        headers = BINARY_MODE_HEADERS | {
            "ce-id": str(number),
            "ce-subject": "caf%C3%A9",
            "content-type": content_type,
        }
        erp.post("/v1/events", content=body, headers=headers).raise_for_status()
    form, text, binary = depot.receive()["events"]
    assert (form["data"], form["subject"]) == ({"by": "curl"}, "café")
    assert (text["data"], text["datacontenttype"]) == ("é;1\r\n", "text/csv")
    assert (binary["data_base64"], "data" in binary) == (b64encode(b"\xff\0").decode(), False)


@pytest.mark.parametrize("mode", [http.to_binary_event, http.to_structured_event])
def test_cloudevents_library_can_publish_and_read(erp, depot, mode):
    attributes = {"type": "order", "source": "erp/sales", "datacontenttype": "application/json"}
    sent = CloudEvent(attributes, {"total": 3})
    request = mode(sent)
    erp.post("/v1/events?exchange=orders", content=request.body, headers=request.headers)
    [text] = map(json.dumps, depot.receive()["events"])
    received = http.from_structured_event(http.HTTPMessage({}, text.encode()))
    assert (received.get_id(), received.get_data()) == (sent.get_id(), {"total": 3})


def test_invalid_event_rejects_its_batch_with_its_index_and_cause(erp, depot):
    cases = [
        ({"id": None}, 400, "no id"),
        ({"id": 7}, 400, "id=7"),
        ({"id": "a\0"}, 400, "NUL"),
        ({"type": None}, 400, "no type"),
        ({"type": "x" * 256}, 400, "256 bytes"),
        ({"exchange": None}, 400, "no exchange"),
        ({"exchange": "a b"}, 400, "exchange='a b'"),
        ({"specversion": "0.3"}, 400, "specversion"),
        ({"routingKey": "a"}, 400, "lower-case"),
        ({"order": {"total": 1}}, 400, "put it in data"),
        ({"partitionKey": "a"}, 400, 'name it "partitionkey"'),
        ({"order_key": "a"}, 400, 'name it "partitionkey"'),
        ({"time": "2030-01-01 12:00"}, 400, "time zone"),
        ({"priority": "high"}, 400, "priority"),
        ({"headers": {"a": [1]}}, 400, "flat JSON object"),
        ({"headers": 3}, 400, "flat JSON object"),
        ({"attachments": "a.pdf"}, 400, "attachments"),
        ({"data_base64": "!"}, 400, "base64"),
        ({"data": json.loads("[" * 101 + "]" * 101)}, 400, "nested"),
        ({"data": "x" * 2**20}, 413, "attachment"),
        ({"subject": "x" * 2**16}, 413, "attributes"),
    ]
    for overrides, status, cause in cases:
        response = erp.post("/v1/events", json=[build_event(), build_event() | overrides])
        assert cause in get_problem_detail(response, status)
        assert response.json()["position"] == 1
    assert depot.consume_events() == []


def test_invalid_request_names_its_cause(erp):
    def stream_oversized_body():
        yield from (b" " * 2**20 for _ in range(9))

    cases = [
        ({"content": b""}, 400, "not a CloudEvent"),
        ({"content": b"[1]"}, 400, "not a CloudEvent"),
        ({"content": b'[{"id": "1"},]'}, 400, "JSON"),
        ({"content": b"[" * 100_000}, 400, "JSON"),
        ({"content": json.dumps(build_event()).encode("utf-16")}, 400, "UTF-8"),
        ({"content": json.dumps(build_event("\ud800"))}, 400, "JSON"),
        ({"content": b"a=1", "headers": BINARY_MODE_HEADERS}, 400, "not valid JSON"),
        ({"content": b"1", "headers": BINARY_MODE_HEADERS | {"ce-subject": "%ff"}}, 400, "UTF-8"),
        ({"content": b"1", "headers": BINARY_MODE_HEADERS | {"ce-data": "2"}}, 400, "attribute"),
        ({"content": b"1", "headers": {"content-encoding": "gzip"}}, 415, "uncompressed"),
        ({"json": build_event(), "params": {"exchnage": "a"}}, 400, "did you mean 'exchange'"),
        ({"json": [build_event()] * 1001}, 413, "up to 1,000"),
        ({"content": b" " * (2**23 + 1)}, 413, "8,388,608 bytes"),
        ({"content": stream_oversized_body()}, 413, "8,388,608 bytes"),
    ]
    for request, status, cause in cases:
        assert cause in get_problem_detail(erp.post("/v1/events", **request), status)


def test_source_over_its_rate_gets_retry_after_and_others_are_unaffected(hub, erp, depot):
    hub.add_route("shop", "depot")
    hub.admin.set_system_limits("erp", rate="3/h")
    partial_response = erp.post("/v1/events", json=[build_event(0)] * 4)
    assert (
        "send 3 now" in get_problem_detail(partial_response, 429),
        partial_response.json()["room"],
    ) == (True, 3)
    erp.publish(build_event(1), build_event(2), build_event(3))
    limited_response = erp.post("/v1/events", json=build_event(0))
    assert "may send 3/h" in get_problem_detail(limited_response, 429)
    assert 1100 < int(limited_response.headers["retry-after"]) <= 1201
    hub.create_client("shop").publish(build_event(4))
    assert depot.consume_events() == [1, 2, 3, 4]


@on_both_stores
def test_source_at_its_backlog_limit_waits_until_receivers_catch_up(hub, erp, depot):
    hub.add_route("erp", "archive")
    hub.add_route("shop", "depot")
    hub.admin.set_system_limits("erp", backlog=5)
    hub.create_client("shop").publish(*(build_event("other") for _ in range(10)))
    erp.publish(build_event(1), build_event(2))
    response = erp.post("/v1/events", json=build_event(0))
    assert "4 pending deliveries" in get_problem_detail(response, 429)
    assert response.headers["retry-after"] == "2"
    depot.consume_events()
    wait_until(lambda: erp.post("/v1/events", json=build_event(3)).is_success)
    assert hub.create_client("archive").consume_events() == [1, 2, 3]


def test_concurrent_requests_do_not_exceed_the_backlog_limit(hub, erp, depot):
    hub.admin.set_system_limits("erp", backlog=10)
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(
            lambda _: erp.post("/v1/events", json=build_event()).status_code, range(40)
        )
    assert (sorted(results), hub.count_backlog("depot")) == ([200] * 10 + [429] * 30, 10)
