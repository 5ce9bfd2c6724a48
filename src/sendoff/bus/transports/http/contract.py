"""The limits and JSON bodies of the hub's API. The docstrings appear in its OpenAPI document."""

from typing import Literal

from msgspec import Raw, Struct

type EventStatus = Literal["accepted", "duplicate", "unroutable"]

MAX_BATCH_EVENTS = 1000
MAX_DATA_BYTES = 1024 * 1024
MAX_ATTRIBUTES_BYTES = 64 * 1024
MAX_REQUEST_BYTES = 8 * 1024 * 1024
BATCH_MEDIA_TYPE = "application/cloudevents-batch+json"
PROBLEM_MEDIA_TYPE = "application/problem+json"
# A header and not a query parameter, because a 0.1 hub refuses unknown parameters.
MAX_ATTEMPTS_HEADER = "sendoff-max-attempts"
# Seconds after its upload for which a file may be attached to an event.
MAX_ATTACHMENT_AGE = 6 * 3600.0


class EventResult(Struct, gc=False, omit_defaults=True):
    """The result for one event. A duplicate has a `detail` if its data differs from the first."""

    id: str
    status: EventStatus
    detail: str | None = None


class PublishResponse(Struct):
    """One result for each published event, in order."""

    results: list[EventResult]


class Delivery(Struct):
    """The first events of the caller's queue. `receipt` is null if there are none."""

    receipt: str | None
    events: list[Raw]


class Acknowledgement(Struct):
    """Deletes a batch. With `count`, deletes that many events and returns the rest to the queue."""

    receipt: str | None
    count: int | None = None


class Return(Struct):
    """Returns a batch to the queue, where it stays invisible for `delay` seconds."""

    receipt: str | None
    delay: int = 0


class CallerProfile(Struct):
    """The calling system and its limits."""

    name: str
    company: str
    rate: str | None
    backlog: int | None
    attachment_bytes: int


class QueueState(Struct):
    """Whether the caller's queue has an unacknowledged event."""

    waiting: bool


class TraceRequest(Struct, forbid_unknown_fields=True):
    """Selects the caller's undelivered events that have `key`, and its events that have `ids`."""

    key: str
    ids: list[str] = []


class PendingDelivery(Struct):
    """A delivery that is not acknowledged. `receiver` is null if the hub has yet to choose it."""

    receiver: str | None
    status: Literal["waiting", "dead"]
    attempts: int
    accepted_at: float


class EventTrace(Struct):
    """An event that the hub has accepted, with its unacknowledged deliveries."""

    id: str
    source: str
    pending: list[PendingDelivery]


class TraceResponse(Struct):
    """The caller's events. Some may be missing if `partial`, or on the broker if `has_broker`."""

    events: list[EventTrace]
    partial: bool
    has_broker: bool


class Problem(Struct, omit_defaults=True):
    """An error. `position` is the invalid event's index, and `room` how many events fit now."""

    status: int
    title: str
    detail: str
    position: int | None = None
    room: int | None = None
    results: list[EventResult] | None = None
