"""A subscriber that records its messages, and helpers that inspect a system."""

from base64 import b64decode
from collections import defaultdict
from json import loads
from typing import Any

import sendoff
from tests.support.waiting import wait_until


class RecordingSubscriber:
    """Subscribes `app` to the orders exchange, and records each body and job."""

    def __init__(self, app, *patterns, name="record", **options):
        self.app = app
        self.bodies = []
        self.jobs = []

        @app.exchange("orders").subscribe(*patterns or ["#"], name=name, queue=name, **options)
        async def record_body(body: Any):
            self.jobs.append(sendoff.current())
            self.bodies.append(body)

    def join_bus(self):
        self.app.drain()
        return self

    def drain_bodies(self):
        self.app.drain()
        return self.bodies

    def wait_for_bodies(self, count):
        wait_until(lambda: len(self.bodies) >= count, timeout=60)

    def group_by_key(self):
        bodies_by_key = defaultdict(list)
        for job, body in zip(self.jobs, self.bodies, strict=True):
            bodies_by_key[job.order_key].append(body)
        return bodies_by_key


def publish_numbers(orders, numbers, keys):
    """Publish `numbers`, each with its remainder modulo `keys` as its order key."""
    orders.publish_many(
        orders.using(order_key=str(number % keys)).message("order", number) for number in numbers
    )


def group_numbers_by_key(count, keys):
    return {str(key): list(range(key, count, keys)) for key in range(keys)}


def wait_for_connection_state(app, role, state):
    """Wait until the `role` connection of `app` is in `state`, and return its health report."""
    return wait_until(
        lambda: [
            health
            for health in app.messages().links
            if (health.role, health.state) == (role, state)
        ]
    )[0]


def list_undecodable(app):
    """Return the raw bytes and the error of each message that the inbox has dead-lettered."""
    return [
        (b64decode(loads(job.payload)["body"]), job.failures[-1].error)
        for job in app.jobs(state="dead")
    ]
