"""Enqueues debounced jobs in transactions, some of which are slow and some of which roll back."""

import os
import time
from contextlib import suppress
from itertools import count
from random import Random

import sendoff
from chaos.shop.database import UNAVAILABLE_ERRORS
from chaos.shop.tasks import database, debounced, record

ACTIVE_KEY_COUNT = 2
# Seconds after which all producers move to new keys, so that many enqueues are a key's last.
KEY_LIFETIME = 1
ENQUEUE_INTERVAL = 0.04
SLOW_FRACTION = 0.2
ROLLBACK_FRACTION = 0.2
# On SQLite, an open transaction blocks every other writer.
MAX_OPEN_DURATION = 0.05 if database.is_sqlite else 0.8


def enqueue_revision(name: str, rng: Random) -> None:
    key = f"{time.monotonic() // KEY_LIFETIME:.0f}:{rng.randrange(ACTIVE_KEY_COUNT)}"
    delay = rng.choice([0, 0.05, 0.2])
    task = debounced.using(debounce_key=key, debounce_delay=delay, debounce_max_delay=0.4)
    with database.transaction() as connection:
        task.using(tx=connection).enqueue(key, name)
        if rng.random() < SLOW_FRACTION:
            record("debounce_slow")
            time.sleep(rng.uniform(0, MAX_OPEN_DURATION))
        if not database.is_sqlite:
            # Held until the commit, so that the key's revisions are in order of commit.
            connection.execute("SELECT pg_advisory_xact_lock(hashtext(%s))", [key])
        database.insert(connection, "revisions", f"{key} {name}")
        if rng.random() < ROLLBACK_FRACTION:
            record("debounce_rollback")
            connection.rollback()


def enqueue_revisions(producer: int, seed: int) -> None:
    """Enqueue until the process exits. The checker reads the outcomes from `revisions`."""
    rng = Random(f"{seed}:debounce:{producer}")
    for index in count():
        time.sleep(rng.uniform(0, 2 * ENQUEUE_INTERVAL))
        with suppress(*UNAVAILABLE_ERRORS, sendoff.StoreError):
            enqueue_revision(f"p{producer}.{os.getpid()}.{index}", rng)
