"""Attachments, over plain HTTP and between Apps that share no storage."""

import json
import os
import random
import re
import socket
from contextlib import closing
from hashlib import sha256
from pathlib import Path
from time import time

import sendoff
from harness.ports import LOOPBACK
from sendoff.hub.attachments import MIN_FILE_RETENTION
from tests.bus.systems import RecordingSubscriber, wait_for_connection_state
from tests.hub.environment import (
    MAX_ATTACHMENT_BYTES,
    HubEnvironment,
    build_event,
    get_problem_detail,
    on_both_stores,
)
from tests.support.clock import Clock
from tests.support.waiting import wait_until

LARGE_CONTENT = random.Random(0).randbytes(3_000_000)


def list_files(directory):
    return [path for path in directory.rglob("*") if path.is_file()]


def upload_file(client, content):
    return client.post("/v1/attachments", content=content).raise_for_status().json()


def set_file_ages(directory, seconds):
    for file in list_files(directory):
        os.utime(file, (0, time() - seconds))


def record_attachments(app):
    """Subscribe, and return the list to which each message's attachments are appended."""
    received = []

    @app.exchange("orders").subscribe("#")
    def read_attachments(body: object):
        received.append({name: file.read() for name, file in sendoff.current().attachments.items()})

    return received


def test_files_go_from_one_apps_store_through_the_hub_to_anothers(hub, depot, create_app, tmp_path):
    source, receiver = create_app("erp"), create_app("depot")
    received, attachments = record_attachments(receiver), {"../é.pdf": LARGE_CONTENT, "empty": b""}
    clock = Clock(receiver, "sqlite")
    with hub.outage():
        orders = source.exchange("orders").using(attachments=attachments)
        orders.publish_many([("order", 1), ("order", 2)])
    source.drain()
    receiver.drain()
    assert received == [attachments] * 2
    assert len(list_files(hub.files_directory)) == 2
    clock.advance(7200)
    receiver.drain()
    assert list_files(tmp_path / "depot-files") == []


def test_plain_client_and_app_exchange_files(hub, erp, depot, create_app):
    first = upload_file(erp, iter([LARGE_CONTENT[:5], LARGE_CONTENT[5:]]))
    assert (first["size"], first["sha256"]) == (
        len(LARGE_CONTENT),
        sha256(LARGE_CONTENT).hexdigest(),
    )
    second = erp.put(f"/v1/attachments/{first['path'][:-1]}1", content=b"two").json()
    erp.publish(build_event(attachments={"one": first, "two": second}))
    hub.add_route("depot", "erp")
    received = record_attachments(app := create_app("depot"))
    app.exchange("orders").using(attachments={"reply": b"thanks"}).publish("order", 1)
    app.drain()
    assert received == [{"one": LARGE_CONTENT, "two": b"two"}]
    links = json.loads(erp.receive()["events"][0]["attachments"])
    assert erp.get(links["reply"]["url"]).content == b"thanks"


def test_event_can_attach_only_what_was_recently_uploaded_to_one_directory(hub, erp, depot):
    def publish_references(**references):
        return erp.post("/v1/events", json=build_event(attachments=references))

    first, second = upload_file(erp, b"1"), upload_file(erp, b"2")
    assert "directory" in get_problem_detail(publish_references(a=first, b=second), 400)
    get_problem_detail(publish_references(a=first | {"size": 2}), 409)
    get_problem_detail(publish_references(a=first | {"path": f"{first['path']}0"}), 409)
    set_file_ages(hub.files_directory, MIN_FILE_RETENTION - 60)
    assert "6 hours" in get_problem_detail(publish_references(a=first), 409)


