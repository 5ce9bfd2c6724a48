"""The demo's application. As a script it signs up users, and a worker sends their emails."""

import os
import random
import sqlite3
import time
from contextlib import closing, suppress

import sendoff
from sendoff.cli.demo.mail import send_email
from sendoff.cli.demo.records import (
    DATABASE,
    PAGE_COUNT,
    VISITOR_COUNT,
    get_address,
    is_card_declined,
)

PAGE_DURATION = 0.3

app = sendoff.App(f"sqlite:///{DATABASE}")


@app.task(name="shop.confirm", queue="mail", retry=sendoff.Retry(attempts=4, base=0.2))
def confirm(address: str) -> None:
    """Send the confirmation email."""
    send_email(address, sendoff.current().attempt)


def import_page(page: int) -> None:
    """Insert one page of the catalog, in the commit that stores this step as finished."""
    time.sleep(PAGE_DURATION)
    with closing(sqlite3.connect(DATABASE, timeout=60)) as database, database:
        database.execute("INSERT INTO catalog VALUES (?, ?)", [page, os.getpid()])
        sendoff.current().complete(tx=database)


@app.workflow(name="shop.import_catalog", queue="catalog")
def import_catalog(workflow: sendoff.Workflow) -> None:
    """Import each page in a step. After a crash, the workflow resumes at the unfinished one."""
    for page in range(1, PAGE_COUNT + 1):
        workflow.run_step(f"page:{page}", import_page, page)


class CardDeclined(Exception):
    """Raised when a payment fails, which rolls back the sign-up."""


def sign_up(database: sqlite3.Connection, visitor: int) -> None:
    """Insert a user and enqueue the confirmation in one transaction."""
    address = get_address(visitor)
    # The user and the job commit together, or neither does.
    with database:
        database.execute("INSERT INTO users VALUES (?)", [address])
        confirm.using(tx=database).enqueue(address)
        if is_card_declined(visitor):
            raise CardDeclined


if __name__ == "__main__":
    import_catalog.enqueue()
    with closing(sqlite3.connect(DATABASE, timeout=60)) as connection:
        for number in range(1, VISITOR_COUNT + 1):
            with suppress(CardDeclined):
                sign_up(connection, number)
            time.sleep(random.uniform(0, 0.025))
