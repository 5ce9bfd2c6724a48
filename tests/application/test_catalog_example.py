"""The FastAPI catalog example, with a real worker and a real webhook receiver."""

import hmac
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from fastapi.testclient import TestClient

from examples.fastapi_catalog.settings import Settings
from examples.fastapi_catalog.web import create_site
from harness.ports import LOOPBACK
from tests.docs.pages import ROOT
from tests.support.waiting import wait_until

ACME, GLOBEX = {"Api-Key": "key-acme"}, {"Api-Key": "key-globex"}


@pytest.fixture
def receiver():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"])).decode()
            server.webhooks.append((self.path, self.headers, body))
            self.send_response(204)
            self.end_headers()

    with ThreadingHTTPServer((LOOPBACK, 0), Handler) as server:
        server.webhooks = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def client(project, store, url, receiver):
    database_url = url.replace("://", "+aiosqlite://" if store == "sqlite" else "+asyncpg://")
    address = f"http://{LOOPBACK}:{receiver.server_port}"
    tenants = {
        name: {"api_key": f"key-{name}", "webhook_url": f"{address}/{name}", "webhook_secret": name}
        for name in ("acme", "globex")
    }
    project.environment.update(DATABASE_URL=database_url, TENANTS=json.dumps(tenants))
    project.environment.update(PYTHONPATH=str(ROOT), NO_PROXY=LOOPBACK, no_proxy=LOOPBACK)
    with TestClient(create_site(Settings(database_url=database_url, tenants=tenants))) as client:
        yield client
        client.app_state["jobs"].close()


@pytest.mark.stores("sqlite", "postgres")
def test_import_index_webhooks_and_schedule_work_together(project, client, receiver):
    rows = [{"sku": f"p{index}", "name": f"Lamp {index}"} for index in range(250)]
    response = client.post("/imports", json=rows, headers=ACME)
    progress_path = f"/imports/{response.json()['id']}"
    assert 'value="0" data-state="ready"' in client.get(progress_path, headers=ACME).text
    assert client.get(progress_path, headers=GLOBEX).status_code == 404
    assert client.get(progress_path, headers={"Api-Key": "wrong"}).status_code == 401

    project.start_sendoff("worker", "--factory", "examples.fastapi_catalog.app:create_app")
    wait_until(
        lambda: 'value="1" data-state="done"' in client.get(progress_path, headers=ACME).text
    )
    wait_until(lambda: client.get("/search?term=249", headers=ACME).json() == ["p249"])
    assert client.get("/search?term=lamp", headers=GLOBEX).json() == []
    path, headers, body = wait_until(lambda: receiver.webhooks)[0]
    assert (path, json.loads(body)) == ("/acme", {"imported": 250})
    assert headers["Request-Id"] == response.headers["Request-Id"]
    signature = hmac.new(b"acme", f"{headers['Webhook-Id']}.{body}".encode(), "sha256")
    assert headers["Webhook-Signature"] == signature.hexdigest()

    schedule = {"cron": "every day", "time_zone": "Europe/Berlin"}
    assert client.put("/report-schedule", json=schedule, headers=ACME).status_code == 422
    client.put("/report-schedule", json=schedule | {"cron": "0 8 29 2 *"}, headers=ACME)
    assert (
        project.run_sendoff(
            "schedules", "run", "report:acme", "--url", client.app_state["settings"].database_url
        ).returncode
        == 0
    )
    assert json.loads(wait_until(lambda: receiver.webhooks[1:])[0][2]) == {"products": 250}
    client.delete("/report-schedule", headers=ACME)
    assert client.app_state["jobs"].list_schedules() == []
