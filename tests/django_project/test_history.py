"""The history, search and masking of Django's tasks."""

import json

import pytest
from django.tasks import task

import sendoff
from tests.history.rows import read_history_text

pytestmark = pytest.mark.stores("sqlite", "postgres")

SECRET = "4242-4242"


@task(sensitive=["card"], keep=None, takes_context=True)
def charge(context, email, card, password=""):
    if email == "invalid":
        raise sendoff.Permanent(f"{card} was declined")


@task(history=False, keep=None)
def ping():
    pass


def test_positional_and_keyword_secrets_are_masked(app, caplog):
    cancelled = charge.enqueue("ada@example.com", SECRET, SECRET)
    assert SECRET not in repr(app.search_jobs())
    app.cancel(int(cancelled.id))
    charge.enqueue("ada@example.com", card=SECRET)
    charge.enqueue("invalid", SECRET)
    ping.enqueue()
    app.drain()

    dead, done, cancelled = app.search_jobs()
    assert (dead.state, done.state, cancelled.state) == ("dead", "done", "cancelled")
    assert json.loads(cancelled.payload)["args"] == ["ada@example.com", "***", "***"]
    assert json.loads(done.payload)["kwargs"] == {"card": "***"}
    assert "*** was declined" in caplog.text
    assert SECRET not in caplog.text + read_history_text(app) + repr(dead)
