"""An application that runs unchanged on release 0.1 and on the current code."""

import os
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import msgspec

import sendoff

app = sendoff.App(name="shop", files="files")
orders = app.exchange("orders")
app.queue("bounded", capacity=2, overflow="shed")
app.queue("limited", global_concurrency=3, rate="1000/s")
app.queue("serial", ordered=True)
app.queue("audit", capacity=1)


@dataclass
class Invoice:
    total: Decimal
    due: date


def record_call(label):
    with Path("calls").open("a") as file:
        print(label, file=file)


@app.task
def run_job(label: str) -> None:
    record_call(label)


@app.task(keep=3600)
def double_invoice(invoice: Invoice, *factors: int, **notes: str) -> Invoice:
    record_call(f"invoice {invoice.total} {invoice.due} {factors} {notes}")
    return Invoice(invoice.total * 2, invoice.due)


@app.task(retry=sendoff.Retry(attempts=2, base=0))
def fail_until_fixed(label: str) -> None:
    if not Path("fixed").exists():
        raise ValueError(f"{label} is broken")
    record_call(label)


@app.task
def retry_tomorrow() -> None:
    raise sendoff.RetryIn(86400)


@app.task(queue="crashing")
def exit_until_fixed() -> None:
    if not Path("fixed").exists():
        os._exit(0)
    record_call("was running")


@app.task
def read_attachment() -> None:
    job = sendoff.current()
    record_call(f"attachment {job.attachments['note'].read().decode()} {job.headers}")


@orders.subscribe("order.*", queue="audit")
def audit_order(number: int) -> None:
    record_call(f"audit {number}")


@orders.subscribe("order.*")
def ship_order(number: int) -> None:
    record_call(f"ship {number}")


app.cron("0 0 1 1 *", run_job.job("new year"))
FAR_FUTURE = datetime(2100, 1, 1, tzinfo=UTC)


def print_snapshot():
    """Print everything that the public API shows of the store."""
    snapshot = {"jobs": app.jobs(limit=1000), "queues": app.status(), "messages": app.messages()}
    snapshot["counters"] = {
        f"{sample.name} {sorted(sample.labels.items())}": sample.value
        for family in app.collector().collect()
        if family.type == "counter"
        for sample in family.samples
    }
    print(msgspec.json.encode(snapshot).decode())
