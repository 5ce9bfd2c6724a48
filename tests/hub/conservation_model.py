"""Real Apps that take random steps, and a model of what each subscriber must receive."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import count

import sendoff
from sendoff.core.job import JobFilter
from sendoff.core.message import UNROUTABLE_TASK, decode_message, get_bus_outbox, is_message

ROUTING_KEYS = ("order.created", "order.changed", "order.cancelled")
PATTERNS = (*ROUTING_KEYS, "order.*")
ORDER_KEYS = ("a", "b", "c", None)
FAILURE_PROBABILITY = 0.08


@dataclass
class PublishedMessage:
    routing_key: str
    order_key: str | None
    # The (system, subscriber) pairs that were subscribed from its publication until now.
    required: set
    is_resent: bool = False


@dataclass
class Service:
    name: str
    store_url: str
    bus_url: str | None = None
    # The patterns of the subscribers in its current code, by name.
    patterns: dict = field(default_factory=dict)
    app: sendoff.App | None = None


class Model:
    """The body of each message is its index in `messages`."""

    def __init__(self, random, publisher, receivers):
        self.random, self.publisher, self.receivers = random, publisher, receivers
        self.messages = []
        # The pattern of each (system, subscriber) that has ever existed, and those stored now.
        self.patterns, self.subscribed = {}, set()
        # As (system, subscriber, message index), in order.
        self.handled, self.cancelled = [], []
        self._failures = set()
        self._subscriber_numbers = {receiver.name: count() for receiver in receivers}
        self.deploy(publisher)
        for receiver in receivers:
            self._declare_subscriber(receiver, "order.*")
            self.deploy(receiver)

    def close(self):
        for service in (self.publisher, *self.receivers):
            service.app.close()

    def deploy(self, service):
        if service.app:
            service.app.close()
        service.app = sendoff.App(service.store_url, name=service.name, bus=service.bus_url)
        orders = service.app.exchange("orders")
        for name, pattern in service.patterns.items():
            orders.subscribe(pattern, name=name)(self._build_handler(service.name, name))

    def run_worker(self, service):
        service.app.drain()
        self.subscribed |= {(service.name, name) for name in service.patterns}

    def publish_messages(self):
        orders = self.publisher.app.exchange("orders")
        job_ids = []
        for _ in range(self.random.randint(2, 8)):
            index, routing_key = len(self.messages), self.random.choice(ROUTING_KEYS)
            required = {pair for pair in self.subscribed if self.matches(pair, routing_key)}
            order_key = self.random.choice(ORDER_KEYS)
            self.messages.append(PublishedMessage(routing_key, order_key, required))
            if self.random.random() < FAILURE_PROBABILITY:
                self._failures.add((self.random.choice(self.receivers).name, index))
            job_ids.append(orders.using(order_key=order_key).publish(routing_key, index).id)
        return job_ids

    def send_messages_twice(self):
        """Simulate a sender that crashes before it has stored the bus's confirmation."""
        first_index, job_ids = len(self.messages), self.publish_messages()
        self.run_worker(self.publisher)
        sent = JobFilter(queue=get_bus_outbox(self.publisher.name), states=("done",), ids=job_ids)
        resent_ids = self.publisher.app._producer.store.retry_jobs(sent)
        for message, job_id in zip(self.messages[first_index:], job_ids, strict=True):
            message.is_resent = job_id in resent_ids
        self.run_worker(self.publisher)

    def add_subscriber(self, receiver):
        self._declare_subscriber(receiver, self.random.choice(PATTERNS))
        self.deploy(receiver)
        self.run_worker(receiver)

    def rename_subscriber(self, receiver):
        old_name = self.random.choice(sorted(receiver.patterns))
        self._declare_subscriber(receiver, receiver.patterns.pop(old_name))
        self.deploy(receiver)
        self.run_worker(receiver)

    def prune_subscribers(self, receiver):
        """Remove the subscriptions that the code no longer has, and cancel their deliveries."""
        receiver.app.prune()
        stale = {pair for pair in self.patterns if pair[0] == receiver.name}
        stale -= {(receiver.name, name) for name in receiver.patterns}
        self.subscribed -= stale
        for message in self.messages:
            message.required -= stale
        for job, delivery in self.list_stored(receiver):
            if delivery[:2] in stale:
                remove_job = receiver.app.purge if job.state == "dead" else receiver.app.cancel
                assert remove_job(job.id) == 1
                self.cancelled.append(delivery)

    def retry_dead_jobs(self, receiver):
        for name in receiver.patterns:
            receiver.app.retry(task=name)

    def matches(self, pair, routing_key):
        return self.patterns[pair] in (routing_key, "order.*")

    def list_stored(self, service):
        """Return each pending or dead job of `service`, with (system, task, message index)."""
        stored = []
        for job in service.app.jobs(limit=10_000):
            if job.state != "done" and is_message(job.payload):
                message = decode_message(job.payload)
                if (job.app or message.receiver or self.publisher.name) == service.name:
                    stored.append((job, (service.name, job.task, int(bytes(message.body)))))
        return stored

    def find_violations(self, routed_systems):
        """Check the invariants. A hub routes every message to each of `routed_systems`."""
        services = (self.publisher, *self.receivers)
        stored = [delivery for service in services for _, delivery in self.list_stored(service)]
        deliveries = Counter(self.handled + self.cancelled + stored)
        violations = [
            f"{delivery} is duplicated" for delivery, total in deliveries.items() if total > 1
        ]
        reached = defaultdict(set)
        for system, task, index in deliveries:
            reached[index].add(system)
            is_subscriber = (system, task) in self.patterns
            if is_subscriber and not self.matches((system, task), self.messages[index].routing_key):
                violations.append(f"message {index} does not match {system}'s {task}")
            elif not is_subscriber and task != UNROUTABLE_TASK:
                violations.append(f"message {index} is stuck in {system}'s {task}")
        for index, message in enumerate(self.messages):
            missing = [pair for pair in message.required if (*pair, index) not in deliveries]
            missing += routed_systems - reached[index]
            if missing or not reached[index]:
                violations.append(f"message {index} is lost for {missing or 'everyone'}")
        return violations + self._find_order_violations(stored)

    def count_resent_deliveries(self):
        """Return how many resent messages have reached a receiver, counted for each receiver."""
        stored = [
            delivery for receiver in self.receivers for _, delivery in self.list_stored(receiver)
        ]
        arrivals = {(system, index) for system, _, index in self.handled + self.cancelled + stored}
        return sum(self.messages[index].is_resent for _, index in arrivals)

    def _find_order_violations(self, stored):
        """No delivery may be handled before, or while, an earlier one of its key is unfinished."""
        violations, last_handled = [], {}
        for position, (system, task, index) in enumerate(self.handled + stored):
            order_key = self.messages[index].order_key
            if order_key and task != UNROUTABLE_TASK:
                if (later := last_handled.get((system, order_key), index)) > index:
                    violations.append(f"message {later} overtook {index} in {system}'s {task}")
                elif position < len(self.handled):
                    last_handled[system, order_key] = index
        return violations

    def _declare_subscriber(self, receiver, pattern):
        # Both receivers use the same names, and so the same default queues.
        name = f"subscriber{next(self._subscriber_numbers[receiver.name])}"
        receiver.patterns[name] = self.patterns[receiver.name, name] = pattern

    def _build_handler(self, system, name):
        async def handle_message(index: int):
            if (system, index) in self._failures:
                self._failures.remove((system, index))
                raise sendoff.Permanent("the first delivery fails")
            self.handled.append((system, name, index))

        return handle_message
