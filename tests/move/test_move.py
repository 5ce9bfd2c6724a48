"""A store's contents and guarantees carry over, in every direction."""

import sqlite3
import tracemalloc
from contextlib import closing
from pathlib import Path

import psycopg
import pytest

import sendoff
from sendoff.app import store_move
from sendoff.app.client import get_state
from sendoff.attachments import ownership
from sendoff.stores.backends import parse_store_url
from sendoff.stores.move.tables import TRANSIENT_TABLES, list_moved_tables
from tests.cli.terminal import run_on_terminal, strip_styles
from tests.move.shop import TEXT, Shop, move, read_tables

DIRECTIONS = [("sqlite", "postgres"), ("postgres", "sqlite")]


class Interruption(Exception):
    pass


def interrupt(completed, total):
    raise Interruption


def assert_equal_tables(source_url, target_url):
    expected, actual = read_tables(source_url), read_tables(target_url)
    for tables in expected, actual:
        # These entries name the database, and PostgreSQL also stores false settings.
        tables["metadata"] = [
            row for row in tables["metadata"] if row["section"] not in ("store", ownership.SECTION)
        ]
        for row in tables["queues"]:
            row["settings"] = {name: value for name, value in row["settings"].items() if value}
    for name in expected:
        assert actual[name] == expected[name], name


@pytest.fixture
def open_shop(tmp_path, request):
    def open_shop(url):
        shop = Shop(url, tmp_path / "files")
        request.addfinalizer(shop.close)
        return shop

    return open_shop


def test_every_table_is_moved_or_transient(create_url):
    url = create_url("postgres")
    with closing(sendoff.App(url)) as app, psycopg.connect(url) as connection:
        app.status()
        rows = connection.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'sendoff'")
        names = {name for (name,) in rows}
    assert names - TRANSIENT_TABLES == {table.name for table in list_moved_tables()}
    assert [table.name for table in list_moved_tables() if not table.key_columns] == []
    # Reading a table checks that each of its columns is on both engines, or has a rule.
    assert read_tables(url).keys() == names - TRANSIENT_TABLES


@pytest.mark.parametrize(
    ("source", "target"), [*DIRECTIONS, ("sqlite", "sqlite"), ("postgres", "postgres")]
)
def test_store_continues_on_the_target(create_url, open_shop, source, target):
    source_url, target_url = create_url(source), create_url(target)
    old = open_shop(source_url)
    old.populate()
    old_directory = ownership.get_current_directory(get_state(old.app).store)
    ownership.register_directories(get_state(old.app).store, [])
    report = move(source_url, target_url)
    # The maintenance that precedes the move consumes the events.
    assert {name for name, count in report.row_counts.items() if not count} <= {"workflow_events"}
    assert_equal_tables(source_url, target_url)

    new = open_shop(target_url)
    app, record = new.app, new.record
    assert old_directory in ownership.register_directories(get_state(app).store, [])
    assert record.handle(old.done.id).result() == "done"
    assert [job.id for job in app.search_jobs("cancelled", task="record", state="cancelled")]
    assert record.using(queue="bounded").enqueue("over capacity").admission == "shed"
    assert record.using(idempotency_key="once").enqueue("duplicate").id == old.delayed.id
    assert record.using(order_key="k").enqueue("k20").id > old.last_id
    app.resume("children")
    app.drain()
    keyed = [call for call in new.calls if call.startswith("k")]
    assert keyed == [f"k{index}" for index in range(21)]
    assert sorted({*new.calls} - {*keyed}) == sorted(["debounced", TEXT, "message", "late"])
    assert record.handle(old.replaced.id).result() == "debounced"
    assert app.retry(old.dead.id) == app.cancel(old.delayed.id) == 1
    assert record.using(idempotency_key="once").enqueue("again").admission == "accepted"
    app.resume("bounded")
    app.drain()
    assert new.uids == old.uids
    assert app.purge(old.dead.id) == 1
    app.run_schedule("report")
    app.drain()
    new.fulfil.handle(old.workflow.id).send_signal("approval", "second")
    app.drain()
    assert new.fulfil.handle(old.workflow.id).result() == "step early late first second"
    assert "step" not in new.calls
    assert {"bounded0", "bounded2", "behind dead", "report"} <= set(new.calls)


