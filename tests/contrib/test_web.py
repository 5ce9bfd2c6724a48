"""The same web application in FastAPI, Starlette and Litestar."""

import asyncio

import fastapi
import litestar
import litestar.testing
import pytest
import starlette.applications
import starlette.testclient
from starlette.responses import JSONResponse
from starlette.routing import Mount, Route

from sendoff.contrib import litestar as for_litestar
from sendoff.contrib import starlette as for_starlette
from sendoff.dashboard import Dashboard, Token
from sendoff.testing import Sandbox
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("memory")

SECRET = "a secret of some length"
BASE_URL = "http://127.0.0.1"


def create_fastapi_client(app, sign_up, **options):
    web_app = fastapi.FastAPI(
        lifespan=for_starlette.lifespan(app, **options),
        exception_handlers=for_starlette.exception_handlers,
    )
    web_app.post("/signup", status_code=201)(sign_up)
    web_app.mount("/jobs", Dashboard(app, auth=Token(SECRET)))
    return starlette.testclient.TestClient(web_app, BASE_URL)


def create_starlette_client(app, sign_up, **options):
    async def endpoint(request):
        return JSONResponse(await sign_up(), 201)

    web_app = starlette.applications.Starlette(
        routes=[
            Route("/signup", endpoint, methods=["POST"]),
            Mount("/jobs", Dashboard(app, auth=Token(SECRET))),
        ],
        lifespan=for_starlette.lifespan(app, **options),
        exception_handlers=for_starlette.exception_handlers,
    )
    return starlette.testclient.TestClient(web_app, BASE_URL)


def create_litestar_client(app, sign_up, **options):
    dashboard = Dashboard(app, auth=Token(SECRET))
    web_app = litestar.Litestar(
        [
            litestar.post("/signup")(sign_up),
            litestar.asgi("/jobs", is_mount=True, copy_scope=True)(dashboard),
        ],
        lifespan=[for_litestar.lifespan(app, **options)],
        exception_handlers=for_litestar.exception_handlers,
        logging_config=None,
    )
    return litestar.testing.TestClient(web_app, BASE_URL)


@pytest.fixture
def events():
    return []


@pytest.fixture(params=[create_fastapi_client, create_starlette_client, create_litestar_client])
def create_client(request, app, events):
    @app.task(name="welcome", queue="mail")
    async def welcome(loop: int):
        events.append("started" if loop == id(asyncio.get_running_loop()) else "on another loop")
        await asyncio.sleep(0.05)
        events.append("finished")

    async def sign_up() -> int:
        return (await welcome.aenqueue(id(asyncio.get_running_loop()))).id

    return lambda **options: request.param(app, sign_up, **options)


def test_worker_shares_the_servers_event_loop_and_finishes_its_job_at_shutdown(
    create_client, app, events
):
    with create_client() as client:
        assert client.post("/signup").status_code == 201
        wait_until(lambda: events)
    assert (events, app.jobs()) == (["started", "finished"], [])


def test_full_queue_returns_429_without_the_queue_name(create_client, app):
    app.queue("mail", capacity=1, overflow="reject")
    with create_client(queues=["other"]) as client:
        first, second = client.post("/signup"), client.post("/signup")
    assert (first.status_code, second.status_code) == (201, 429)
    assert int(second.headers["Retry-After"]) >= 1
    assert "mail" not in second.text


def test_mounted_dashboard_requires_the_token_and_lists_the_queue(create_client):
    with create_client(queues=["other"]) as client:
        client.post("/signup")
        assert client.get("/jobs/").status_code == 401
        page = client.get("/jobs", params={"token": SECRET})
        assert (page.status_code, page.url.path) == (200, "/jobs/")
        assert "mail" in page.text


def test_lifespan_starts_no_worker_in_a_sandbox(create_client, app, events):
    with Sandbox(app) as sandbox, create_client() as client:
        client.post("/signup")
        assert (len(sandbox.enqueued("welcome")), events) == (1, [])
        assert (sandbox.run(), events[-1]) == (1, "finished")
