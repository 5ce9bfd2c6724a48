"""The demo's input data, and its results as read from the database and the mail log."""

import sqlite3
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Any

from msgspec import Struct, json

from sendoff.app.client import Client
from sendoff.cli.demo import mail
from sendoff.core.job import JobRecord

DATABASE = "shop.db"
VISITOR_COUNT = 306
INVALID_ADDRESS_VISITOR = 7
PAGE_COUNT = 15


def get_address(visitor: int) -> str:
    """Return the email address of `visitor`. One visitor's address is invalid."""
    return f"user{visitor}{'.' if visitor == INVALID_ADDRESS_VISITOR else '@'}example.com"


def is_card_declined(visitor: int) -> bool:
    """Return whether the sign-up of `visitor` rolls back."""
    return visitor % 50 == 0


SIGN_UP_COUNT = sum(not is_card_declined(visitor) for visitor in range(1, VISITOR_COUNT + 1))


class DemoCounts(Struct):
    """The stored users, remaining jobs and mail log at one point in time."""

    users: set[str]
    # The page number and the process id of each row that the workflow has inserted.
    pages: list[tuple[int, int]]
    jobs: list[JobRecord]
    log: list[mail.LogEntry]

    def count_events(self, event: mail.MailEvent, process_id: int | None = None) -> Counter[str]:
        """Return the number of occurrences of `event` for each address."""
        return Counter(
            entry.address
            for entry in self.log
            if entry.event == event and process_id in (None, entry.process_id)
        )

    def count_interrupted(self, process_id: int) -> Counter[str]:
        """Return the sends that `process_id` started and did not finish."""
        ended = self.count_events("delivered", process_id) + self.count_events(
            "refused", process_id
        )
        return self.count_events("started", process_id) - ended

    @property
    def delivered(self) -> set[str]:
        """Users whose email was delivered."""
        return self.users & self.count_events("delivered").keys()

    @property
    def dead(self) -> list[JobRecord]:
        """The dead jobs."""
        return [job for job in self.jobs if job.state == "dead"]

    @property
    def lost(self) -> set[str]:
        """Users with neither an email nor a dead letter."""
        dead = {json.decode(job.payload)["address"] for job in self.dead}
        return self.users - self.delivered - dead

    @property
    def unexpected(self) -> set[str]:
        """Emails to people who are not users."""
        return self.count_events("delivered").keys() - self.users


class DemoDatabase:
    """Creates the shop's database and mail log in `directory`, and reads them."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._client = Client(f"sqlite:///{directory / DATABASE}")
        self._client.status()
        self._execute_sql("CREATE TABLE users (address TEXT PRIMARY KEY)")
        self._execute_sql("CREATE TABLE catalog (page INTEGER, process_id INTEGER)")
        (directory / mail.LOG_FILE).touch()

    def read_counts(self) -> DemoCounts:
        """Read the current users, jobs and mail log."""
        # The jobs are read before their effects, since a job ends only after those are stored.
        users = {address for (address,) in self._execute_sql("SELECT address FROM users")}
        jobs = [job for job in self._client.jobs(limit=VISITOR_COUNT) if job.state != "done"]
        pages = self._execute_sql("SELECT page, process_id FROM catalog ORDER BY rowid")
        return DemoCounts(users, pages, jobs, mail.read_log(self._directory))

    def close(self) -> None:
        """Close the connections to the store."""
        self._client.close()

    def _execute_sql(self, statement: str) -> list[Any]:
        with closing(sqlite3.connect(self._directory / DATABASE, timeout=60)) as connection:
            return connection.execute(statement).fetchall()
