"""Systems that still run release 0.1 exchange messages with this code, on each transport."""

import json
from contextlib import closing

import pytest

import sendoff
from sendoff.core.routing import Binding
from tests.bus.systems import RecordingSubscriber
from tests.core.samples import create_handler
from tests.hub.bus import HubBus
from tests.hub.environment import HubEnvironment, build_event
from tests.hub.test_process import wait_for_address
from tests.support.waiting import wait_until

LEGACY_SYSTEM = """
    import json
    import os
    import sys
    from pathlib import Path

    import sendoff

    assert Path(sendoff.__file__).is_relative_to(os.environ["PYTHONPATH"])
    bus, files = sys.argv[1:3]
    app = sendoff.App("sqlite:///legacy.db", name="legacy", bus=bus, files=files)

    @app.exchange("invoices").subscribe("invoice.*")
    def print_invoice(body: dict[str, int] | str) -> None:
        job = sendoff.current()
        files = {name: file.read().decode() for name, file in job.attachments.items()}
        print(json.dumps([body, job.routing_key, job.order_key, job.source, job.headers, files]))

    if "--publish" in sys.argv:
        orders = app.exchange("orders").using(order_key="7", headers={"region": "eu"})
        orders.using(attachments={"note": b"fragile"}).publish("order.created", {"number": 1})
        orders.publish("order.changed", {"number": 2})
    app.drain()
    assert not app.jobs(state="dead")
"""
REGISTER_SYSTEM = """
    from sendoff.cli.hub_registry import open_store
    from sendoff.core.routing import Binding
    from sendoff.hub.admin import Admin

    admin = Admin(open_store(None, create=True))
    admin.add_company("acme")
    admin.add_system("shop", "acme")
    admin.add_route("shop", Binding("orders", "topic", "#"), "shop")
    print(admin.add_token("shop"))
"""


@pytest.fixture
def run_legacy_system(project, release_0_1, tmp_path):
    """Run the 0.1 system until it is idle, and return what its subscriber printed."""
    project.environment["PYTHONPATH"] = str(release_0_1)
    project.write_file("legacy.py", LEGACY_SYSTEM)

    def run_system(bus_url, *flags):
        result = project.run_python("legacy.py", bus_url, tmp_path / "files", *flags)
        assert result.returncode == 0, result.stderr
        return [json.loads(line) for line in result.stdout.splitlines()]

    return run_system


def test_0_1_sender_and_receiver_exchange_messages_with_this_release(
    bus, create_system, run_legacy_system, tmp_path
):
    app = create_system("shop", files=tmp_path / "files")
    subscriber = RecordingSubscriber(app).join_bus()
    legacy_url = bus.get_url("legacy")
    if isinstance(bus, HubBus):
        bus.add_route("shop", "legacy", binding=Binding("invoices", "topic", "#"))

    assert run_legacy_system(legacy_url, "--publish") == []
    assert subscriber.drain_bodies() == [{"number": 1}, {"number": 2}]
    job = subscriber.jobs[0]
    assert (job.routing_key, job.order_key, job.source) == ("order.created", "7", "legacy")
    assert (job.headers, job.attachments["note"].read()) == ({"region": "eu"}, b"fragile")

    invoices = app.exchange("invoices").using(order_key="7", headers={"copies": 2})
    invoices.using(attachments={"pdf": b"total"}).publish("invoice.sent", {"number": 1})
    invoices.publish("invoice.paid", {"number": 2})
    app.drain()
    assert run_legacy_system(legacy_url) == [
        [{"number": 1}, "invoice.sent", "7", "shop", {"copies": 2}, {"pdf": "total"}],
        [{"number": 2}, "invoice.paid", "7", "shop", {"copies": 2}, {}],
    ]


def test_string_in_a_structured_event_reaches_amqp_receivers_of_both_releases(
    rabbit, run_legacy_system, tmp_path, calls
):
    text = "<total>Счёт</total>"
    charsets = {
        "application/xml": "utf-8",
        "application/yaml": "utf-8",
        "text/csv": "utf-8",
        "text/xml; charset=cp1251": "cp1251",
    }
    hub = HubEnvironment(f"sqlite:///{tmp_path}/hub.db", tmp_path / "hub", rabbit.get_url("hub"))
    app = sendoff.App("memory://", name="shop", bus=rabbit.get_url("shop"))
    app.exchange("invoices").subscribe("#")(
        create_handler(bytes, lambda body: calls.append((sendoff.current().content_type, body)))
    )
    with closing(hub), closing(app):
        app.drain()
        run_legacy_system(rabbit.get_url("legacy"))
        hub.start()
        for name in ("shop", "legacy"):
            hub.register_system(name, amqp=True)
            hub.add_route("erp", name, binding=Binding("invoices", "topic", "#"))
        attributes = {"exchange": "invoices", "type": "invoice.sent", "partitionkey": "7"}
        hub.create_client("erp").publish(
            *(build_event(text, datacontenttype=name, **attributes) for name in charsets)
        )
        wait_until(
            lambda: rabbit.count_backlog("legacy") == rabbit.count_backlog("shop") == 4, timeout=60
        )
        app.drain()
    assert [body for body, *_ in run_legacy_system(rabbit.get_url("legacy"))] == [text] * 4
    assert calls == [(name, text.encode(charset)) for name, charset in charsets.items()]


def test_this_release_uses_a_0_1_hub(project, release_0_1, tmp_path):
    project.environment["PYTHONPATH"] = str(release_0_1)
    project.write_file("register.py", REGISTER_SYSTEM)
    token = project.run_python("register.py", check=True).stdout.strip()
    address = wait_for_address(project.start_sendoff("hub", "serve", "--port", 0))
    bus_url = address.replace("://", f"://:{token}@")
    with closing(sendoff.App("memory://", name="shop", bus=bus_url, files=tmp_path / "f")) as app:
        subscriber = RecordingSubscriber(app)
        app.exchange("orders").using(attachments={"note": b"fragile"}).publish("order", 1)
        assert wait_until(subscriber.drain_bodies) == [1]
        assert subscriber.jobs[0].attachments["note"].read() == b"fragile"
