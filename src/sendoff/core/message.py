"""A stored message, and the queue and task names that it is stored under.

Those names begin with "sendoff:". Each such queue is a FIFO that no handler consumes.
"""

from collections.abc import Collection
from typing import Literal

from msgspec import DecodeError, Raw, Struct, json
from msgspec.structs import replace

from sendoff.core.attachment_reference import AttachmentReferences
from sendoff.core.body import Content
from sendoff.core.job import JobRecord
from sendoff.core.routing import CONSUMED_QUEUE_PREFIX, Binding, ExchangeType, Header
from sendoff.core.validation import RESERVED_PREFIX

type DeliveryStatus = Literal["waiting", "sent", "unroutable", "received", "applied", "dead"]

OUTBOX = "sendoff:outbox"
# The router serves these queues as well as OUTBOX. Their names are stored, so they cannot change.
OVERFLOW_PREFIX = "sendoff:siding:"
KEYED_OVERFLOW_PREFIX = f"{OVERFLOW_PREFIX}keyed:"
UNROUTABLE_TASK = "sendoff:unroutable"
# The tasks of dead letters that reuse an id, and of those that the bus cannot carry.
ID_CONFLICT_TASK = "sendoff:id-conflict"
UNSENDABLE_TASK = "sendoff:unsendable"
WHOLE_QUEUE_KEY = ""
# How long a message stays visible once it is sent or applied, and the largest body kept that long.
MESSAGE_RETENTION = 3600.0
MAX_RETAINED_BODY_BYTES = 1024


def get_bus_outbox(system: str) -> str:
    """Return the queue of the messages that `system` has yet to send to the bus."""
    return f"{OUTBOX}:{system}"


def get_overflow_queue(queue: str) -> str:
    """Return the queue in which deliveries wait while `queue` is full."""
    return f"{OVERFLOW_PREFIX}for:{queue}"


def get_inbox_dead_letter_queue(system: str) -> str:
    """Return the queue of the messages that `system` received and could not deliver."""
    return f"{OVERFLOW_PREFIX}inbox:{system}"


def get_publish_task(exchange: str) -> str:
    """Return the task name of an undelivered message of `exchange`."""
    return f"{RESERVED_PREFIX}publish:{exchange}"


def get_exchange_order_key(exchange: str) -> str:
    """Return the order key that all messages of an ordered `exchange` share."""
    return f"exchange:{exchange}"


class Destination(Struct, frozen=True, omit_defaults=True, cache_hash=True):
    """The task and the queue to which a subscriber's deliveries go."""

    task: str
    queue: str
    priority: int = 0
    ordered: bool = False
    # Its keyed deliveries keep their order among those of this group. Release 0.1 stored none.
    order_group: str | None = None
    # Whether the subscriber names no queue, so that its group spans its App's default queues.
    has_default_queue: bool = False
    # `RoutingTable` sets these: the subscriber's App, whether another App's subscriber uses
    # `queue`, and whether `queue` is the only one in `order_group`.
    app: str | None = None
    has_shared_queue: bool = False
    has_sole_queue: bool = False

    def get_order_key(self, message: Message) -> str | None:
        """Return the order key of the delivery of `message`."""
        return get_exchange_order_key(message.origin) if self.ordered else message.order_key

    def select_overflow_queue(self, message: Message, occupied_queues: Collection[str] = ()) -> str:
        """Return the queue in which the delivery of `message` waits while `queue` is full.

        The keyed deliveries of a group share one overflow queue, so that none overtakes another. A
        group with one queue needs it only while it is among `occupied_queues`.
        """
        if self.has_default_queue and self.get_order_key(message):
            keyed_queue = f"{KEYED_OVERFLOW_PREFIX}{self.order_group}"
            if not self.has_sole_queue or keyed_queue in occupied_queues:
                return keyed_queue
        return get_overflow_queue(self.queue)


class Subscription(Struct, omit_defaults=True):
    """A binding of one system, and the destination of the messages that match it."""

    system: str
    binding: Binding
    destination: Destination
    # The module that creates the App, which identifies an App that has no name.
    module: str | None = None

    @property
    def key(self) -> str:
        """The key of this subscription's metadata entry."""
        return json.encode(
            [self.system, self.destination.task, self.binding], order="sorted"
        ).decode()


