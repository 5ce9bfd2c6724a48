"""A job's files are deleted with their last reference. A bus message's are kept until purged."""

import os
import time
from contextlib import closing

import pytest

import sendoff
from sendoff.attachments.collector import MIN_ORPHAN_AGE
from tests.attachments.conftest import on_all_backends
from tests.cli.conftest import run_cli
from tests.stores.database import transaction
from tests.support.waiting import wait_until

__all__ = ["run_cli"]
on_durable_stores = pytest.mark.stores("sqlite", "postgres")
CONTENT = {"a": b"content"}


def backdate_files(location, paths, seconds):
    for path in paths:
        os.utime(location / path, (time.time() - seconds,) * 2)


@on_all_backends
def test_running_worker_deletes_the_files_of_a_finished_job(
    app, read_attachments, list_stored_paths, calls
):
    read_attachments.using(attachments={"a": b"1", "b": b"2"}).enqueue()
    assert len(list_stored_paths()) == 2
    with app.worker():
        wait_until(lambda: not list_stored_paths())
    assert calls == [{"a": b"1", "b": b"2"}]


@on_all_backends
def test_dead_job_keeps_its_files_until_it_is_purged(app, task_with_attachment, list_stored_paths):
    task_with_attachment.enqueue(fail=True)
    app.drain()
    assert (app.purge_files(older_than=0), len(list_stored_paths())) == (0, 1)
    app.purge(all=True)
    app.drain()
    assert list_stored_paths() == []


def test_cancelled_job_leaves_neither_files_nor_their_directory(
    app, task_with_attachment, location
):
    assert task_with_attachment.enqueue().cancel()
    app.drain()
    assert [*location.glob("jobs/*/*")] == []


def test_files_are_retained_as_long_as_a_kept_job(app, clock, list_stored_paths):
    app.task(lambda: None, name="kept", keep=60).using(attachments=CONTENT).enqueue()
    app.drain()
    assert len(list_stored_paths()) == 1
    clock.advance(61)
    with app.worker():
        wait_until(lambda: not list_stored_paths())


def test_jobs_of_one_call_share_files_until_the_last_is_deleted(
    app, task_with_attachment, list_stored_paths, calls
):
    app.enqueue_many(
        [
            task_with_attachment.job(),
            task_with_attachment.job(fail=True),
            task_with_attachment.job(),
        ]
    )
    app.drain()
    assert (calls, len(list_stored_paths())) == ([CONTENT] * 3, 1)
    app.purge(all=True)
    app.drain()
    assert list_stored_paths() == []


def test_message_keeps_its_files_while_unroutable_in_an_overflow_queue_or_delivered(
    app, list_stored_paths, calls
):
    def read(body: int) -> None:
        calls.append(sendoff.current().attachments["a"].read())

    news = app.exchange("news", type="fanout")
    news.using(attachments=CONTENT).publish_many([("", 1), ("", 2)])
    app.drain()
    news.subscribe(name="quick")(lambda body: read(body))
    news.subscribe(name="slow")(read)
    app.queue("slow", capacity=1)
    app.pause("slow")
    app.replay()
    app.drain()
    assert (len(calls), len(list_stored_paths()), app.messages().waiting) == (2, 1, 1)
    app.resume("slow")
    app.drain()
    assert (calls, list_stored_paths()) == ([b"content"] * 4, [])


@on_all_backends
def test_duplicate_shed_or_refused_enqueue_leaves_no_files(
    app, task_with_attachment, list_stored_paths
):
    app.queue("default", capacity=1, overflow="shed")
    task_with_attachment.using(idempotency_key="once").enqueue()
    first = list_stored_paths()
    assert task_with_attachment.using(idempotency_key="once").enqueue().admission == "duplicate"
    assert task_with_attachment.enqueue().admission == "shed"
    app.queue("default", overflow="reject")
    with pytest.raises(sendoff.QueueFull):
        task_with_attachment.enqueue()
    assert list_stored_paths() == first != []


