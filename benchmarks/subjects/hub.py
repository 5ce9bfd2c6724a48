"""Published messages through a hub, which has a process and a database of its own."""

import socket
import subprocess
import sys
from functools import partial

from benchmarks.subjects.events import OverRabbitMQ, create_sibling_database
from harness.ports import LOOPBACK, find_free_port
from harness.processes import wait_until
from sendoff.cli.hub_registry import open_store
from sendoff.core.routing import Binding
from sendoff.hub.admin import HubAdmin


class OverHub(OverRabbitMQ):
    """A sender and a receiver that are connected through a hub process."""

    def _start_bus(self) -> dict[str, str]:
        url, port = create_sibling_database(self.options.url, "hub"), find_free_port()
        admin = HubAdmin(open_store(url, create=True))
        self.cleanup.callback(admin.store.close)
        admin.add_company("company")
        buses = {}
        for name in ("sender", "receiver"):
            admin.add_system(name, "company")
            buses[name] = f"http://:{admin.add_token(name)}@{LOOPBACK}:{port}"
        admin.add_route("sender", Binding("events", "topic", "#"), "receiver")
        command = [sys.executable, "-m", "sendoff", "hub", "serve", "--url", url, f"--port={port}"]
        self.cleanup.callback(self.cleanup.enter_context(subprocess.Popen(command)).terminate)
        wait_until(partial(_is_listening, port), "the hub to start")
        return buses


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0
