"""A hub that runs in a thread of the test process, and plain HTTP clients for it."""

import ssl
import threading
import uuid
from contextlib import contextmanager

import httpx
import pytest

from harness.ports import LOOPBACK, find_free_port
from sendoff.attachments.storage import FileStore
from sendoff.core.hub_registry import get_receiver_queue
from sendoff.core.routing import Binding
from sendoff.hub.admin import HubAdmin
from sendoff.hub.attachments import AttachmentService
from sendoff.hub.server import HubServer
from sendoff.hub.service import Hub
from sendoff.stores.backends import parse_store_url
from tests.support.waiting import wait_until

MAX_ATTACHMENT_BYTES = 20_000_000
# Loading the system's certificates would take longer than most tests.
NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

on_both_stores = pytest.mark.parametrize("store_url", ["sqlite", "postgres"], indirect=True)


class HubClient(httpx.Client):
    """Calls the hub's API with the token of one system."""

    def __init__(self, address, token):
        headers = {"authorization": f"Bearer {token}"}
        super().__init__(base_url=address, headers=headers, timeout=60, verify=NO_CERTIFICATES)
        self.token = token

    def publish(self, *events):
        """Publish `events` as a batch, and return the status of each."""
        response = self.post("/v1/events", json=events)
        assert response.status_code in (200, 422), response.text
        return [result["status"] for result in response.json()["results"]]

    def receive(self, **query):
        return self.post("/v1/queue/receive", params=query).raise_for_status().json()

    def acknowledge(self, batch, **fields):
        self.post("/v1/queue/acknowledge", json=batch | fields).raise_for_status()

    def consume_events(self, count=0):
        """Acknowledge all queued events, waiting for at least `count`. Return their data."""
        received_data = []
        while (batch := self.receive(wait=30 * (len(received_data) < count), limit=1000))["events"]:
            received_data += get_event_data(batch)
            self.acknowledge(batch)
        return received_data


def build_event(data=None, **attributes):
    defaults = {"id": uuid.uuid4().hex, "exchange": "orders", "type": "order.created"}
    return defaults | {"data": data} | attributes


def get_event_data(batch):
    return [event.get("data") for event in batch["events"]]


def get_problem_detail(response, status):
    """Assert that `response` is a problem with `status`, and return its detail."""
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/problem+json"
    return response.json()["detail"]


class HubEnvironment:
    """A hub with its store and registry. Its address is reserved for `start`."""

    def __init__(self, url, files_directory, broker_url=None):
        self.store_url, self.files_directory, self._broker_url = url, files_directory, broker_url
        self.port = find_free_port()
        self.address = f"http://{LOOPBACK}:{self.port}"
        self.store = parse_store_url(url).open_store()
        self.store.prepare()
        self.tokens = {}
        self._clients = []
        self._server = None

    @property
    def admin(self):
        return HubAdmin(self.store)

    def start(self, **options):
        files = FileStore(self.files_directory) if self.files_directory else None
        self.service = Hub(
            parse_store_url(self.store_url).open_store(),
            AttachmentService(files, MAX_ATTACHMENT_BYTES),
            self._broker_url,
        )
        self._server = HubServer(self.service, LOOPBACK, self.port, **options)
        self._thread = threading.Thread(target=self._server.run)
        self._thread.start()
        return self

    def stop(self):
        if server := self._server:
            wait_until(lambda: server.started)
            server.should_exit, self._server = True, None
            self._thread.join()
            self.service.database.store.close()

    def close(self):
        self.stop()
        for client in self._clients:
            client.close()
        self.store.close()

    @contextmanager
    def outage(self):
        self.stop()
        yield
        self.start()

    def register_system(self, name, company="acme", **settings):
        admin = self.admin
        if name not in admin.registry.systems:
            admin.add_company(company)
            admin.add_system(name, company, **settings)
            self.tokens[name] = None if settings.get("amqp") else admin.add_token(name)
        return self.tokens[name]

    def create_client(self, name, company="acme", **settings):
        return self.create_token_client(self.register_system(name, company, **settings))

    def create_token_client(self, token):
        self._clients.append(HubClient(self.address, token))
        return self._clients[-1]

    def add_route(self, source, receiver, pattern="#", binding=None):
        for name in (source, receiver):
            self.register_system(name)
        binding = binding or Binding("orders", "topic", pattern)
        return self.admin.add_route(source, binding, receiver, cross_company=True)

    def get_url(self, system):
        """Return the `bus` URL for the App named `system`."""
        return self.address.replace("://", f"://:{self.register_system(system)}@")

    def count_backlog(self, system):
        return sum(
            queue.waiting
            for queue in self.store.list_queue_statuses()
            if queue.name == get_receiver_queue(system)
        )