@on_durable_stores
def test_files_of_a_first_enqueue_in_a_transaction_are_deleted_with_its_job(
    app, url, task_with_attachment, list_stored_paths, calls
):
    with transaction(url) as tx:
        tx.execute("CREATE TABLE notes (number bigint)")
        tx.execute("INSERT INTO notes VALUES (1)")
        task_with_attachment.using(tx=tx).enqueue()
    app.drain()
    assert (calls, list_stored_paths()) == ([CONTENT], [])


@on_durable_stores
def test_files_of_a_rollback_are_deleted_after_the_minimum_age(
    app, url, task_with_attachment, list_stored_paths, location
):
    with transaction(url) as tx:
        task_with_attachment.using(tx=tx).enqueue()
        task_with_attachment.using(tx=tx).enqueue()
        tx.rollback()
    old, young = list_stored_paths()
    backdate_files(location, [old], MIN_ORPHAN_AGE + 1)
    app.drain()
    assert list_stored_paths() == [young]


@on_durable_stores
def test_files_of_a_job_completed_in_a_transaction_are_deleted(app, url, list_stored_paths):
    @app.task
    def finish() -> None:
        with transaction(url) as tx:
            sendoff.current().complete(tx=tx)

    finish.using(attachments=CONTENT).enqueue()
    app.drain()
    assert list_stored_paths() == []


@on_all_backends
@pytest.mark.stores("postgres")
def test_purge_keeps_the_files_of_an_open_transaction(
    app, url, task_with_attachment, list_stored_paths
):
    with transaction(url) as tx:
        task_with_attachment.using(tx=tx).enqueue()
        assert app.purge_files(older_than=0) == 0
        tx.rollback()
    assert (app.purge_files(older_than=0), list_stored_paths()) == (1, [])


@on_durable_stores
def test_stores_that_share_a_location_keep_each_others_files(
    app, task_with_attachment, list_stored_paths, location
):
    task_with_attachment.enqueue()
    backdate_files(location, list_stored_paths(), MIN_ORPHAN_AGE + 1)
    other = sendoff.App("memory://", files=location)
    other.drain()
    assert (other.purge_files(older_than=0), len(list_stored_paths())) == (0, 1)


@on_durable_stores
def test_files_for_the_bus_are_deleted_only_by_the_purge_command(
    url, location, list_stored_paths, run_cli
):
    # Publishing connects to no bus, and the App that runs the worker has none.
    with closing(sendoff.App(url, name="shop", bus="amqp://127.0.0.1:1", files=location)) as shop:
        orders = shop.exchange("orders").using(attachments=CONTENT)
        assert orders.publish("gone", 1).cancel()
        [unreferenced] = list_stored_paths()
        assert (
            "knows of no files" in run_cli(f"purge --files --older-than 1d --url {url}").error_line
        )
        backdate_files(location, list_stored_paths(), 10 * 86400)
        with closing(sendoff.App(url, name="shop", files=location)) as without_bus:
            without_bus.drain()
        orders.publish("waiting", 2)
    backdate_files(location, list_stored_paths(), 10 * 86400)
    assert run_cli(f"purge --files --older-than 11d --url {url}").text == "Purged 0 files.\n"
    assert run_cli(f"purge --files --older-than 9d --json --url {url}").json == {"purged": 1}
    [remaining] = list_stored_paths()
    assert remaining.startswith("bus/shop/")
    assert remaining != unreferenced


@pytest.mark.parametrize(
    "options", ["--files", "--older-than 1d", "--files --older-than 1d --all", "1 --files"]
)
def test_purge_of_files_needs_an_age_and_no_jobs(run_cli, options):
    assert "go together" in run_cli(f"purge {options}").error_line


def test_a_replaced_job_releases_its_files(app, read_attachments, list_stored_paths, calls):
    for content in b"earlier", b"latest":
        read_attachments.using(debounce_key="key", attachments={"a": content}).enqueue()
    app.drain()
    assert (calls, list_stored_paths()) == ([{"a": b"latest"}], [])
