"""Adapts RabbitMQ to the transport suite, with pika as the plain client."""

import json
from contextlib import contextmanager
from queue import SimpleQueue
from urllib.parse import urlsplit

import pika

from harness.rabbitmq import USER
from tests.support.waiting import wait_until


class RabbitBus:
    """A separate virtual host on the shared broker."""

    def __init__(self, broker):
        self.broker = broker
        self.port = broker.port
        self.outage = broker.suspend_listeners
        self._url = broker.create_host()
        self.host = urlsplit(self._url).path[1:]

    def close(self):
        self.broker.drop_host(self._url)

    def get_url(self, system):
        return self._url

    def crash(self):
        """Kill the bus, and start it again."""
        # The broker saves its list of queues only twice a second, and ours are newer than that.
        self.broker.evaluate("[dets:sync(Table) || Table <- dets:all()]")
        self.broker.kill()
        self.broker.start()

    def count_backlog(self, system):
        """Return the number of undelivered messages in the queue of `system`."""
        with self.open_channel() as channel:
            return channel.queue_declare(f"sendoff.{system}", passive=True).method.message_count

    def count_consumers(self, system):
        with self.open_channel() as channel:
            return channel.queue_declare(f"sendoff.{system}", passive=True).method.consumer_count

    def prefetch_and_disconnect(self, system, prefetch_count):
        """Take `prefetch_count` messages from the queue of `system`, and acknowledge none."""
        wait_until(lambda: self.count_consumers(system) == 0)
        deliveries = SimpleQueue()
        with self.open_channel() as channel:
            channel.basic_qos(prefetch_count=prefetch_count)
            channel.basic_consume(f"sendoff.{system}", lambda *delivery: deliveries.put(delivery))
            for _ in range(prefetch_count):
                deliveries.get(timeout=30)

    def set_policy(self, system, definition):
        """Apply the policy `definition` to the queue of `system`."""
        encoded = json.dumps(definition).replace('"', '\\"')
        self.broker.evaluate(
            f'ok = rabbit_policy:parse_set(<<"{self.host}">>, <<"policy">>, '
            f'<<"^sendoff.{system}$">>, <<"{encoded}">>, "0", <<"queues">>, <<"test">>)'
        )

    def set_permissions(self, configure=".*", write=".*", read=".*"):
        self.broker.evaluate(
            f'rabbit_auth_backend_internal:set_permissions(<<"{USER}">>, <<"{self.host}">>,'
            f'<<"{configure}">>, <<"{write}">>, <<"{read}">>, <<"test">>)'
        )

    def send_event(self, data, content_type="application/json", **attributes):
        """Publish a CloudEvent to "orders" with the key "order", as a plain client."""
        attributes = {"specversion": "1.0", "source": "plain", "type": "order"} | attributes
        headers = {f"ce-{name}": value for name, value in attributes.items()}
        self.publish(data, content_type=content_type, headers=headers)

    def publish(self, data, key="order", **properties):
        self.publish_all([(key, data, properties)])

    def publish_all(self, messages):
        confirms = SimpleQueue()
        with self.open_channel() as channel:
            channel.confirm_delivery(confirms.put)
            for key, data, properties in messages:
                channel.basic_publish("orders", key, data, pika.BasicProperties(**properties))
                confirms.get(timeout=30)

    @contextmanager
    def open_channel(self):
        with pika.Connection(pika.URLParameters(self._url)) as connection:
            yield connection.channel()