@pytest.mark.parametrize(("source", "target"), DIRECTIONS)
def test_source_refuses_work_until_the_store_is_moved_back(create_url, open_shop, source, target):
    urls = create_url(source), create_url(target)
    old = open_shop(urls[0])
    old.record.enqueue("first")
    report = move(*(url.replace("@", ":hunter2@") for url in urls))
    for enqueue in old.record.enqueue, open_shop(urls[0]).record.enqueue:
        with pytest.raises(sendoff.Error, match="has moved to") as raised:
            enqueue("refused")
        assert report.target in str(raised.value)
        assert "hunter2" not in str(raised.value)
    connect = sqlite3.connect if source == "sqlite" else psycopg.connect
    connection = connect(urls[0].removeprefix("sqlite:///"))
    with closing(connection), pytest.raises((sqlite3.Error, psycopg.Error), match="has moved to"):
        old.record.using(tx=connection).enqueue("refused")
    assert move(*urls).was_complete
    with pytest.raises(sendoff.SchemaError, match="no move to cancel"):
        store_move.cancel_move(parse_store_url(urls[0]))

    open_shop(urls[1]).record.enqueue("second")
    move(*reversed(urls))
    shop = open_shop(urls[0])
    shop.app.drain()
    assert shop.calls == ["first", "second"]


@pytest.mark.parametrize(("source", "target"), DIRECTIONS)
def test_interrupted_move_can_be_cancelled_or_redirected(create_url, open_shop, source, target):
    source_url, target_url, other_url = map(create_url, (source, target, "sqlite"))
    shop = open_shop(source_url)
    shop.record.enqueue("first")
    open_shop(target_url).app.status()
    for _ in range(2):
        with pytest.raises(Interruption):
            move(source_url, target_url, interrupt)
        for url, expected_error in (source_url, "being moved"), (target_url, "being copied"):
            with pytest.raises(sendoff.SchemaError, match=expected_error):
                open_shop(url).record.enqueue("refused")
        store_move.cancel_move(parse_store_url(source_url))
        shop.record.enqueue("later")
    with pytest.raises(Interruption):
        move(source_url, target_url, interrupt)
    assert move(source_url, other_url).row_counts["jobs"] == 3
    with pytest.raises(sendoff.SchemaError, match="has moved to"):
        move(source_url, target_url)


def test_unsafe_moves_change_nothing(create_url, open_shop, monkeypatch):
    url, used_url = create_url("sqlite"), create_url("sqlite")
    shop = open_shop(url)
    for app in shop.app, open_shop(used_url).app:
        app.enqueue_by_name("unknown", {})
    for source_url, target_url, expected_error in [
        (url, used_url, "not empty"),
        (url, url, "are both"),
        (url, "memory://", "cannot be moved"),
        (create_url("sqlite"), url, "no Sendoff store"),
    ]:
        with pytest.raises(sendoff.Error, match=expected_error):
            move(source_url, target_url)
    monkeypatch.setattr(store_move, "LEASE_DURATION", 10)
    with shop.app.worker(), pytest.raises(sendoff.Error, match="stop every worker"):
        move(url, create_url("sqlite"))
    for app in shop.app, open_shop(used_url).app:
        assert app.enqueue_by_name("unknown", {}).id == 2


@pytest.mark.parametrize(("source", "target"), DIRECTIONS)
def test_move_that_is_killed_repeatedly_copies_every_row(
    create_url, open_shop, project, source, target
):
    urls = create_url(source), create_url(target)
    open_shop(urls[0]).populate()
    result = project.run_python(Path(__file__).with_name("kill_repeatedly.py"), *urls, source)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) >= 7
    assert_equal_tables(*urls)
    shop = open_shop(urls[1])
    shop.app.drain()
    assert [call for call in shop.calls if call[0] == "k"] == [f"k{index}" for index in range(20)]


@pytest.mark.parametrize(("source", "target"), DIRECTIONS)
def test_memory_is_bounded_by_the_batch_length(create_url, open_shop, monkeypatch, source, target):
    urls = create_url(source), create_url(target)
    shop = open_shop(urls[0])
    shop.app.enqueue_many([shop.record.job("x" * 200_000)] * 100)
    monkeypatch.setattr(store_move, "MAX_BATCH_LENGTH", 500_000)
    tracemalloc.start()
    try:
        assert move(*urls).row_counts["jobs"] == 100
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


def test_command_shows_progress_and_the_source_names_the_target(create_url, open_shop, project):
    urls = create_url("sqlite"), create_url("sqlite")
    open_shop(urls[0]).record.enqueue("first")
    status, output = run_on_terminal(project, "move", "--from", urls[0], "--to", urls[1])
    assert status == 0, output
    assert "100%" in strip_styles(output)
    assert "1 of them jobs" in output
    assert "has moved to" in project.run_sendoff("status", "--url", urls[0]).stderr
