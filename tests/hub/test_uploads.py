"""Upload quotas, and uploads of several files in one request."""

import json

import pytest

from tests.bus.systems import wait_for_connection_state
from tests.hub.environment import build_event, get_problem_detail
from tests.hub.test_attachments import LARGE_CONTENT, list_files
from tests.support.waiting import wait_until

QUOTA = 100_000


@pytest.fixture
def limited(hub):
    return hub.create_client("erp", upload_quota=QUOTA)


def upload_form(client, *named_contents):
    return client.post("/v1/attachments/batch", files=[("file", part) for part in named_contents])


def test_form_response_is_the_attachments_attribute_of_an_event(erp, depot):
    contents = {"Rechnung ä.xml": b"<invoice/>\r\n--", "scan.pdf": LARGE_CONTENT, "empty": b""}
    references = upload_form(erp, *contents.items()).raise_for_status().json()
    assert erp.publish(build_event(attachments=references)) == ["accepted"]
    links = json.loads(depot.receive()["events"][0]["attachments"])
    assert {name: depot.get(link["url"]).content for name, link in links.items()} == contents


@pytest.mark.parametrize(
    ("parts", "status", "expected"),
    [
        ([("a", b"1"), ("a", b"2")], 400, "two files are named 'a'"),
        ([(str(index), b"") for index in range(101)], 413, "up to 100"),
        ([("a", b"1"), ("b", bytes(1001))], 413, "'b' exceeds the limit of 1,000 bytes"),
    ],
)
def test_refused_form_leaves_no_file(hub, erp, parts, status, expected):
    hub.service.attachments.max_bytes = 1000
    assert expected in get_problem_detail(upload_form(erp, *parts), status)
    wait_until(lambda: not list_files(hub.files_directory))


@pytest.mark.parametrize(
    ("content_type", "body", "status"),
    [
        ("text/plain", b"text", 415),
        ("multipart/form-data", b"", 400),
        ("multipart/form-data; boundary=b", b"--b--\r\n", 400),
        (
            "multipart/form-data; boundary=b",
            b'--b\r\nContent-Disposition: form-data; name="a"\r\n\r\ntruncated',
            400,
        ),
    ],
)
def test_malformed_form_is_refused(hub, erp, content_type, body, status):
    headers = {"content-type": content_type}
    get_problem_detail(erp.post("/v1/attachments/batch", content=body, headers=headers), status)
    wait_until(lambda: not list_files(hub.files_directory))


def test_quota_limits_one_system_across_restarts_until_files_are_deleted(hub, limited, monkeypatch):
    monkeypatch.setattr("sendoff.hub.upload_quotas.MAX_MEASURE_TIME_FRACTION", float("inf"))
    content = bytes(60_000)
    path = limited.post("/v1/attachments", content=content).json()["path"]
    hub.stop()
    hub.start()
    for body in (content, iter([content])):
        response = limited.post("/v1/attachments", content=body)
        assert "stores 60,000 bytes" in get_problem_detail(response, 429)
        assert "retry-after" in response.headers
    get_problem_detail(upload_form(limited, ("a", bytes(30_000)), ("b", bytes(30_000))), 429)
    assert limited.put(f"/v1/attachments/{path}", content=content).status_code == 201
    assert hub.create_client("crm").post("/v1/attachments", content=content).status_code == 201
    (hub.files_directory / path).unlink()
    assert limited.post("/v1/attachments", content=bytes(QUOTA)).status_code == 201


def test_file_above_the_whole_quota_is_refused_permanently(limited):
    response = limited.post("/v1/attachments", content=bytes(QUOTA + 1))
    assert "--upload-quota" in get_problem_detail(response, 413)


def test_empty_files_use_the_quota(limited):
    statuses = [limited.post("/v1/attachments").status_code for _ in range(25)]
    assert statuses == [201] * 24 + [429]


def test_full_quota_delays_only_the_key_of_the_message(hub, limited, depot, create_app):
    app = create_app("erp")
    orders = app.exchange("orders")
    for number in (1, 2):
        orders.using(order_key="a", attachments={"scan": bytes(60_000)}).publish("order", number)
    orders.using(order_key="a").publish("order", 3)
    orders.using(order_key="b").publish("order", 4)
    with app.worker():
        assert "quota" in wait_for_connection_state(app, "sending", "refused").detail
        assert depot.consume_events(2) == [1, 4]
        hub.admin.set_system_limits("erp", upload_quota=None)
        assert depot.consume_events(2) == [2, 3]


def test_commands_set_and_lift_a_quota(hub, run_cli):
    hub.register_system("erp")
    assert (
        "upload quota 5 MiB"
        in run_cli("hub system limit erp --upload-quota 5 --url", hub.store_url).text
    )
    [system] = run_cli("hub system list --json --url", hub.store_url).json["systems"]
    assert system["upload_quota_bytes"] == 5 * 1024 * 1024
    run_cli("hub system limit erp --lift --url", hub.store_url)
    assert hub.admin.get_system("erp").upload_quota is None
