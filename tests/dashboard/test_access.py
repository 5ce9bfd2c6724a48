import logging

import pytest
from fastapi import FastAPI
from litestar import Litestar, asgi
from starlette.applications import Starlette
from starlette.responses import RedirectResponse
from starlette.routing import Mount

import sendoff
from sendoff.dashboard import Dashboard, Token
from tests.dashboard.fixtures import (
    PAGES,
    SECRET,
    create_failing_task,
    extract_text,
    extract_urls,
    list_job_ids,
)

pytestmark = pytest.mark.stores("memory")

ACTIONS = ("retry?id=1", "purge?all=dead", "cancel?id=2", "pause?queue=default")


@pytest.fixture
def untouched(app):
    """Each of ACTIONS would change this store, and none may."""
    fail = create_failing_task(app)
    fail.enqueue("private")
    app.drain()
    fail.enqueue("private")
    yield
    assert (list_job_ids(app, "dead"), list_job_ids(app, "ready"), app.status()[0].paused) == (
        [1],
        [2],
        False,
    )


@pytest.mark.parametrize(
    "offer",
    [{}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer é".encode()}],
    ids=["none", "wrong", "beyond ASCII"],
)
def test_visitor_without_the_token_sees_and_changes_nothing(client, untouched, offer):
    client.headers = offer
    responses = [*map(client.get, (*PAGES, "?token=", "?token=%ff")), *map(client.post, ACTIONS)]
    assert {each.status_code for each in responses} == {401}
    assert not any("private" in each.text or "default" in each.text for each in responses)


def test_link_trades_the_token_for_a_cookie_that_does_not_reveal_it(client):
    client.headers = {}
    response = client.get(f"jobs?state=dead&token={SECRET}")
    assert response.headers["location"] == "jobs?state=dead"
    assert "HttpOnly; SameSite=Lax" in response.headers["set-cookie"]
    assert SECRET not in response.headers["set-cookie"]
    assert client.get("jobs").status_code == 200


def test_action_is_logged_without_the_token(client, app, caplog):
    create_failing_task(app).enqueue("x")
    caplog.set_level(logging.INFO, "sendoff")
    client.post(f"cancel?id=1&token={SECRET}")
    assert caplog.messages == ["Dashboard: Cancelled job 1. (cancel?id=1)"]


def test_cookie_ends_with_its_token(client, server, app):
    client.headers = {}
    client.get(f"?token={SECRET}")
    server.site = Dashboard(app, auth=Token(f"another {SECRET}"))
    assert client.get("").status_code == 401


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://elsewhere.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
    ],
    ids=str,
)
def test_action_from_another_site_is_refused(client, untouched, headers):
    assert {client.post(each, headers=headers).status_code for each in ACTIONS} == {403}


def test_link_from_another_site_opens_but_its_script_cannot_read(client):
    assert client.get("", headers={"Sec-Fetch-Site": "cross-site"}).status_code == 200
    assert client.get("", headers={"Origin": "https://elsewhere.example"}).status_code == 403


@pytest.mark.parametrize(
    ("hosts", "host", "status"),
    [
        ((), "localhost:80", 200),
        ((), "[::1]:8470", 200),
        ((), "elsewhere.example", 400),
        ((), "localhost.elsewhere.example", 400),
        (["Ops.example"], "ops.EXAMPLE:8443", 200),
        ("ops.example", "o", 400),
        (["*"], "elsewhere.example", 200),
    ],
)
def test_only_known_hosts_are_answered(client, server, app, hosts, host, status):
    server.site = Dashboard(app, auth="external", hosts=hosts)
    assert client.get("", headers={"Host": host}).status_code == status


def test_action_by_get_is_refused(client, untouched):
    assert {client.get(each).status_code for each in ACTIONS} == {405}


def test_read_only_dashboard_has_no_buttons_and_refuses_actions(client, server, app, untouched):
    assert 'method="post"' in client.get("dead").text
    server.site = Dashboard(app, auth=Token(SECRET), read_only=True)
    assert {client.post(each).status_code for each in ACTIONS} == {403}
    assert not any('method="post"' in client.get(each).text for each in PAGES)


async def _is_staff(scope):
    return dict(scope["headers"]).get(b"x-role") == b"staff"


@pytest.mark.parametrize(
    ("auth", "status"),
    [
        (_is_staff, 200),
        (lambda scope: scope["method"] == "GET", 200),
        (lambda scope: _is_staff(scope | {"headers": []}), 403),
        (lambda _: RedirectResponse("/login"), 403),
        (lambda _: 1 / 0, 500),
    ],
    ids=["async", "sync", "false later", "merely truthy", "raises"],
)
def test_function_admits_only_by_returning_true(client, server, app, auth, status):
    server.site = Dashboard(app, auth=auth)
    assert client.get("", headers={"X-Role": "staff"}).status_code == status


@pytest.mark.parametrize(
    ("make", "remedy"),
    [
        (lambda app: Dashboard(app), "auth is required"),
        (lambda app: Dashboard(app, auth=False), "auth is required"),
        (lambda app: Dashboard(app, auth=SECRET), "auth=Token"),
        (lambda _: Token("short"), "at least 16"),
        (lambda _: Token(None), "at least 16"),
        (lambda _: Dashboard(FastAPI(), auth="external"), "not a FastAPI"),
        (lambda app: Dashboard(app, auth="external", hosts=["https://a.example"]), "bare name"),
    ],
)
def test_unsafe_or_unclear_setup_is_refused(app, make, remedy):
    with pytest.raises(sendoff.ConfigurationError, match=remedy) as caught:
        make(app)
    assert SECRET not in str(caught.value)


def test_every_answer_has_a_strict_policy(client):
    for path in ("", "nowhere", "live.js", "jobs/"):
        policy = client.get(path).headers["content-security-policy"]
        assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
        assert "unsafe" not in policy


def test_dashboard_leaves_logging_alone(app):
    before = (logging.root.level, logging.root.handlers[:])
    Dashboard(app, auth="external")
    assert (logging.root.level, logging.root.handlers) == before


def _in_fastapi(prefix, dashboard):
    site = FastAPI()
    site.mount(prefix, dashboard)
    return site


def _in_starlette(prefix, dashboard):
    return Starlette(routes=[Mount(prefix, dashboard)])


def _in_litestar(prefix, dashboard):
    return Litestar([asgi(prefix, is_mount=True, copy_scope=True)(dashboard)], logging_config=None)


@pytest.mark.parametrize("prefix", ["/jobs", "/admin/back office"])
@pytest.mark.parametrize("mount", [_in_fastapi, _in_starlette, _in_litestar])
def test_mounted_dashboard_stays_under_its_prefix(client, server, app, mount, prefix):
    create_failing_task(app).enqueue("first")
    server.site = mount(prefix, Dashboard(app, auth=Token(SECRET)))
    client.headers, client.follow_redirects = {}, True
    assert client.get(prefix).status_code == 401
    overview = client.get(f"{prefix}?token={SECRET}")
    assert overview.url.path == f"{prefix}/"
    for path in {*extract_urls(overview, "href"), *extract_urls(overview, "src")}:
        response = client.get(overview.url.join(path))
        assert response.status_code == 200 and response.url.path.startswith(f"{prefix}/")
    job = client.get(f"{prefix}/job/?id=1")
    cancelled = client.post(job.url.join(extract_urls(job, 'method="post" action')[0]))
    assert cancelled.url.path == f"{prefix}/jobs"
    assert "Cancelled job 1." in extract_text(cancelled)
