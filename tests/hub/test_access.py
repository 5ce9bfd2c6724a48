"""No token reads, acknowledges or downloads what belongs to another system."""

import json
import re

import pytest

from sendoff.hub.api import build_app
from sendoff.hub.auth import PUBLIC_PATHS
from tests.hub.environment import build_event, get_event_data, get_problem_detail, on_both_stores
from tests.support.waiting import wait_until


@pytest.fixture
def rival(hub):
    return hub.create_client("rival", company="other")


def test_every_path_except_openapi_and_health_checks_requires_a_token(hub, erp):
    operations = [
        (method, re.sub(r"{\w+}", "0", path))
        for path, path_item in erp.get("/openapi.json").json()["paths"].items()
        for method in path_item
    ]
    for credentials in ("", "Bearer", "Bearer wrong", "Bearer é", f"Basic {erp.token}"):
        for method, path in [*operations, ("get", "/"), ("get", "/health/../v1/system")]:
            response = erp.request(method, path, headers={"authorization": credentials.encode()})
            assert response.status_code == (200 if path in PUBLIC_PATHS else 401)


def test_spec_lists_exactly_the_routes(hub, erp):
    routed_operations = {
        (route.path.replace(":str", ""), method.lower())
        for route in build_app(hub.service).routes
        for method in route.methods - {"OPTIONS"}
    }
    assert routed_operations == {
        (path, method)
        for path, path_item in erp.get("/openapi.json").json()["paths"].items()
        for method in path_item
    }


def test_foreign_host_foreign_origin_and_action_by_get_are_refused(hub, erp):
    assert "--allow-host" in get_problem_detail(
        erp.get("/v1/system", headers={"host": "evil.example"}), 421
    )
    for origin in ("https://evil.example", "null"):
        get_problem_detail(erp.get("/v1/system", headers={"origin": origin}), 403)
    assert erp.get("/v1/system", headers={"origin": hub.address}).json()["name"] == "erp"
    for path in ("events", "queue/receive", "queue/acknowledge", "queue/return"):
        response = erp.get(f"/v1/{path}")
        assert (response.status_code, response.headers["allow"]) == (405, "POST")
        assert "accepts only POST" in get_problem_detail(response, 405)


def test_system_cannot_impersonate_another(erp, depot, rival):
    for source in ("erp", "erp/rival", "rival2", "/rival", "https://erp"):
        assert '"rival"' in get_problem_detail(
            rival.post("/v1/events", json=build_event(source=source)), 403
        )
    assert rival.publish(build_event()) == ["unroutable"]
    assert depot.consume_events() == []


@on_both_stores
def test_system_cannot_receive_or_acknowledge_another_systems_events(erp, depot, rival):
    erp.publish(build_event(1))
    assert rival.consume_events() == erp.consume_events() == []
    batch = depot.receive(hold=600, consumer="a")
    renamed = {"receipt": batch["receipt"].replace("depot", "rival")}
    for action in ("acknowledge", "return"):
        get_problem_detail(rival.post(f"/v1/queue/{action}", json=batch), 403)
        rival.post(f"/v1/queue/{action}", json=renamed)
    assert depot.consume_events() == []
    assert get_event_data(depot.receive(consumer="a")) == [1]


def test_attachment_is_only_for_its_sender_and_its_receivers(hub, erp, depot, rival):
    reference = erp.post("/v1/attachments", content=b"secret").json()
    path = f"/v1/attachments/{reference['path']}"
    get_problem_detail(depot.get(path), 404)
    erp.publish(build_event(attachments={"a": reference}))
    link = json.loads(depot.receive()["events"][0]["attachments"])["a"]["url"]
    assert depot.get(link).content == erp.get(path).content == b"secret"
    other = erp.post("/v1/attachments", content=b"not sent").json()["path"]
    get_problem_detail(depot.get(link.replace(reference["path"], other)), 404)
    for url in (path, link, f"{path}?ticket=é", path.replace("/erp/", "/rival/..%2Ferp/")):
        get_problem_detail(rival.get(url), 404)
    get_problem_detail(rival.put(path, content=b"forged"), 403)
    hub.add_route("rival", "rival")
    get_problem_detail(
        rival.post("/v1/events", json=build_event(attachments={"a": reference})), 403
    )
    assert erp.get(path).content == b"secret"


@on_both_stores
def test_token_is_rotated_without_downtime_and_revoked_immediately(hub, erp):
    def get_statuses():
        return [client.get("/v1/system").status_code for client in clients]

    clients = [erp, hub.create_token_client(hub.admin.add_token("erp", overlap=600))]
    assert get_statuses() == [200, 200]
    hub.admin.revoke_token(clients[1].token)
    assert get_statuses() == [200, 401]
    clients.append(hub.create_token_client(hub.admin.add_token("erp", overlap=0)))
    assert get_statuses() == [401, 401, 200]
    assert not any(client.token in str(hub.store.read_entries("hub")) for client in clients)


def test_request_fails_if_its_token_is_revoked_during_the_upload(hub, erp, depot, monkeypatch):
    monkeypatch.setattr("sendoff.hub.requests.REAUTHENTICATION_THRESHOLD", 0)

    def stream_and_revoke_token():
        yield b"part"
        wait_until(lambda: any(hub.files_directory.rglob("0.*")))
        hub.admin.revoke_token(erp.token)

    get_problem_detail(erp.post("/v1/attachments", content=stream_and_revoke_token()), 401)
    assert list(hub.files_directory.rglob("0")) == []


def test_system_with_the_name_of_a_removed_one_inherits_nothing(hub, erp, depot):
    erp.publish(build_event(1))
    hub.admin.remove_system("depot", discard=True)
    successor = hub.create_client("depot", company="other")
    get_problem_detail(depot.get("/v1/system"), 401)
    assert (erp.publish(build_event(2)), successor.consume_events()) == (["unroutable"], [])
