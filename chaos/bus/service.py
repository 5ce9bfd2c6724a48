"""The App of the system that CHAOS_SYSTEM names."""

import os
import sys
import time
from pathlib import Path

import sendoff
from chaos.bus.deployment import read_deployment
from chaos.checker.bus import EXTRA_RECEIVER, PATTERNS
from chaos.shop.database import Database

NAME = os.environ["CHAOS_SYSTEM"]
DIRECTORY = Path(os.environ["CHAOS_DIRECTORY"])
RETRY = sendoff.Retry(attempts=1000, base=0.05, cap=1)

while (deployment := read_deployment(DIRECTORY, NAME)).is_stopped and "routes" not in sys.argv:
    time.sleep(0.05)

database = Database(os.environ["SENDOFF_URL"])
app = sendoff.App(
    name=NAME,
    bus=os.environ["CHAOS_BUS"] if deployment.has_bus else None,
    max_senders=int(os.environ.get("CHAOS_MAX_SENDERS", 1)),
)
orders = app.exchange("orders")


def record_effect(receiver: str, order: str) -> None:
    with database.transaction() as connection:
        database.insert(connection, "effects", f"{receiver} {order}")
        sendoff.current().complete(tx=connection)


def apply(order: str) -> None:
    record_effect(NAME, order)


def apply_extra(order: str) -> None:
    record_effect(EXTRA_RECEIVER, order)


if NAME in PATTERNS:
    app.queue("orders", concurrency=4, capacity=3000)
    orders.subscribe(PATTERNS[NAME], queue="orders", retry=RETRY)(apply)
if name := deployment.extra_subscriber:
    app.queue("extra", concurrency=4)
    orders.subscribe(deployment.extra_pattern, name=name, queue="extra", retry=RETRY)(apply_extra)
