"""The baseline of durable delivery with aio-pika: no database, no order keys, no retries."""

import asyncio
import json
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial

import aio_pika
import uvloop
from aio_pika.abc import AbstractIncomingMessage

from benchmarks.isolation import run_in_background_process
from benchmarks.subjects.base import ADDRESS, Subject, SubjectOptions
from harness import RabbitMQ

MAX_IN_FLIGHT = 1_000
ACK_BATCH_SIZE = 100


class BareAmqp(Subject):
    """A publisher and a consumer, each in a process of its own, and a quorum queue."""

    def __init__(self, options: SubjectOptions) -> None:
        super().__init__(options)
        self._bus = self.cleanup.enter_context(RabbitMQ()).url()
        self._count = self._handled = 0

    def enqueue_many(self, numbers: Sequence[int]) -> None:
        self._count += len(numbers)

    def run_worker(self) -> AbstractContextManager[object]:
        return run_in_background_process(partial(_publish, self._bus, self._count))

    def drain(self, all_started: Callable[[], bool]) -> float:
        return self.run(self._consume())

    def count_unfinished(self) -> int:
        return self._count - self._handled

    async def _consume(self) -> float:
        done = asyncio.Event()

        async def handle(message: AbstractIncomingMessage) -> None:
            self.options.on_start(json.loads(message.body)["number"])
            self._handled += 1
            if not self.count_unfinished():
                done.set()
            if done.is_set() or self._handled % ACK_BATCH_SIZE == 0:
                await message.ack(multiple=True)

        async with await aio_pika.connect(self._bus) as connection:
            channel = await connection.channel()
            await channel.set_qos(prefetch_count=2 * MAX_IN_FLIGHT)
            arguments = {"x-queue-type": "quorum"}
            queue = await channel.declare_queue("events", durable=True, arguments=arguments)
            await queue.bind(await channel.declare_exchange("events", "topic", durable=True), "#")
            await queue.consume(handle)
            with self.run_worker():
                await done.wait()
                return time.monotonic()


def _publish(bus: str, count: int) -> None:
    numbers = iter(range(count))

    async def publish_sequentially(exchange: aio_pika.abc.AbstractExchange) -> None:
        for number in numbers:
            body = json.dumps({"number": number, "address": ADDRESS}).encode()
            message = aio_pika.Message(body, delivery_mode=aio_pika.DeliveryMode.PERSISTENT)
            await exchange.publish(message, "event")

    async def publish_all() -> None:
        async with await aio_pika.connect(bus) as connection:
            exchange = await (await connection.channel()).get_exchange("events")
            await asyncio.gather(*(publish_sequentially(exchange) for _ in range(MAX_IN_FLIGHT)))

    uvloop.run(publish_all())
