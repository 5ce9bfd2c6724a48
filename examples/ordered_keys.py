"""Four workers handle the events of 50 users in order, although some attempts fail."""

import logging
import random
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, closing

import sendoff

WORKER_COUNT, USER_COUNT, EVENTS_PER_USER = 4, 50, 20

logging.getLogger("sendoff").setLevel(logging.ERROR)
history: defaultdict[int, list[int]] = defaultdict(list)
retried: list[tuple[int, int]] = []


def apply_event(user: int, event: int) -> None:
    time.sleep(random.uniform(0, 0.005))
    if (user + event) % 10 == 0 and sendoff.current().attempt == 1:
        retried.append((user, event))
        raise ConnectionError("try again")
    history[user].append(event)


with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
    app = stack.enter_context(closing(sendoff.App(f"sqlite:///{directory}/events.db")))
    app.queue("default", concurrency=5)
    task = app.task(apply_event, retry=sendoff.Retry(base=0.02))
    app.enqueue_many(
        task.using(order_key=f"user:{user}").job(user, event)
        for user in range(USER_COUNT)
        for event in range(EVENTS_PER_USER)
    )
    for _ in range(WORKER_COUNT):
        stack.enter_context(app.worker())
    while app.jobs(limit=1):
        time.sleep(0.05)

event_count = sum(map(len, history.values()))
ordered_count = sum(events == list(range(EVENTS_PER_USER)) for events in history.values())
print(
    f"{WORKER_COUNT} workers handled {event_count:,} events, {len(retried)} of them after a retry."
)
print(f"{ordered_count} of {USER_COUNT} users had every event once, in order.")
