"""The schema is created on first use, and code that is too old for it raises an error."""

import asyncio
import sqlite3
from contextlib import closing

import psycopg
import pytest

import sendoff
from tests.support.scripts import run_script, shop  # noqa: F401

pytestmark = pytest.mark.stores("sqlite", "postgres")


def connect(url):
    driver = sqlite3 if url.startswith("sqlite") else psycopg
    return closing(driver.connect(url.removeprefix("sqlite:///")))


def set_schema(url, changes):
    with closing(sendoff.App(url)) as creator:
        creator.status()
    table = "sendoff_schema" if url.startswith("sqlite") else "sendoff.schema"
    with connect(url) as connection:
        connection.execute(f"UPDATE {table} SET {changes}")
        connection.commit()


def test_ten_processes_start_together_on_an_empty_database(shop, app):  # noqa: F811
    source = """
        import multiprocessing, os, sqlite3
        from shop import app, record

        def connect():
            url = os.environ["SENDOFF_URL"]
            if url.startswith("sqlite"):
                return sqlite3.connect(url.removeprefix("sqlite:///"), timeout=60)
            import psycopg
            return psycopg.connect(url)

        def start(number):
            app.queue("default", capacity=100)
            barrier.wait()
            if number % 3 == 0:
                with connect() as connection:
                    record.using(tx=connection).enqueue(str(number))
            elif number % 3 == 1:
                record.enqueue(str(number))
            else:
                with app.worker():
                    record.enqueue(str(number))

        context = multiprocessing.get_context("fork")
        barrier = context.Barrier(10)
        processes = [context.Process(target=start, args=[number]) for number in range(10)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        assert [process.exitcode for process in processes] == [0] * 10
        app.drain()
    """
    run_script(shop, source)
    assert (sorted(shop.read_lines("records")), app.jobs()) == (list("0123456789"), [])


def test_schema_that_is_too_new_is_rejected_by_every_entry_point(shop, app, url):  # noqa: F811
    set_schema(url, "version = 999, oldest_code = 998")
    task = app.task(lambda: None, name="task")
    with connect(url) as connection:
        in_transaction = task.using(tx=connection).enqueue
        for use in (task.enqueue, lambda: asyncio.run(task.aenqueue()), app.drain, in_transaction):
            with pytest.raises(sendoff.SchemaError, match=r"version 999, too new.*upgrade"):
                use()
    worker = shop.run_sendoff("worker", "shop:app", "--drain")
    assert worker.returncode != 0
    assert "too new" in worker.stderr
    assert "Traceback" not in worker.stderr


def test_newer_schema_that_is_compatible_with_this_code_is_used(app, url):
    set_schema(url, "version = 999")
    handle = app.task(lambda: "done", name="task", keep=60).enqueue()
    app.drain()
    assert handle.result() == "done"