def test_oversized_or_interrupted_upload_stores_and_overwrites_nothing(hub, erp):
    path = f"/v1/attachments/{upload_file(erp, b'whole')['path']}"
    oversized_chunks = iter([LARGE_CONTENT] * (MAX_ATTACHMENT_BYTES // len(LARGE_CONTENT) + 1))
    assert "20,000,000 bytes" in get_problem_detail(erp.put(path, content=oversized_chunks), 413)
    assert "not a form" in get_problem_detail(
        erp.post("/v1/attachments", files={"file": b"1"}), 415
    )
    wait_until(lambda: len(list_files(hub.files_directory)) == 1)
    with socket.create_connection((LOOPBACK, hub.port)) as connection:
        head = f"PUT {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {erp.token}\r\n"
        connection.sendall(f"{head}Content-Length: 100\r\n\r\npart".encode())
        wait_until(lambda: len(list_files(hub.files_directory)) == 2)
    wait_until(lambda: len(list_files(hub.files_directory)) == 1)
    assert erp.get(path).content == b"whole"


@on_both_stores
def test_old_file_is_deleted_once_no_waiting_event_needs_it(hub, erp, depot):
    def collect_and_read_files():
        hub.service.attachments.collect_garbage(hub.store, deletes_files=True)
        return sorted(path.read_bytes() for path in list_files(hub.files_directory))

    upload_file(erp, b"unused")
    erp.publish(build_event(attachments={"a": upload_file(erp, b"waiting")}))
    set_file_ages(hub.files_directory, MIN_FILE_RETENTION + 60)
    upload_file(erp, b"new")
    assert collect_and_read_files() == [b"new", b"waiting"]
    depot.consume_events()
    assert collect_and_read_files() == [b"new"]


def test_message_whose_file_was_changed_or_lost_is_dead_lettered(hub, erp, depot, create_app):
    changed, lost = upload_file(erp, b"before"), upload_file(erp, b"lost")
    erp.publish(
        *(build_event(attachments={"a": reference}) for reference in (changed, lost)),
        build_event("next"),
    )
    erp.put(f"/v1/attachments/{changed['path']}", content=b"behind")
    (hub.files_directory / lost["path"]).unlink()
    receiver = RecordingSubscriber(create_app("depot"))
    assert receiver.drain_bodies() == ["next"]
    errors = [job.failures[-1].error for job in receiver.app.jobs(state="dead")]
    assert ["as it was attached" in error for error in errors] == [True, True]


def test_message_whose_file_cannot_be_sent_is_dead_lettered(depot, create_app, tmp_path):
    orders = (source := create_app("erp")).exchange("orders")
    orders.using(attachments={"a": b"lost"}).publish("order", 1)
    list_files(tmp_path / "erp-files" / "bus")[0].unlink()
    orders.using(attachments={"a": bytes(MAX_ATTACHMENT_BYTES + 1)}).publish("order", 2)
    orders.publish("order", 3)
    source.drain()
    lost, large = (job.failures[-1].error for job in source.jobs(state="dead"))
    assert ("no longer in" in lost, "the hub's limit is 20,000,000" in large) == (True, True)
    assert depot.consume_events() == [3]


def test_receiver_without_a_file_store_leaves_the_message_on_the_hub(hub, erp, depot, create_app):
    erp.publish(build_event(1), build_event(2, attachments={"a": upload_file(erp, b"kept")}))
    misconfigured = RecordingSubscriber(create_app("depot", files=None))
    assert misconfigured.drain_bodies() == [1]
    assert "files=" in wait_for_connection_state(misconfigured.app, "receiving", "down").detail
    assert RecordingSubscriber(create_app("depot")).drain_bodies() == [2]


def test_hub_without_a_file_store_refuses_uploads(store_url):
    with closing(HubEnvironment(store_url, None).start()) as hub:
        response = hub.create_client("erp").post("/v1/attachments", content=b"1")
        assert "--files" in get_problem_detail(response, 403)


def test_missing_attachment_holds_its_key_until_the_file_is_restored(
    hub, erp, depot, create_app, run_cli, tmp_path
):
    present = upload_file(erp, b"present")
    missing = erp.put(f"/v1/attachments/{present['path'][:-1]}1", content=b"missing").json()
    erp.publish(
        build_event("created", partitionkey="7", attachments={"a": present, "b": missing}),
        build_event("cancelled", partitionkey="7"),
        build_event("other", partitionkey="8"),
    )
    (hub.files_directory / missing["path"]).unlink()
    long_directory = tmp_path.joinpath(*["d" * 200] * 3)
    receiver = RecordingSubscriber(create_app("depot", files=long_directory))
    assert receiver.drain_bodies() == ["other"]
    [waiting] = receiver.app.jobs(state="waiting")
    explanation = run_cli("why", str(waiting.id), "--url", f"sqlite:///{tmp_path}/depot.db").out
    restore_path = Path(re.search(r"save it as ([^\s)]+)", explanation)[1])
    assert restore_path.is_relative_to(long_directory)
    assert receiver.app.retry(queue="record") == 1
    assert receiver.drain_bodies() == ["other"]
    restore_path.write_bytes(b"missing")
    receiver.app.retry(queue="record")
    assert receiver.drain_bodies() == ["other", "created", "cancelled"]


def test_attachment_missing_at_the_sender_holds_its_key(depot, create_app, tmp_path):
    orders = (source := create_app("erp")).exchange("orders")
    orders.using(order_key="7", attachments={"a": b"file"}).publish("order", "created")
    orders.using(order_key="7").publish("order", "changed")
    orders.using(order_key="8").publish("order", "other")
    [path] = list_files(tmp_path / "erp-files" / "bus")
    path.unlink()
    source.drain()
    orders.using(order_key="7").publish("order", "cancelled")
    source.drain()
    assert depot.consume_events() == ["other"]
    path.write_bytes(b"file")
    [dead] = source.jobs(state="dead")
    source.retry(dead.id)
    source.drain()
    assert depot.consume_events() == ["created", "changed", "cancelled"]
