"""The properties of the `bus` run. Orders are numbered in publication order."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from fnmatch import fnmatch

KEY_COUNT = 300
# A second subscriber of the billing system, which is added, renamed and pruned during the run.
EXTRA_RECEIVER = "extra"
PATTERNS = {
    "depot": "order.*",
    "audit": "order.large",
    "archive": "order.large",
    "billing": "order.large",
    "warehouse": "order.*",
    EXTRA_RECEIVER: "order.large",
}


def get_routing_key(order: int) -> str:
    return "order.small" if order % 7 else "order.large"


def filter_routed_orders(receiver: str, orders: Sequence[str]) -> list[str]:
    return [order for order in orders if fnmatch(get_routing_key(int(order)), PATTERNS[receiver])]


def get_order_key(order: int) -> str | None:
    return None if order % 10 == 0 else f"key{order % KEY_COUNT}"


def find_lost_messages(orders: Sequence[str], effects: Sequence[str]) -> Iterator[str]:
    applied = set(effects)
    return (f"{order} was never applied" for order in orders if order not in applied)


def find_duplicates(orders: Sequence[str], effects: Sequence[str]) -> Iterator[str]:
    counts = Counter(effects).items()
    return (f"{order} was applied {count} times" for order, count in counts if count > 1)


def find_unexpected_messages(orders: Sequence[str], effects: Sequence[str]) -> Iterator[str]:
    return (
        f"{order} was not committed, or not routed to this receiver"
        for order in sorted(set(effects) - set(orders))
    )


def find_order_violations(orders: Sequence[str], effects: Sequence[str]) -> Iterator[str]:
    latest: dict[str, int] = {}
    for order in map(int, filter(str.isdigit, effects)):
        if key := get_order_key(order):
            if order < latest.get(key, 0):
                yield f"{order} was applied after {latest[key]} of its key"
            latest[key] = order


PROPERTIES = {
    "no message was lost": find_lost_messages,
    "no message was applied twice": find_duplicates,
    "no other message was applied": find_unexpected_messages,
    "every key is in order": find_order_violations,
}


def find_violations(
    orders: Sequence[str],
    effects: Mapping[str, Sequence[str]],
    required_orders: Mapping[str, Callable[[str], bool]],
) -> dict[str, list[str]]:
    """`effects` has the orders that each receiver applied, in the order in which it did.

    A receiver in `required_orders` subscribed for a part of the run, and may lack other orders.
    """

    def list_expected(receiver: str) -> list[str]:
        is_required, applied = required_orders.get(receiver), set(effects[receiver])
        return [
            order
            for order in filter_routed_orders(receiver, orders)
            if not is_required or is_required(order) or order in applied
        ]

    return {
        title: [
            f"{name}: {violation}"
            for name, applied_orders in effects.items()
            for violation in check(list_expected(name), applied_orders)
        ]
        for title, check in PROPERTIES.items()
    }
