"""An order is charged exactly once, waits for approval, and is refunded if it is declined."""

import logging
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import sendoff

directory = tempfile.TemporaryDirectory()
DATABASE = Path(directory.name) / "shop.db"
app = sendoff.App(f"sqlite:///{DATABASE}")


@dataclass
class Decision:
    reviewer: str
    is_approved: bool


@contextmanager
def open_transaction() -> Iterator[sqlite3.Connection]:
    with closing(sendoff.configure_sqlite(sqlite3.connect(DATABASE))) as connection, connection:
        yield connection


def book_payment(order_id: int, amount: int) -> None:
    with open_transaction() as connection:
        connection.execute("INSERT INTO payments VALUES (?, ?)", (order_id, amount))
        # The row commits together with the end of the step or job, so it is never written twice.
        sendoff.current().complete(tx=connection)


@app.task
def refund(order_id: int, amount: int) -> None:
    book_payment(order_id, -amount)


@app.task
def ship(order_id: int) -> str:
    return "shipped"


@app.workflow
def fulfil(workflow: sendoff.Workflow, order_id: int, amount: int) -> str:
    workflow.run_step("charge", book_payment, order_id, amount)
    workflow.add_compensation("refund", refund.job(order_id, amount))
    decision = workflow.wait_for_signal("decision", Decision, timeout=timedelta(days=3))
    if not decision.is_approved:
        raise sendoff.Permanent(f"declined by {decision.reviewer}")
    return f"{workflow.run_job('ship', ship.job(order_id))}, approved by {decision.reviewer}"


def main() -> None:
    # The declined order is expected, so its error is not logged.
    logging.getLogger("sendoff").setLevel(logging.CRITICAL)
    app.status()
    with open_transaction() as connection:
        connection.execute("CREATE TABLE payments (order_id, amount)")
        handles = {order: fulfil.using(tx=connection).enqueue(order, 40) for order in (1, 2)}
    app.drain()

    handles[1].send_signal("decision", Decision("reviewer-1", is_approved=True))
    handles[2].send_signal("decision", Decision("reviewer-1", is_approved=False))
    app.drain()

    for order_id, handle in handles.items():
        try:
            outcome = handle.result()
        except sendoff.JobFailed:
            outcome = "refunded"
        with open_transaction() as connection:
            query = "SELECT sum(amount) FROM payments WHERE order_id = ?"
            (balance,) = connection.execute(query, [order_id]).fetchone()
        print(f"order {order_id}: {outcome}, balance {balance}")


if __name__ == "__main__":
    with directory, closing(app):
        main()
