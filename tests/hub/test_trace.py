"""Tracing a document through a sender, a hub and a receiver."""

import asyncio
import json
from contextlib import closing

import pytest

import sendoff
from sendoff.app.client import get_state
from tests.bus.systems import RecordingSubscriber
from tests.hub.environment import (
    MAX_ATTACHMENT_BYTES,
    HubEnvironment,
    build_event,
    get_problem_detail,
    on_both_stores,
)
from tests.support.clock import Clock
from tests.support.waiting import wait_until

KEY = "invoice-4711"


def list_pending(client, key):
    events = client.get("/v1/trace", params={"key": key}).raise_for_status().json()["events"]
    return {
        event["id"]: sorted(
            (delivery["receiver"], delivery["status"]) for delivery in event["pending"]
        )
        for event in events
    }


@pytest.fixture
def document(hub, create_app):
    """Two messages of KEY have been sent, and the depot has applied only the first."""
    hub.add_route("erp", "depot")
    erp, depot = create_app("erp"), RecordingSubscriber(create_app("depot"))
    for routing_key in ("order.created", "order.paid"):
        depot.drain_bodies()
        for key in (KEY, f"{KEY}0"):
            erp.exchange("orders").using(order_key=key).publish(routing_key, {"see": KEY})
        erp.drain()
    return erp, depot.app


@on_both_stores
def test_key_alone_shows_each_message_on_the_sender_the_hub_and_the_receiver(
    hub, document, run_cli
):
    erp_url, depot_url = (get_state(app).store_url.url for app in document)
    options = ["--url", depot_url, "--url", hub.store_url, "--url", erp_url]
    entries = run_cli(f"trace {KEY} --json", *options).json["entries"]
    assert [
        (entry["routing_key"], entry["side"], entry["status"], entry["receiver"])
        for entry in entries
    ] == [
        ("order.created", "sender", "sent", None),
        ("order.created", "hub", "acknowledged", None),
        ("order.created", "receiver", "applied", "record"),
        ("order.paid", "sender", "sent", None),
        ("order.paid", "hub", "waiting", "depot"),
    ]
    sent, _, applied = entries[:3]
    assert sent["stored_at"] <= sent["finished_at"] <= applied["finished_at"]
    _, *rows = run_cli("trace", sent["message_id"], *options).text.splitlines()
    assert [row.split()[:2] for row in rows] == [
        [sent["message_id"], side] for side in ("sender", "hub", "receiver")
    ]
    assert run_cli("trace 4711", *options).status == 1


def test_app_asks_its_hub(document):
    trace = asyncio.run(document[0].atrace_message(KEY, ask_hub=True))
    assert [(entry.side, entry.status, entry.receiver) for entry in trace] == [
        ("sender", "sent", None),
        ("hub", "acknowledged", None),
        ("sender", "sent", None),
        ("hub", "waiting", "depot"),
    ]


@pytest.mark.parametrize(("history", "max_senders"), [(7200, 1), (7200, 2), (False, 1)])
def test_sender_shows_a_sent_message_for_the_history_retention(hub, url, history, max_senders):
    hub.add_route("erp", "depot")
    options = {"bus": hub.get_url("erp"), "history": history, "max_senders": max_senders}
    with closing(sendoff.App(url, name="erp", **options)) as erp:
        clock = Clock(erp, url)
        orders = erp.exchange("orders").using(order_key=KEY, subject="7", headers={"iban": "DE89"})
        orders.publish("order.created", {"iban": "DE89"})
        erp.drain()
        [stored] = erp.trace_message(KEY)
        clock.advance(5400)
        get_state(erp).store.run_maintenance(full_scan=True)
        assert erp.jobs(stored.job_id) == erp.search_jobs("DE89") == []
        for id_or_key in (KEY, "7", stored.message_id):
            assert [
                (entry.status, entry.message_id, entry.routing_key, entry.finished_at)
                for entry in erp.trace_message(id_or_key)
            ] == [("sent", stored.message_id, "order.created", stored.finished_at)] * bool(history)
        clock.advance(3600)
        assert erp.trace_message(KEY) == []


def test_hub_trace_by_key_reports_that_delivered_events_are_omitted(hub, erp, depot, run_cli):
    erp.publish(build_event(id="v1", partitionkey=KEY), build_event(id="v2", partitionkey=KEY))
    for expected_status in (0, 1):
        depot.acknowledge(depot.receive(), count=1)
        result = run_cli(f"trace {KEY} --json --url", hub.store_url)
        assert result.status == expected_status and json.loads(result.out)["omits_delivered_events"]
        assert "only the ids of delivered events" in result.err
    assert not run_cli("trace v1 --json --url", hub.store_url).json["omits_delivered_events"]


