"""The queue, task and attribute names under which a hub stores and forwards events."""

from sendoff.core.message import get_bus_outbox

# The hub's name as a sender on the broker. No system can have it.
HUB = "_hub"
BROKER_OUTBOX = get_bus_outbox(HUB)
# Followed by the receiver's name.
RECEIVER_QUEUE_PREFIX = "sendoff:hub:"
# Events that reached no receiver's queue.
HUB_DEAD_LETTERS = "sendoff:hub-dead-letters"
# The store serializes the inserts of one scope. With one scope for all of the hub's processes, no
# published event can commit ahead of one that has already been delivered.
HUB_DEDUP_SCOPE = "sendoff:hub"
# The task of a dead letter whose source is unknown, or has no route.
NO_HUB_ROUTE = "sendoff:no-hub-route"
# Followed by a hash of an AMQP receiver's name, it is an attribute of each event forwarded to it.
RECEIVER_ATTRIBUTE_PREFIX = "hubto"
