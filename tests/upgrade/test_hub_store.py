"""`sendoff migrate` carries a hub's store and its receivers' stores from release 0.1."""

import re

import httpx
import pytest

from tests.support.waiting import wait_until
from tests.upgrade.test_application_store import check_output

pytestmark = pytest.mark.stores("sqlite", "postgres")

DEPOT = """
import os, pathlib, sendoff

app = sendoff.App("sqlite:///depot.db", name="depot", bus=os.environ["HUB"], files="depot-files")
orders, shipments = app.exchange("orders"), app.exchange("shipments")

@orders.subscribe("#")
def ship_order(number: int) -> None:
    notes = [attachment.read() for attachment in sendoff.current().attachments.values()]
    with pathlib.Path("calls").open("a") as file:
        print(number, *notes, file=file)
"""


class Hub:
    """A hub process, and the client of its system "erp"."""

    def __init__(self, project, token):
        self.process = project.start_sendoff("hub", "serve", "--port", "0", "--files", "hub-files")
        address = wait_until(lambda: re.search(r"http://\S+", self.process.output))[0]
        project.environment["HUB"] = address
        self.client = httpx.Client(base_url=address, headers={"authorization": f"Bearer {token}"})

    def publish(self, number, **attributes):
        event = {"id": str(number), "exchange": "orders", "type": "order.created", "data": number}
        response = self.client.post("/v1/events", json=event | {"partitionkey": "k"} | attributes)
        return response.raise_for_status().json()["results"][0]["status"]

    def stop(self):
        self.client.close()
        self.process.terminate()
        self.process.wait(30)


def test_registry_tokens_queues_and_deduplication_survive(project, url, use_release_0_1):
    def run_command(command):
        return check_output(project.run_sendoff(*command.split())).strip()

    project.use_store(url)
    project.write_file("depot.py", DEPOT)
    with use_release_0_1():
        run_command("hub company add acme")
        erp_token = run_command("hub system add erp --company acme")
        depot_token = run_command("hub system add depot --company acme")
        project.environment["SENDOFF_BUS_TOKEN"] = depot_token
        run_command("hub route add erp depot --exchange orders")
        run_command("hub route add depot erp --exchange shipments")
        hub = Hub(project, erp_token)
        hub.publish(1)
        run_command("worker depot:app --drain")
        note = hub.client.post("/v1/attachments", content=b"intact").json()
        hub.publish(2, attachments={"note": note})
        hub.publish(3)
        check_output(project.run_python("-c", "import depot; depot.shipments.publish('sent', 1)"))
        hub.stop()

    run_command("migrate")
    run_command("migrate --url sqlite:///depot.db")
    project.environment["SENDOFF_BUS_TOKEN"] = depot_token
    hub = Hub(project, erp_token)
    assert [hub.publish(number) for number in (1, 3, 4)] == ["duplicate", "duplicate", "accepted"]
    run_command("worker depot:app --drain")
    assert project.read_lines("calls") == ["1", "2 b'intact'", "3", "4"]
    events = hub.client.post("/v1/queue/receive").json()["events"]
    assert [(event["source"], event["data"]) for event in events] == [("depot", 1)]
    hub.stop()

    # A hub without the event's deduplication key delivers it again, and the depot's inbox drops it.
    project.use_store(f"sqlite:///{project.directory}/second-hub.db")
    run_command("hub company add acme")
    erp_token = run_command("hub system add erp --company acme")
    project.environment["SENDOFF_BUS_TOKEN"] = run_command("hub system add depot --company acme")
    run_command("hub route add erp depot --exchange orders")
    hub = Hub(project, erp_token)
    assert [hub.publish(number) for number in (1, 5)] == ["accepted", "accepted"]
    run_command("worker depot:app --drain")
    assert project.read_lines("calls")[4:] == ["5"]
    hub.stop()
