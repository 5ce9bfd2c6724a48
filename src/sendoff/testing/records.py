"""The decoded jobs and messages that a Sandbox returns."""

from datetime import UTC, datetime
from typing import Any

from msgspec import Struct, json

from sendoff.core.annotations import AnnotationResolver
from sendoff.core.body import load_body
from sendoff.core.codec import Codec
from sendoff.core.job import JobRecord
from sendoff.core.message import decode_message
from sendoff.core.value_codec import ValueCodec


class Enqueued(Struct):
    """An enqueued job. `arguments` maps parameter names to the values that the handler receives."""

    id: int
    task: str
    arguments: dict[str, Any]
    queue: str
    priority: int
    order_key: str | None
    due_at: datetime
    headers: dict[str, Any]
    partition_key: str | None = None
    debounce_key: str | None = None


class Published(Struct):
    """A published message, with its decoded `body`."""

    id: int
    exchange: str
    routing_key: str
    body: Any
    order_key: str | None
    headers: dict[str, Any]
    partition_key: str | None = None


def decode_enqueued(job: JobRecord, codec: Codec | None) -> Enqueued:
    """Decode `job` with its task's `codec`, or as plain JSON if the task is unknown."""
    arguments = codec.decode_arguments(job.payload) if codec else json.decode(job.payload)
    due_at, headers = datetime.fromtimestamp(job.due_at, UTC), json.decode(job.headers or "{}")
    return Enqueued(
        job.id,
        job.task,
        arguments,
        job.queue,
        job.priority,
        job.order_key,
        due_at,
        headers,
        job.partition_key,
        job.debounce_key,
    )


def decode_published(job: JobRecord, body_type: object) -> Published:
    """Decode the message in `job`, with its body as `body_type`."""
    message = decode_message(job.payload)
    codec = ValueCodec(body_type, AnnotationResolver(), is_lenient=True)
    body = load_body(codec, message.body, message.content, message.hints)
    return Published(
        job.id,
        message.exchange,
        message.key,
        body,
        message.order_key,
        message.headers,
        message.partition_key,
    )
