"""OpenTelemetry spans that connect an enqueue to the job's attempts.

Spans are created only if the application has imported OpenTelemetry and given it a tracer provider.
"""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from msgspec import Struct, json
from msgspec.structs import replace

from sendoff.core.claim import ClaimedJob
from sendoff.core.job import InsertBatch, InsertResult
from sendoff.core.message import decode_message, is_message
from sendoff.core.retry import Snooze
from sendoff.core.text import format_exception, get_first_line
from sendoff.runtime.operations import Operation
from sendoff.worker.attempt import current_attempt

if TYPE_CHECKING:
    from opentelemetry.context import Context
    from opentelemetry.trace import Span, Tracer


class _TraceCarrier(Struct):
    """Decodes only the `trace` field, which holds the propagated trace context."""

    trace: dict[str, str] = {}


def get_active_tracer() -> Tracer | None:
    """Return a tracer, or None unless the application has set a tracer provider."""
    if (trace := sys.modules.get("opentelemetry.trace")) is None:
        return None
    provider = trace.get_tracer_provider()
    if isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider):
        return None
    tracer: Tracer = provider.get_tracer("sendoff")
    return tracer


def trace_send(
    tracer: Tracer,
    name: str,
    batches: list[InsertBatch],
    submit: Callable[[], Operation[list[InsertResult]]],
) -> Operation[list[InsertResult]]:
    """Run `submit` in a producer span, whose context is stored with each job in `batches`."""
    from opentelemetry.trace import SpanKind, set_span_in_context

    job_count = sum(len(batch.payloads) for batch in batches)
    destinations = {
        _get_destination(batch.payloads[0], batch.attributes.queue) for batch in batches
    }
    attributes = _build_attributes("send", destinations, job_count)
    with (
        tracer.start_span(f"send {name}", kind=SpanKind.PRODUCER, attributes=attributes) as span,
        _record_error_type(span),
    ):
        carrier: dict[str, str] = {}
        _create_propagator().inject(carrier, set_span_in_context(span))
        for batch in batches:
            _inject_context(batch, carrier)
        results = yield from submit()
        payload, result = batches[0].payloads[0], results[0]
        # The id of a duplicate message is not the stored message's.
        if job_count == 1 and result.ids and not (result.duplicate and is_message(payload)):
            span.set_attribute("messaging.message.id", _get_message_id(payload, result.ids[0]))
        return results


@contextmanager
def trace_processing(tracer: Tracer) -> Iterator[None]:
    """Run the current attempt in a consumer span.

    A job's span is a child of its enqueue span. A batch's span only links to the enqueue spans.
    """
    from opentelemetry.context import Context
    from opentelemetry.trace import Link, SpanKind, get_current_span

    attempt = current_attempt.get()
    job, queue = attempt.job, attempt.claim.queue
    parent_contexts = [_extract_context(member.job) for member in attempt.all_attempts]
    id_attributes = [
        {"messaging.message.id": _get_message_id(member.job.payload, member.job.id)}
        for member in attempt.all_attempts
    ]
    span_contexts = [get_current_span(context).get_span_context() for context in parent_contexts]
    links = [
        Link(*pair) for pair in zip(span_contexts, id_attributes, strict=True) if pair[0].is_valid
    ]
    attributes = _build_attributes(
        "process", {_get_destination(job.payload, queue)}, len(parent_contexts)
    )
    attributes["sendoff.attempt"] = job.attempts + 1
    if not attempt.batch_members:
        attributes |= id_attributes[0]
    if is_message(job.payload):
        attributes["messaging.destination.subscription.name"] = queue
    parent = Context() if attempt.batch_members else parent_contexts[0]
    secrets = attempt.list_secrets()
    with (
        tracer.start_as_current_span(
            f"process {job.task}",
            parent,
            SpanKind.CONSUMER,
            attributes,
            links,
            record_exception=not secrets,
            set_status_on_exception=not secrets,
        ) as span,
        _record_error_type(span, secrets),
    ):
        yield


@contextmanager
def trace_step(tracer: Tracer, name: str, attempt: int) -> Iterator[None]:
    """Run one attempt of a workflow's step in a span."""
    attributes = {"sendoff.attempt": attempt}
    with (
        tracer.start_as_current_span(f"step {name}", attributes=attributes) as span,
        _record_error_type(span),
    ):
        yield


@contextmanager
def _record_error_type(span: Span, secrets: Sequence[str] = ()) -> Iterator[None]:
    """Record the type of an exception in `span`, and with `secrets`, its masked text too."""
    from opentelemetry.trace import StatusCode

    try:
        yield
    except Snooze:
        span.set_status(StatusCode.OK)  # This status is final, and a snooze is not a failure.
        raise
    except (Exception, SystemExit) as error:
        error_class = type(error)
        path = f"{error_class.__module__}.{error_class.__qualname__}"
        span.set_attribute("error.type", path.removeprefix("builtins."))
        span.set_status(StatusCode.ERROR)
        if secrets:
            text = format_exception(error, secrets)
            masked = {"exception.message": get_first_line(text), "exception.stacktrace": text}
            span.record_exception(error, masked)
        raise


def _get_destination(payload: str, queue: str) -> str:
    """Return a message's exchange, or a job's queue."""
    return decode_message(payload).exchange if is_message(payload) else queue


def _get_message_id(payload: str, job_id: int) -> str:
    return (decode_message(payload).id if is_message(payload) else None) or str(job_id)


def _inject_context(batch: InsertBatch, carrier: dict[str, str]) -> None:
    if is_message(batch.payloads[0]):
        # Each delivery has its own job id, so the message gets its id before the span ends.
        batch.payloads = [
            replace(message, trace=carrier, id=message.id or os.urandom(16).hex()).to_payload()
            for message in map(decode_message, batch.payloads)
        ]
    else:
        context = json.decode(batch.attributes.context or "{}") | {"trace": carrier}
        batch.attributes = replace(batch.attributes, context=json.encode(context).decode())


def _extract_context(job: ClaimedJob) -> Context:
    carrier = json.decode(
        job.payload if is_message(job.payload) else job.context or "{}", type=_TraceCarrier
    )
    context: Context = _create_propagator().extract(carrier.trace)
    return context


def _create_propagator() -> Any:
    # The global propagator also injects baggage, which may contain sensitive data.
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    return TraceContextTextMapPropagator()


def _build_attributes(
    operation: str, destinations: set[str], job_count: int
) -> dict[str, str | int]:
    attributes: dict[str, str | int] = {
        "messaging.system": "sendoff",
        "messaging.operation.type": operation,
        "messaging.operation.name": operation,
    }
    if len(destinations) == 1:
        (attributes["messaging.destination.name"],) = destinations
    if job_count > 1:
        attributes["messaging.batch.message_count"] = job_count
    return attributes