def test_sent_message_that_the_hub_lacks_is_unknown(document, create_app, tmp_path, run_cli):
    with closing(HubEnvironment(f"sqlite:///{tmp_path}/restored.db", None)) as restored:
        restored.start().add_route("erp", "depot")
        erp = create_app("erp", bus=restored.get_url("erp"))
        expected = [("sender", "sent"), ("hub", "unknown")] * 2
        trace = erp.trace_message(KEY, ask_hub=True)
        assert [(entry.side, entry.status) for entry in trace] == expected
        assert "older backup" in trace[1].error
        options = ["--url", restored.store_url, "--url", get_state(erp).store_url.url]
        entries = run_cli(f"trace {KEY} --json", *options).json["entries"]
        assert [(entry["side"], entry["status"]) for entry in entries] == expected


def test_doctor_does_not_count_other_keys_as_waiting_behind_a_dead_message(
    hub, create_app, run_cli
):
    hub.add_route("erp", "depot")
    orders = (erp := create_app("erp")).exchange("orders")
    orders.using(order_key=KEY, attachments={"a": bytes(MAX_ATTACHMENT_BYTES + 1)}).publish("a", 1)
    erp.drain()
    orders.using(order_key="other").publish("a", 2)
    report = run_cli("doctor --url", get_state(erp).store_url.url).out
    assert "held-keys" in report and "waiting behind" not in " ".join(report.split())


def test_trace_without_a_token_shows_the_senders_side(
    hub, document, create_app, run_cli, monkeypatch
):
    monkeypatch.delenv("SENDOFF_BUS_TOKEN", raising=False)
    monkeypatch.setattr("sendoff.cli.trace.load_app", lambda _: create_app("erp", bus=hub.address))
    result = run_cli(f"trace {KEY} --json --app erp:app")
    assert [entry["status"] for entry in result.json["entries"]] == ["sent", "sent"]
    assert "SENDOFF_BUS_TOKEN" in result.err


def test_source_looks_up_only_its_own_event_ids(erp, depot):
    erp.publish(build_event(id="v1", partitionkey=KEY))
    depot.consume_events()
    body = {"key": KEY, "ids": ["v1", "v2"]}
    assert erp.post("/v1/trace", json=body).json()["events"] == [
        {"id": "v1", "source": "erp", "pending": []}
    ]
    assert depot.post("/v1/trace", json=body).json()["events"] == []
    for invalid_ids in (["v1"] * 1001, ["\0"], "v1"):
        response = erp.post("/v1/trace", json={"key": KEY, "ids": invalid_ids})
        assert "ids" in get_problem_detail(response, 400)


def test_source_sees_which_receivers_have_yet_to_acknowledge(hub, erp, depot):
    hub.add_route("erp", "audit")
    audit = hub.create_client("audit")
    erp.publish(build_event(id="v1", partitionkey=KEY), build_event(id="v2", subject=KEY))
    depot.acknowledge(depot.receive(), count=1)
    assert list_pending(erp, KEY) == {
        "v1": [("audit", "waiting")],
        "v2": [("audit", "waiting"), ("depot", "waiting")],
    }
    for _ in range(2):
        batch = audit.post("/v1/queue/receive", headers={"sendoff-max-attempts": "1"}).json()
        audit.acknowledge(batch, count=0)
    assert list_pending(erp, "v1") == {"v1": [("audit", "dead")]}
    audit.consume_events()
    depot.consume_events()
    assert list_pending(erp, "v2") == {"v2": []}
    assert list_pending(erp, "v3") == {}


def test_trace_shows_nothing_of_another_source(erp, depot):
    erp.publish(build_event(id="v1", partitionkey=KEY))
    assert list_pending(depot, "v1") == list_pending(depot, KEY) == {}
    assert "key=" in get_problem_detail(erp.get("/v1/trace"), 400)


def test_hub_with_a_broker_shows_an_event_until_it_is_forwarded(rabbit, store_url, run_cli):
    with closing(HubEnvironment(store_url, None, rabbit.get_url("hub"))) as hub:
        erp = hub.create_client("erp")
        hub.add_route("erp", "depot")
        with rabbit.outage():
            hub.start()
            erp.publish(build_event(id="v1", partitionkey=KEY))
            assert list_pending(erp, KEY) == {"v1": [("depot", "waiting")]}
        wait_until(lambda: list_pending(erp, "v1") == {"v1": []})
        [entry] = run_cli("trace v1 --json --url", store_url).json["entries"]
        assert entry["status"] == "forwarded"
