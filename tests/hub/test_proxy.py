"""The hub behind a reverse proxy, under a path prefix."""

import json
from contextlib import closing
from urllib.parse import urljoin

import pytest

from tests.bus.systems import RecordingSubscriber, wait_for_connection_state
from tests.hub.environment import HubClient, build_event, get_problem_detail
from tests.hub.reverse_proxy import MAX_BODY_BYTES, ReverseProxy


@pytest.fixture
def proxy(hub):
    with closing(ReverseProxy(hub.port, "/services/hub")) as proxy:
        yield proxy


def publish_attachment(source):
    reference = source.post("/v1/attachments", content=b"file").json()
    source.publish(build_event(1, attachments={"a": reference}))


@pytest.mark.parametrize("configuration", ["header", "root path", "root path, not stripped"])
def test_attachment_url_resolves_under_a_path_prefix(hub, proxy, erp, depot, configuration):
    if configuration == "header":
        proxy.added_headers = {"x-forwarded-prefix": f"{proxy.prefix}/"}
    else:
        proxy.strips_prefix = configuration == "root path"
        hub.stop()
        hub.start(path_prefix=proxy.prefix)
    publish_attachment(erp)
    hub_url = proxy.origin + proxy.prefix
    with HubClient(hub_url, depot.token) as client:
        url = json.loads(client.receive()["events"][0]["attachments"])["a"]["url"]
        assert client.get(urljoin(f"{hub_url}/v1/queue/receive", url)).content == b"file"
        assert client.get(hub_url + url).content == b"file"
        assert client.get("/openapi.json").json()["servers"] == [{"url": proxy.prefix}]


def test_invalid_path_prefix_is_refused(depot, run_cli):
    for prefix in ("hub", "//other", "/a/../b", "/a?b"):
        response = depot.get("/v1/queue", headers={"x-forwarded-prefix": prefix})
        assert "X-Forwarded-Prefix" in get_problem_detail(response, 400)
    assert "--root-path" in run_cli("hub serve --root-path hub").error_line


def test_batch_over_the_proxy_limit_is_split(proxy, erp, depot, create_app):
    source = create_app("erp", bus=proxy.get_bus_url(erp.token))
    bodies = [str(number) * 300_000 for number in range(8)]
    source.exchange("orders").publish_many(("order", body) for body in bodies)
    source.drain()
    assert depot.consume_events() == bodies


@pytest.mark.parametrize("oversized_part", ["attachment", "body"])
def test_413_names_the_proxy_limit_and_holds_the_key(proxy, erp, depot, create_app, oversized_part):
    source = create_app("erp", bus=proxy.get_bus_url(erp.token), payload_limit=2**21)
    orders = source.exchange("orders").using(order_key="7")
    if oversized_part == "attachment":
        orders.using(attachments={"a": bytes(MAX_BODY_BYTES + 1)}).publish("order", "1")
    else:
        orders.publish("order", "1" * (MAX_BODY_BYTES - 10))
    orders.publish("order", "2")
    orders.using(order_key="8").publish("order", "3")
    source.drain()
    [dead] = source.jobs(state="dead")
    assert "proxy's body size limit (in nginx, client_max_body_size" in dead.failures[-1].error
    assert depot.consume_events() == ["3"]
    proxy.max_body_bytes *= 2
    source.retry(dead.id)
    source.drain()
    assert [body[0] for body in depot.consume_events()] == ["1", "2"]


def test_404_from_the_proxy_leaves_the_event_on_the_hub(proxy, erp, depot, create_app):
    publish_attachment(erp)
    proxy.blocked_path = "/attachments/"
    receiver = RecordingSubscriber(create_app("depot", bus=proxy.get_bus_url(depot.token)))
    assert receiver.drain_bodies() == []
    assert (
        "a proxy returned 404"
        in wait_for_connection_state(receiver.app, "receiving", "down").detail
    )
    proxy.blocked_path = None
    assert receiver.drain_bodies() == [1]
