"""Counts a store's messages by delivery status, for `app.messages()` and `sendoff status`."""

from collections import Counter

from msgspec import Struct

from sendoff.bus.deduplication import count_duplicates
from sendoff.bus.health import BusHealth, read_health
from sendoff.bus.subscriptions import SubscriptionSet
from sendoff.core.message import get_delivery_status
from sendoff.core.stats import StoreStats
from sendoff.core.validation import RESERVED_PREFIX
from sendoff.stores.roles import MetadataStore


class MessageStatus(Struct):
    """Message counts by delivery status. Each delivery counts as received, applied or dead."""

    waiting: int = 0
    sent: int = 0
    unroutable: int = 0
    received: int = 0
    applied: int = 0
    dead: int = 0
    # Messages discarded as duplicates since the store was created.
    duplicates: int = 0
    links: list[BusHealth] = []
    # Whether there were too many to count them all.
    estimated: bool = False


def get_message_status(store: MetadataStore, stats: StoreStats) -> MessageStatus:
    """Return the message counts in `stats`, with the state of each connection to the bus."""
    subscribers = {
        subscription.destination.task for subscription in SubscriptionSet(store).subscriptions
    }
    totals: Counter[str] = Counter()
    estimated = False
    for count in stats.counts:
        if count.queue.startswith(RESERVED_PREFIX) or count.task in subscribers:
            totals[get_delivery_status(count.queue, count.task, count.state)] += count.job_count
            estimated |= count.estimated or count.apportioned
    return MessageStatus(
        **totals, duplicates=count_duplicates(store), links=read_health(store), estimated=estimated
    )
