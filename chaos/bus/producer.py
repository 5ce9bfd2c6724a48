"""Publishes numbered orders at a constant rate, each in the transaction that stores its row."""

import sys
import time
from random import Random

import sendoff
from chaos.bus.service import database, orders
from chaos.checker.bus import get_order_key, get_routing_key
from chaos.shop.database import UNAVAILABLE_ERRORS

ROLLBACK_FRACTION = 0.1
RETRY_DELAY = 0.05


class Rollback(Exception):
    pass


def publish_batch(order_count: int, committed_count: int, rng: Random) -> int:
    """Publish up to 100 orders in one transaction, and return the new order count."""
    with database.transaction() as connection:
        # The commit of a killed producer can still be in progress.
        connection.execute("LOCK TABLE orders")
        [(first,)] = connection.execute("SELECT count(*) FROM orders")
        if first < committed_count:
            sys.exit(f"the database has {first} orders, but confirmed {committed_count}")
        numbers = range(first, min(first + rng.randint(1, 100), order_count))
        rolls_back = rng.random() < ROLLBACK_FRACTION
        orders.publish_many(
            (
                orders.using(order_key=get_order_key(number)).message(
                    get_routing_key(number), f"void {number}" if rolls_back else str(number)
                )
                for number in numbers
            ),
            tx=connection,
        )
        connection.execute("INSERT INTO orders SELECT unnest(%s::int[])", [list(numbers)])
        if rolls_back:
            raise Rollback
    return numbers.stop


def main(seed: int, order_count: int, started_at: float, seconds: float) -> None:
    rng, published = Random(seed), 0
    while published < order_count:
        time.sleep(max(0, started_at + seconds * published / order_count - time.monotonic()))
        try:
            published = publish_batch(order_count, published, rng)
        except Rollback:
            continue
        except (*UNAVAILABLE_ERRORS, sendoff.StoreError):
            time.sleep(RETRY_DELAY)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:3]), *map(float, sys.argv[3:]))