class Message(
    Struct,
    omit_defaults=True,
    tag_field="$",
    tag="message",
    gc=False,
    # Stored payloads have this key.
    rename={"decode_error": "flaw"},
):
    """The payload of a published message and of its deliveries. Times are Unix timestamps."""

    exchange: str
    key: str
    body: Raw
    order_key: str | None = None
    priority: int | None = None
    headers: dict[str, Header] = {}
    attachments: AttachmentReferences = {}
    droppable: bool = False
    # W3C trace context: traceparent, and perhaps tracestate.
    trace: dict[str, str] = {}
    # None if the body is plain JSON, and in every message that release 0.1 stored.
    content: Content | None = None
    # What the JSON of a published value does not express, as JSON text.
    hints: str | None = None
    # The CloudEvents attributes that have no field here, such as subject.
    attributes: dict[str, Header] = {}
    # For the bus. The id is made from the nonce and from the message's row in the outbox.
    type: ExchangeType | None = None
    nonce: str | None = None
    source: str | None = None
    id: str | None = None
    time: float | None = None
    expires_at: float | None = None
    # In an overflow or dead-letter queue: its one subscriber, its system, or why it is invalid.
    destination: Destination | None = None
    receiver: str | None = None
    decode_error: str | None = None
    # The attachments that could not be downloaded from the hub: their names and their paths there.
    missing_attachments: dict[str, str] = {}
    partition_key: str | None = None
    # Whether the sender creates a missing exchange on the broker.
    declares_exchange: bool = True
    # The queue on the broker from which `App.consume` received it.
    consumed_queue: str | None = None

    @property
    def origin(self) -> str:
        """The name that a binding must have as its `exchange` to select this message."""
        return CONSUMED_QUEUE_PREFIX + self.consumed_queue if self.consumed_queue else self.exchange

    def to_payload(self) -> str:
        """Return the JSON text to store."""
        return _encode(self).decode()

    def get_bus_id(self, job_id: int, created_at: float) -> str | None:
        """Return the CloudEvents id of the message that is stored as `job_id`, if it has one."""
        # A schedule repeats its nonce, and a restored backup repeats job ids.
        return self.id or (self.nonce and f"{int(created_at)}-{job_id}-{self.nonce}")


_encode = json.Encoder().encode
decode_message = json.Decoder(Message).decode


def is_message(payload: str) -> bool:
    """Return whether a job's `payload` is a `Message`."""
    # No handler's parameter can be named $.
    return payload.startswith('{"$":"message"')


def strip_large_body(payload: str) -> str | None:
    """Return `payload` without its body, or None if the body is small enough to retain."""
    if len(payload) <= MAX_RETAINED_BODY_BYTES:
        return None
    message = decode_message(payload)
    original = message.content.original if message.content else None
    if max(len(message.body), len(original or b"")) <= MAX_RETAINED_BODY_BYTES:
        return None
    return replace(message, body=Raw(b"null"), content=None, hints=None).to_payload()


def get_delivery_status(queue: str, task: str, state: str) -> DeliveryStatus:
    """Return the status of a message or a delivery, given its job's attributes."""
    if state == "dead":
        return "unroutable" if task == UNROUTABLE_TASK else "dead"
    if queue.startswith(RESERVED_PREFIX):
        return "sent" if state == "done" else "waiting"
    return "applied" if state == "done" else "received"


class MessageRecord(Struct):
    """The message attributes that job listings show."""

    exchange: str
    routing_key: str
    # `sendoff jobs --json` prints this key.
    passage: DeliveryStatus
    source: str | None
    id: str | None


def build_message_record(job: JobRecord) -> MessageRecord | None:
    """Return the message attributes of `job`, or None if it is not a message or a delivery."""
    if not is_message(job.payload):
        return None
    try:
        message = decode_message(job.payload)
    except DecodeError:  # Arguments that were stored unchecked may only look like one.
        return None
    status = get_delivery_status(job.queue, job.task, job.state)
    message_id = message.get_bus_id(job.id, job.created_at)
    return MessageRecord(message.exchange, message.key, status, message.source, message_id)
