"""An App that leaves rows in every moved table, and helpers that compare stores."""

from contextlib import ExitStack, closing
from datetime import timedelta

import pytest
from msgspec import json

import sendoff
from sendoff.app import store_move
from sendoff.app.client import get_state
from sendoff.core.claim import AckAndClaimRequest, ClaimRequest
from sendoff.core.message_move import DedupKeys, InsertMessagesRequest
from sendoff.stores.backends import parse_store_url
from sendoff.stores.move.tables import list_moved_tables

TEXT = 'it\'s 100% "\\N" ? \t \n \0 é 🚀'


def move(source_url, target_url, on_progress=lambda completed, total: None):
    urls = parse_store_url(source_url), parse_store_url(target_url)
    return store_move.move_store(*urls, on_progress)


class Shop:
    def __init__(self, url, files):
        self.app = app = sendoff.App(url, name="shop", files=files)
        self.calls, self.uids = calls, uids = [], []
        self.orders = app.exchange("orders")

        @app.task(name="record", keep=3600)
        def record(value: str) -> str:
            calls.append(value)
            return value

        @app.task(name="fail", retry=sendoff.Retry(attempts=1))
        def fail(message: str) -> None:
            uids.append(sendoff.current().uid)
            sendoff.current().set_progress(1, total=2)
            raise ValueError(message)

        @self.orders.subscribe("#", name="deliver")
        def deliver(body: str) -> None:
            calls.append(body)

        @app.workflow(name="fulfil")
        def fulfil(workflow: sendoff.Workflow) -> str:
            def run_step() -> str:
                calls.append("step")
                return "step"

            step = workflow.run_step("step", run_step)
            children = [record.job("early"), record.using(queue="children").job("late")]
            results = workflow.run_jobs("children", children)
            signals = [workflow.wait_for_signal(name, str) for name in ("payment", "approval")]
            return " ".join([step, *results, *signals])

        self.record, self.fail, self.fulfil = record, fail, fulfil

    def close(self):
        self.app.close()

    def populate(self):
        app, record = self.app, self.record
        app.queue("bounded", capacity=3, overflow="shed", rate="1000/s", partition_rate="100/h")
        app.configure_partition("bounded", "acme", concurrency=2)
        self.done = record.using(queue="bounded", partition_key="acme").enqueue("done")
        self.dead = self.fail.using(order_key="held").enqueue(TEXT)
        self.replaced = record.using(debounce_key="d", debounce_delay=3600).enqueue("replaced")
        app.pause("children")
        self.workflow = self.fulfil.enqueue()
        app.drain()
        record.using(debounce_key="d", debounce_delay=0).enqueue("debounced")
        record.using(order_key="held").enqueue("behind dead")
        app.enqueue_many(record.using(order_key="k").job(f"k{index}") for index in range(20))
        self.delayed = record.using(delay=3600, idempotency_key="once").enqueue("delayed")
        record.using(attachments={"a": b"1"}, headers={"h": "é"}, priority=5).enqueue(TEXT)
        record.using(attachments={"a": b"2"}).enqueue("cancelled").cancel()
        for index in range(4):
            record.using(queue="bounded").enqueue(f"bounded{index}")
        app.pause("bounded")
        self.orders.using(order_key="7").publish("created", "message")
        app.upsert_schedule("report", timedelta(hours=1), record.job("report"), overlap="skip")
        store = get_state(app).store
        store.insert_messages(
            InsertMessagesRequest("inbox", dedup_keys=DedupKeys("s", {"k": 7}, 1.5, 0))
        )
        # A worker that has crashed with a claimed job.
        store.register_worker(1, "crashed")
        claim = ClaimRequest(1, "default", ("record",), 1, app="shop")
        store.ack_and_claim(AckAndClaimRequest(1, [], [claim], full_scan=True))
        self.workflow.send_signal("payment", "first")
        self.last_id = (last := record.enqueue("last")).id
        last.cancel()


def read_tables(url):
    """Return the rows of each moved table, in the form that does not depend on the engine."""
    with ExitStack() as cleanup:
        _, endpoint = store_move._open_store(cleanup, parse_store_url(url), create=False)
        return {table.name: _read_table(endpoint, table) for table in list_moved_tables()}


def _read_table(endpoint, table):
    with closing(endpoint.read_rows(table, 0)) as rows:
        records = [dict(zip(table.columns, map(_normalize, row), strict=True)) for row in rows]
    ignored = ("idempotent_until", "declared_at", "depth")
    return [
        {column: value for column, value in record.items() if column not in ignored}
        for record in records
    ]


def _normalize(value):
    if isinstance(value, float):
        # PostgreSQL rounds to microseconds, and a float of a distant due time is no more precise.
        return pytest.approx(value, rel=0, abs=1e-5)
    # jsonb reformats its text.
    return json.decode(value) if isinstance(value, str) and value[:1] in ("[", "{") else value
