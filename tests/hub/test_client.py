"""Behaviour specific to an App on a hub. The transport suite covers the rest."""

import logging
import subprocess

import pytest

import sendoff
from harness.programs import find_program
from tests.bus.systems import RecordingSubscriber, wait_for_connection_state
from tests.hub.environment import build_event
from tests.support.waiting import wait_until


def test_token_comes_from_the_environment_and_is_never_shown(
    hub, erp, depot, create_app, monkeypatch, caplog
):
    caplog.set_level(logging.INFO)
    monkeypatch.setenv("SENDOFF_BUS_TOKEN", f"{erp.token}\n")
    source = create_app("erp", bus=f"{hub.address}/")
    source.exchange("orders").using(headers={"a": 1}, order_key="k").publish("", {"total": 3})
    source.drain()
    assert {record.name for record in caplog.records} == {"sendoff"}
    assert erp.token not in f"{caplog.text}{source.messages()}"
    [received_event] = depot.receive()["events"]
    expected = {"source": "erp", "routingkey": "", "headers": '{"a":1}', "partitionkey": "k"}
    assert received_event | expected | {"data": {"total": 3}} == received_event


def test_hub_with_a_certificate_is_usable_only_by_clients_that_trust_it(
    hub, create_app, tmp_path, monkeypatch
):
    pem = tmp_path / "hub.pem"
    request = "req -x509 -newkey ed25519 -nodes -subj /CN=hub -addext subjectAltName=IP:127.0.0.1"
    openssl = find_program("openssl", install="`apt install openssl`")
    subprocess.run([openssl, *request.split(), "-keyout", pem, "-out", pem], check=True)
    hub.add_route("erp", "depot")
    hub.stop()
    hub.start(certificate=pem)
    source = create_app("erp", bus=hub.get_url("erp").replace("http", "https", 1))
    source.exchange("orders").publish("order", 1)
    source.drain()
    assert (
        "CERTIFICATE_VERIFY_FAILED" in wait_for_connection_state(source, "sending", "down").detail
    )
    monkeypatch.setenv("SSL_CERT_FILE", str(pem))
    source.drain()
    assert hub.count_backlog("depot") == 1


def test_publisher_needs_no_token_but_a_worker_does(hub, create_app, monkeypatch):
    monkeypatch.delenv("SENDOFF_BUS_TOKEN", raising=False)
    source = create_app("erp", bus=hub.address)
    source.exchange("orders").publish("order", 1)
    with pytest.raises(sendoff.ConfigurationError, match="SENDOFF_BUS_TOKEN"):
        source.drain()


@pytest.mark.parametrize("url", ["http://", "https://:secret@hub:port", "http://hub?token=secret"])
def test_invalid_url_is_refused_without_appearing_in_the_error(url):
    with pytest.raises(sendoff.ConfigurationError, match="cannot be read") as caught:
        sendoff.App("memory://", name="erp", bus=url)
    assert "secret" not in str(caught.value)


def test_wrong_or_revoked_token_shows_in_status_and_loses_no_message(hub, erp, depot, create_app):
    def get_sender_error(bus):
        (source := create_app("erp", bus=bus)).drain()
        return wait_for_connection_state(source, "sending", "down").detail

    create_app("erp").exchange("orders").publish("order", 1)
    assert 'belongs to system "depot"' in get_sender_error(hub.get_url("depot"))
    hub.admin.revoke_token(erp.token)
    assert "401" in get_sender_error(hub.get_url("erp"))
    hub.tokens["erp"] = hub.admin.add_token("erp")
    create_app("erp").drain()
    assert depot.consume_events() == [1]


def test_sender_waits_for_its_limits_and_preserves_order(hub, depot, create_app):
    hub.admin.set_system_limits("erp", rate="30/s", backlog=40)
    source = create_app("erp")
    source.exchange("orders").publish_many(("order", number) for number in range(50))
    with source.worker():
        wait_until(lambda: source.messages().sent == 40)
        assert "429" in wait_for_connection_state(source, "sending", "blocked").detail
        assert depot.consume_events(50) == list(range(50))


def test_oversized_message_is_dead_lettered_and_others_are_delivered(depot, create_app):
    source = create_app("erp", payload_limit=2**21)
    bodies = [*(str(number) * 1_000_000 for number in range(9)), "x" * 2**20, "last"]
    source.exchange("orders").publish_many(("order", body) for body in bodies)
    source.drain()
    [dead] = source.jobs(state="dead")
    assert "send it as an attachment" in dead.failures[-1].error
    assert [body[0] for body in depot.consume_events()] == [*"012345678l"]


def test_routed_event_without_a_subscriber_is_kept_by_the_receiver(erp, depot, create_app):
    erp.publish(build_event(1, type="unknown"), build_event(None, type="known", data_base64="/wA="))
    receiver = RecordingSubscriber(create_app("depot"), "known")
    assert (receiver.drain_bodies(), receiver.app.messages().unroutable) == ([b"\xff\0"], 1)
