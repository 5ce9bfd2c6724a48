"""Helpers that the workflow tests share."""

import sqlite3
from contextlib import closing, contextmanager

import psycopg

from sendoff.app.client import get_state

TABLES = ("steps", "children", "results", "signals", "events")


def redeploy(app, task):
    """Remove `task` from `app`, so that its name can be declared with other code."""
    del get_state(app).registry.definitions[task.name]


def get_last_error(app, job_id):
    return app.jobs(job_id)[0].failures[-1].error


def list_step_states(handle):
    return [(step.name, step.state) for step in handle.list_steps()]


@contextmanager
def open_transaction(url):
    """Yield a connection to the store's database, which commits unless the block raises."""
    if url.startswith("postgresql"):
        with psycopg.connect(url) as connection:
            yield connection
    else:
        path = url.removeprefix("sqlite:///") if url.startswith("sqlite") else ":memory:"
        with closing(sqlite3.connect(path, timeout=30)) as connection, connection:
            connection.execute("BEGIN IMMEDIATE")
            yield connection


def count_workflow_rows(url):
    prefix = "sendoff." if url.startswith("postgresql") else "sendoff_"
    with open_transaction(url) as connection:
        return sum(
            connection.execute(f"SELECT count(*) FROM {prefix}workflow_{table}").fetchone()[0]
            for table in TABLES
        )
