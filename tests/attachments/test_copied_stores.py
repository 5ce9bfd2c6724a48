"""A copy of a database never deletes the original's attachments."""

import sqlite3
from contextlib import closing

import pytest

import sendoff
from harness import RabbitMQ
from sendoff.app.client import get_state
from sendoff.attachments.collector import MIN_ORPHAN_AGE, AttachmentCollector
from sendoff.hub.attachments import AttachmentService
from sendoff.monitoring.doctor import diagnose
from sendoff.monitoring.snapshot import StoreSnapshot
from tests.attachments.test_cleanup import CONTENT, backdate_files
from tests.cli.conftest import run_cli
from tests.stores.database import connect, transaction

__all__ = ["run_cli"]
pytestmark = pytest.mark.stores("sqlite", "postgres")


def copy_database(url, tmp_path):
    if url.startswith("sqlite"):
        with closing(connect(url)) as source, closing(sqlite3.connect(tmp_path / "copy")) as copy:
            source.backup(copy)
        return f"sqlite:///{tmp_path}/copy"
    server, _, name = url.rpartition("/")
    with closing(connect(f"{server}/postgres")) as connection:
        connection.autocommit = True
        connection.execute(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = %s", [name]
        )
        connection.execute(f'CREATE DATABASE "{name}_copy" TEMPLATE "{name}"')
    return f"{url}_copy"


def has_inherited_attachments(app):
    findings = diagnose(StoreSnapshot(get_state(app).store)).findings
    return "inherited-attachments" in [finding.check for finding in findings]


@pytest.fixture
def clone(app, url, task_with_attachment, location, tmp_path):
    """A copy of a store that has one job with an attachment."""
    task_with_attachment.enqueue()
    app.close()
    with closing(sendoff.App(copy_database(url, tmp_path), files=location)) as clone:
        clone.task(name="collect")(lambda: sendoff.current().attachments["a"].read())
        yield clone


def test_original_and_copy_keep_each_others_files(
    app, clone, task_with_attachment, list_stored_paths, location, calls
):
    task_with_attachment.enqueue()
    own_task = clone.task(name="own")(lambda: None).using(attachments=CONTENT, delay=3600)
    own_job = own_task.enqueue()
    backdate_files(location, list_stored_paths(), MIN_ORPHAN_AGE + 1)
    clone.drain()
    assert [job.task for job in clone.jobs()] == ["own"]
    assert (clone.purge_files(older_than=0), len(list_stored_paths())) == (0, 3)
    assert (has_inherited_attachments(app), has_inherited_attachments(clone)) == (False, True)
    app.drain()
    assert (calls, len(list_stored_paths())) == ([CONTENT] * 2, 1)
    own_job.cancel()
    clone.drain()
    assert (list_stored_paths(), has_inherited_attachments(clone)) == ([], False)


@pytest.mark.parametrize(("option", "file_count"), [("--adopt", 0), ("--disown", 1)])
def test_operator_decides_who_deletes_inherited_files(
    clone, list_stored_paths, location, run_cli, option, file_count
):
    clone.drain()
    assert run_cli(f"attachments --url {get_state(clone).store_url.url}").text.startswith(
        "Inherited jobs/"
    )
    run_cli(f"attachments {option} --url {get_state(clone).store_url.url}")
    backdate_files(location, list_stored_paths(), MIN_ORPHAN_AGE + 1)
    clone.drain()
    assert (len(list_stored_paths()), has_inherited_attachments(clone)) == (file_count, False)


def test_files_of_a_rolled_back_bus_message_are_collected(url, location, files, list_stored_paths):
    # Publishing does not connect to the bus.
    with closing(sendoff.App(url, name="shop", bus="amqp://127.0.0.1:1", files=location)) as shop:
        orders = shop.exchange("orders").using(attachments=CONTENT)
        orders.publish("waiting", 1)
        expected = list_stored_paths()
        with transaction(url) as tx:
            orders.using(tx=tx).publish("rolled.back", 2)
            tx.rollback()
        assert len(list_stored_paths()) == 2
        backdate_files(
            location, [path for page in files.list("") for path in page], MIN_ORPHAN_AGE + 1
        )
        AttachmentCollector(get_state(shop).store, files, "shop", lambda: [files]).process_pending()
    assert list_stored_paths() == expected


@pytest.mark.stores("memory")
def test_memory_app_deletes_its_files_at_exit(project, location, list_stored_paths):
    source = f"""
import sendoff
app = sendoff.App("memory://", files={str(location)!r})
app.task(lambda: None, name="unserved").using(attachments={CONTENT}).enqueue()
"""
    assert project.run_python("-c", source).returncode == 0
    assert (location.exists(), list_stored_paths()) == (True, [])


@pytest.mark.stores("memory")
def test_files_of_a_sent_bus_message_are_not_collected(location, files, list_stored_paths):
    with RabbitMQ() as broker:
        shop = sendoff.App("memory://", name="shop", bus=broker.url(), files=location)
        orders = shop.exchange("orders", unroutable="drop").using(attachments=CONTENT)
        orders.publish("sent", 1)
        shop.drain()
        backdate_files(
            location, [path for page in files.list("") for path in page], MIN_ORPHAN_AGE + 1
        )
        shop.drain()
    assert (shop.jobs(), len(list_stored_paths())) == ([], 1)


def test_copy_of_a_hubs_store_deletes_no_files(
    app, url, files, location, list_stored_paths, tmp_path
):
    service = AttachmentService(files, max_bytes=1024)
    get_state(app).store.prepare()
    service.collect_garbage(get_state(app).store, deletes_files=True)
    app.close()
    with closing(sendoff.App(copy_database(url, tmp_path))) as clone:
        files.upload(f"bus/shop/{'0' * 32}/0", [b"content"])
        backdate_files(location, list_stored_paths(), 365 * 86400)
        service.collect_garbage(get_state(clone).store, deletes_files=True)
        assert (len(list_stored_paths()), has_inherited_attachments(clone)) == (1, True)
    service.collect_garbage(get_state(app).store, deletes_files=True)
    assert list_stored_paths() == []
