"""The hub's metrics and its log of refused requests."""

import httpx
from prometheus_client.parser import text_string_to_metric_families

from harness.ports import LOOPBACK, find_free_port
from tests.hub.environment import NO_CERTIFICATES, build_event
from tests.hub.test_process import wait_for_address


def test_metrics_port_serves_counters_backlogs_and_upload_usage(hub, erp, depot, project):
    hub.stop()
    port = find_free_port()
    options = ["--port", hub.port, "--metrics-port", port, "--upload-quota", 2]
    wait_for_address(project.start_sendoff("hub", "serve", "--url", hub.store_url, *options))
    event = build_event()
    erp.publish(event, event, build_event(), build_event(exchange="other"))
    erp.post("/v1/attachments", content=bytes(5000))
    depot.acknowledge(depot.receive(), count=1)
    hub.create_token_client("wrong").get("/v1/system")

    text = httpx.get(f"http://{LOOPBACK}:{port}/metrics", verify=NO_CERTIFICATES, timeout=60).text
    samples = {
        (sample.name.removeprefix("sendoff_hub_"), *dict(sorted(sample.labels.items())).values()): (
            sample.value
        )
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    expected = {
        ("sendoff_store_up",): 1,
        ("requests_total", "publish", "422", "erp"): 1,
        ("requests_total", "", "401", ""): 1,
        ("published_events_total", "accepted", "erp"): 2,
        ("published_events_total", "duplicate", "erp"): 1,
        ("published_events_total", "unroutable", "erp"): 1,
        ("delivered_events_total", "depot"): 2,
        ("acknowledged_events_total", "depot"): 1,
        ("backlog_events", "acme", "depot"): 1,
        ("source_backlog_events", "acme", "erp"): 1,
        ("dead_letters", "acme", "depot"): 0,
        ("upload_bytes", "acme", "erp"): 5000,
        ("upload_quota_bytes", "acme", "erp"): 2 * 1024 * 1024,
    }
    assert {key: samples.get(key) for key in expected} == expected
    assert samples["backlog_age_seconds", "acme", "depot"] > 0
    assert erp.get("/metrics").status_code == 404


def test_refusals_are_logged_with_their_system_and_without_credentials(hub, erp, caplog):
    erp.post("/v1/queue/receive", params={"limit": erp.token})
    erp.get(f"/v1/{erp.token}/%1b", params={"ticket": "ticket-secret"})
    hub.create_token_client("mistyped-secret").get("/v1/system")
    assert [message.partition(":")[0] for message in caplog.messages if "Refused" in message] == [
        'Refused POST /v1/queue/receive from system "erp" at 127.0.0.1 with status 400',
        'Refused GET /v1/sendoff_***/\\x1b from system "erp" at 127.0.0.1 with status 404',
        "Refused GET /v1/system from 127.0.0.1 with status 401",
    ]
    logged = "".join(record.getMessage() for record in caplog.records if record.name == "sendoff")
    assert not any(secret in logged for secret in (erp.token[8:12], erp.token[-8:], "-secret"))


def test_repeated_refusals_are_counted_in_the_next_line(hub, caplog, monkeypatch):
    client = hub.create_token_client("wrong")
    for now in (100, 101, 102, 111):
        monkeypatch.setattr("sendoff.hub.request_log.monotonic", lambda now=now: now)
        client.get("/v1/system")
    first, second = (message for message in caplog.messages if "Refused" in message)
    assert second == f"{first} (2 more since the last such line)"
