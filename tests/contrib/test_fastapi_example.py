"""The FastAPI shop example under uvicorn, with a real SMTP server."""

import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from harness.ports import LOOPBACK, find_free_port
from harness.smtp import PERMANENT, TEMPORARY, SmtpServer
from tests.docs.pages import ROOT
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("sqlite", "postgres")

CAPACITY = 3
TOKEN = "a-token-of-some-length"


@pytest.fixture
def smtp():
    with SmtpServer() as smtp:
        yield smtp


@pytest.fixture
def client():
    address = f"http://{LOOPBACK}:{find_free_port()}"
    with httpx.Client(base_url=address, timeout=60, trust_env=False) as client:
        yield client


@pytest.fixture
def start_server(project, store, url, smtp, client):
    project.environment.update(
        DATABASE_URL=url.replace("://", "+aiosqlite://" if store == "sqlite" else "+asyncpg://"),
        SMTP_HOST=smtp.host,
        SMTP_PORT=str(smtp.port),
        MAIL_CAPACITY=str(CAPACITY),
        DASHBOARD_TOKEN=TOKEN,
    )

    def start_server():
        options = [f"--app-dir={ROOT}", f"--host={LOOPBACK}", f"--port={client.base_url.port}"]
        server = project.start_python("-m", "uvicorn", *options, "examples.fastapi_shop.web:site")
        wait_until(lambda: "Uvicorn running" in server.output or server.poll() is not None, 90)
        return server

    return start_server


def test_sign_ups_are_bounded_outlive_the_server_and_are_retried_or_dead_lettered(
    start_server, client, smtp, app
):
    """One scenario, since each server start takes seconds."""

    def sign_up(name):
        return client.post("/signup", json={"email": f"{name}@example.com"})

    smtp.reject_recipient("busy@example.com", TEMPORARY)
    smtp.reject_recipient("nobody@example.com", PERMANENT)
    # Otherwise the server's own worker could send the emails before the kill.
    app.pause("mail")
    server = start_server()
    assert [sign_up(name).status_code for name in ("busy", "nobody", "busy")] == [201, 201, 200]
    with ThreadPoolExecutor() as clients:
        responses = dict(zip("abcd", clients.map(sign_up, "abcd"), strict=True))
    server.signal_group(signal.SIGKILL)
    assert (server.wait(), smtp.attempts) == (-signal.SIGKILL, {})
    accepted, *rejected = sorted(responses, key=lambda name: responses[name].status_code)
    assert [responses[name].status_code for name in (accepted, *rejected)] == [201, 429, 429, 429]
    assert all(int(responses[name].headers["Retry-After"]) >= 1 for name in rejected)

    app.resume("mail")
    start_server()
    wait_until(lambda: [job.state for job in app.jobs()] == ["dead"], 60)
    assert {message["To"] for message in smtp.messages} == {
        "busy@example.com",
        f"{accepted}@example.com",
    }
    assert sorted(smtp.attempts.values()) == [1, 1, 2]
    assert "550" in app.jobs()[0].failures[0].error
    assert sign_up(rejected[0]).status_code == 201, (
        "the refused customer must have been rolled back"
    )
    assert "mail" in client.get("/jobs/", headers={"Authorization": f"Bearer {TOKEN}"}).text
