"""Routing without a broker agrees with a live one, on seeded random bindings and messages."""

import random
from queue import SimpleQueue

import pytest

from sendoff.core.routing import EXCHANGE_TYPES, MATCH_MODES, Binding, Router
from tests.bus.systems import RecordingSubscriber

WORDS = ["a", "b", "A", "é", "", "*", "#", "a*", "#b"]
NAMES = ["a", "b", "c", "x-a", "X-a"]
# Brokers disagree among themselves on whether 1 equals 1.0, so no such pair is here.
VALUES = ["a", "", "1", 0, 1, 2**40, True, False, None]
BINDING_COUNT, MESSAGE_COUNT = 40, 150


def generate_words(generator, weights, max_word_count=4):
    return ".".join(generator.choices(WORDS, weights, k=generator.randint(0, max_word_count)))


def generate_headers(generator, values=VALUES):
    return {
        name: generator.choice(values) for name in generator.sample(NAMES, generator.randint(0, 4))
    }


def generate_key(generator, exchange_type):
    return generate_words(
        generator, [8, 8, 1, 1, 2, 1, 1, 1, 1], 4 if exchange_type == "topic" else 2
    )


def generate_binding(generator, exchange_type, values=VALUES, max_hash_count=2):
    if exchange_type == "headers":
        return Binding(
            "orders",
            exchange_type,
            "",
            generate_headers(generator, values),
            generator.choice(MATCH_MODES),
        )
    if exchange_type != "topic":
        return Binding("orders", exchange_type, generate_key(generator, exchange_type))
    while (pattern := generate_words(generator, [5, 5, 1, 1, 2, 5, 5, 1, 1], 5)).count(
        "#"
    ) > max_hash_count:
        pass
    return Binding("orders", exchange_type, pattern)


def compute_expected_deliveries(bindings, messages):
    router = Router((binding, number) for number, binding in enumerate(bindings))
    pairs = {
        (binding, message)
        for message, (key, headers) in enumerate(messages)
        for binding in router.route("orders", key, headers)
    }
    assert len(pairs) > len(messages) / 4
    return pairs


@pytest.mark.parametrize(
    ("exchange_type", "seed"),
    [*((exchange_type, 0) for exchange_type in EXCHANGE_TYPES), ("topic", 1), ("headers", 1)],
)
def test_router_agrees_with_the_broker(bus, exchange_type, seed):
    generator = random.Random(seed)
    bindings = [generate_binding(generator, exchange_type) for _ in range(BINDING_COUNT)]
    messages = [
        (generate_key(generator, exchange_type), generate_headers(generator))
        for _ in range(MESSAGE_COUNT)
    ]
    arrivals, message_count = SimpleQueue(), 0

    def record_delivery(channel, delivery, properties, body):
        arrivals.put((int(delivery.consumer_tag), int(body)))

    with bus.open_channel() as channel:
        channel.exchange_declare("orders", exchange_type)
        for number, binding in enumerate(bindings):
            arguments = (
                binding.headers | {"x-match": binding.match} if exchange_type == "headers" else None
            )
            channel.queue_declare(str(number), exclusive=True)
            channel.queue_bind(str(number), "orders", binding.pattern, arguments)
        bus.publish_all(
            (key, str(number), {"headers": headers})
            for number, (key, headers) in enumerate(messages)
        )
        for queue in map(str, range(BINDING_COUNT)):
            message_count += channel.queue_declare(queue, passive=True).method.message_count
            channel.basic_consume(queue, record_delivery, auto_ack=True, consumer_tag=queue)
        delivered = {arrivals.get(timeout=30) for _ in range(message_count)}
    differences = delivered ^ compute_expected_deliveries(bindings, messages)
    assert [(bindings[binding], messages[message]) for binding, message in differences] == []


@pytest.mark.parametrize("exchange_type", EXCHANGE_TYPES)
def test_subscribers_get_over_the_bus_what_they_would_without_it(create_system, exchange_type):
    generator, values, delivered = random.Random(2), [*VALUES, 1.0, 0.5], set()
    bindings = [
        generate_binding(generator, exchange_type, values, max_hash_count=5) for _ in range(12)
    ]
    messages = [
        (generate_key(generator, exchange_type), generate_headers(generator, values))
        for _ in range(MESSAGE_COUNT)
    ]
    app = create_system("shop")
    orders = app.exchange("orders", type=exchange_type)
    for number, binding in enumerate(bindings):
        patterns, headers = (
            ([], binding.headers) if exchange_type == "headers" else ([binding.pattern], None)
        )
        orders.subscribe(*patterns, headers=headers, match=binding.match, name=str(number))(
            create_recorder(delivered, number)
        )
    orders.publish_many(
        orders.using(headers=headers).message(key, number)
        for number, (key, headers) in enumerate(messages)
    )
    app.drain()
    assert delivered == compute_expected_deliveries(bindings, messages)


def create_recorder(delivered, binding):
    async def record_delivery(message: int):
        delivered.add((binding, message))

    return record_delivery


def test_pattern_with_more_hashes_than_a_broker_takes_is_matched_by_the_inbox(
    create_system, shop, orders
):
    depot = RecordingSubscriber(create_system("depot"), "#.a.#.b.#").join_bus()
    orders.publish_many([("x.a.b", "matching"), ("b.a", "other")])
    shop.drain()
    assert (depot.drain_bodies(), depot.app.messages().unroutable) == (["matching"], 1)
