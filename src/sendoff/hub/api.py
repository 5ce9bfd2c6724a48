"""The hub's HTTP endpoints. Each handler's docstring is its summary in the OpenAPI document."""

import asyncio
import logging
from typing import Any

from litestar import Litestar, Response, get, post, put
from litestar.datastructures import State
from litestar.exceptions import HTTPException
from litestar.response import Stream
from msgspec import json

from sendoff.bus.transports.http import contract
from sendoff.bus.transports.http.contract import (
    MAX_BATCH_EVENTS,
    MAX_REQUEST_BYTES,
    PROBLEM_MEDIA_TYPE,
)
from sendoff.core import validation
from sendoff.core.attachment_reference import BUS_PREFIX, AttachmentReference, AttachmentReferences
from sendoff.errors import ConfigurationError, Error, QueueFull
from sendoff.hub import openapi, parameters
from sendoff.hub.attachments import create_upload_directory
from sendoff.hub.delivery import DeliveryReceipt, ReceiveRequest
from sendoff.hub.errors import HttpError, report_unavailable
from sendoff.hub.events import parse_events
from sendoff.hub.form_upload import FORM_MEDIA_TYPE, save_form_files
from sendoff.hub.proxy import MAX_LONG_POLL_DURATION, prefix_attachment_urls
from sendoff.hub.requests import (
    HubRequest,
    get_content_length,
    get_hub,
    read_body,
    read_receipt_body,
    stream_body,
    wait_for_disconnect,
)
from sendoff.hub.service import Hub

log = logging.getLogger("sendoff")

# A larger body is parsed in a thread, so that it does not block the event loop.
MAX_INLINE_PARSE_BYTES = 16 * 1024
ATTACHMENT_PATH = "/v1/attachments/bus/{system:str}/{directory:str}/{number:str}"


@post(
    "/v1/events",
    status_code=200,
    operation_id="publish",
    body=openapi.EVENT_CONTENT,
    inputs=[parameters.EXCHANGE],
)
async def publish_events(request: HubRequest) -> contract.PublishResponse:
    """Publish one event or a batch. With ce- headers, the body is one event's data."""
    hub, sender = get_hub(request), request.user
    _validate_query_names(request)
    body = await read_body(request, MAX_REQUEST_BYTES, "send fewer events, or use attachments")
    arguments = (request.headers, body, sender.name, parameters.EXCHANGE.read_value(request))
    if len(body) < MAX_INLINE_PARSE_BYTES:
        events = parse_events(*arguments)
    else:
        events = await asyncio.to_thread(parse_events, *arguments)
    await hub.attachments.validate_references(sender, events)
    results = await hub.publisher.publish_events(sender, events)
    hub.counters.published_events.update((sender.name, result.status) for result in results)
    # This is an error status, because a source that checks only the status would lose events.
    if unroutable := [
        event.message
        for event, result in zip(events, results, strict=True)
        if result.status == "unroutable"
    ]:
        raise HttpError(
            422,
            f'no route from system "{sender.name}" matches {unroutable[0].key!r} in exchange '
            f'"{unroutable[0].exchange}", so {len(unroutable)} of {len(events)} could not be '
            "stored: ask the hub's operator for a route",
            results=results,
        )
    return contract.PublishResponse(results)


@post("/v1/queue/receive", status_code=200, operation_id="receive", inputs=parameters.RECEIVE)
async def receive_events(request: HubRequest) -> contract.Delivery:
    """Lease the first events of the caller's queue."""
    _validate_query_names(request)
    poll = ReceiveRequest(
        limit=parameters.LIMIT.read_value(request),
        timeout=min(parameters.WAIT.read_value(request), MAX_LONG_POLL_DURATION),
        lease_duration=parameters.HOLD.read_value(request),
        consumer=parameters.CONSUMER.read_value(request),
        max_attempts=parameters.MAX_ATTEMPTS.read_value(request),
    )
    # Otherwise a batch could be leased to a client that has disconnected.
    disconnect_task = asyncio.create_task(wait_for_disconnect(request))
    disconnect_task.add_done_callback(lambda _: poll.cancel())
    try:
        delivery = await get_hub(request).receive_events(request.auth, request.user.name, poll)
    finally:
        disconnect_task.cancel()
    get_hub(request).counters.delivered_events[request.user.name] += len(delivery.events)
    if prefix := request.scope["state"]["path_prefix"]:
        delivery.events = [prefix_attachment_urls(event, prefix) for event in delivery.events]
    return delivery


@post(
    "/v1/queue/acknowledge",
    status_code=204,
    operation_id="acknowledge",
    body=contract.Acknowledgement,
)
async def acknowledge_batch(request: HubRequest) -> None:
    """Delete a batch."""
    body = await read_receipt_body(request, contract.Acknowledgement)
    count = MAX_BATCH_EVENTS if body.count is None else body.count
    validation.validate_int("count", count, 0, MAX_BATCH_EVENTS)
    if body.receipt is not None:
        receipt = DeliveryReceipt.parse(body.receipt, request.user.name)
        hub = get_hub(request)
        await hub.delivery.release_batch(receipt, acknowledged_count=count)
        hub.counters.acknowledged_events[receipt.system] += min(count, len(receipt.job_ids))


@post("/v1/queue/return", status_code=204, operation_id="return", body=contract.Return)
async def return_batch(request: HubRequest) -> None:
    """Return a batch to the queue."""
    body = await read_receipt_body(request, contract.Return)
    delay = validation.validate_int("delay", body.delay, 0, parameters.HOLD.maximum)
    if body.receipt is not None:
        receipt = DeliveryReceipt.parse(body.receipt, request.user.name)
        await get_hub(request).delivery.release_batch(receipt, delay=delay)


@get("/v1/queue", operation_id="queue")
async def get_queue_state(request: HubRequest) -> contract.QueueState:
    """Check whether the caller's queue has events."""
    return contract.QueueState(await get_hub(request).has_events(request.user.name))


@get("/v1/trace", operation_id="trace", inputs=[parameters.TRACE_KEY])
async def trace_events(request: HubRequest) -> contract.TraceResponse:
    """List the receivers that have yet to acknowledge the caller's events."""
    _validate_query_names(request)
    key = validation.validate_key("key", parameters.TRACE_KEY.read_value(request) or "")
    return await get_hub(request).tracer.trace_events(request.user.name, key)


@post("/v1/trace", status_code=200, operation_id="traceIds", body=contract.TraceRequest)
async def trace_event_ids(request: HubRequest) -> contract.TraceResponse:
    """Like GET, and also list those of the key's event ids that the hub has accepted."""
    text = await read_body(request, MAX_REQUEST_BYTES, "send fewer ids")
    try:
        body = json.decode(text, type=contract.TraceRequest)
    except (ValueError, RecursionError) as error:
        raise HttpError(400, f'send JSON like {{"key": "KEY", "ids": ["ID"]}} ({error})') from None
    validation.validate_int("the number of ids", len(body.ids), 0, MAX_BATCH_EVENTS)
    key = validation.validate_key("key", body.key)
    event_ids = [validation.validate_key("ids", event_id) for event_id in body.ids]
    return await get_hub(request).tracer.trace_events(request.user.name, key, event_ids)


@get("/v1/system", operation_id="system")
async def get_profile(request: HubRequest) -> contract.CallerProfile:
    """Get the caller's name and limits."""
    system, max_bytes = request.user, get_hub(request).attachments.max_bytes
    return contract.CallerProfile(
        system.name, system.company, system.rate, system.backlog, max_bytes
    )


@post("/v1/attachments", status_code=201, operation_id="upload", body=openapi.BINARY_CONTENT)
async def upload_attachment(request: HubRequest) -> AttachmentReference:
    """Upload a file to a new directory."""
    return await _save_attachment(request, f"{create_upload_directory(request.user)}/0")


@post(
    "/v1/attachments/batch", status_code=201, operation_id="uploadBatch", body=openapi.FORM_CONTENT
)
async def upload_attachments(request: HubRequest) -> AttachmentReferences:
    """Upload all files of one event. The response is the event's attachments attribute."""
    return await save_form_files(request)


@put(
    ATTACHMENT_PATH,
    status_code=201,
    operation_id="uploadAt",
    body=openapi.BINARY_CONTENT,
    inputs=parameters.ATTACHMENT_PATH,
)
async def upload_attachment_to_path(request: HubRequest) -> AttachmentReference:
    """Upload a file to a given path."""
    return await _save_attachment(request, _get_attachment_path(request))


@get(
    ATTACHMENT_PATH,
    operation_id="download",
    inputs=[*parameters.ATTACHMENT_PATH, parameters.TICKET],
)
async def download_attachment(request: HubRequest) -> Stream:
    """Download a file."""
    path, ticket = _get_attachment_path(request), parameters.TICKET.read_value(request) or ""
    size, chunks = await get_hub(request).attachments.open_file(request.user, path, ticket)
    headers = {"content-length": str(size), "content-disposition": "attachment"}
    return Stream(chunks, headers=headers, media_type=openapi.BINARY_MEDIA_TYPE)


@get("/health/live", operation_id="live")
async def check_liveness() -> dict[str, str]:
    """Check that the process responds."""
    return {"status": "ok"}


async def check_readiness(request: HubRequest) -> dict[str, str]:
    """Check that the store responds."""
    await get_hub(request).database.fetch_registry()
    return {"status": "ok"}


@get("/openapi.json", operation_id="openapi")
async def get_openapi_document(request: HubRequest) -> dict[str, Any]:
    """Get this document."""
    servers = [{"url": request.scope["state"]["path_prefix"] or "/"}]
    return {**request.app.state.openapi_document, "servers": servers}


def build_app(hub: Hub) -> Litestar:
    """Return the API of `hub`, which must be wrapped in `AuthMiddleware`."""
    app = Litestar(
        [
            *(publish_events, receive_events, acknowledge_batch, return_batch, get_queue_state),
            *(upload_attachment, upload_attachment_to_path, download_attachment, get_profile),
            *(upload_attachments, trace_events, trace_event_ids),
            get("/health", operation_id="health")(check_readiness),
            get("/health/ready", operation_id="ready")(check_readiness),
            *(check_liveness, get_openapi_document),
        ],
        state=State({"hub": hub}),
        exception_handlers={Exception: _build_error_response},
        logging_config=None,
        openapi_config=None,
    )
    app.state.openapi_document = openapi.build_document(app)
    return app


def _validate_query_names(request: HubRequest) -> None:
    inputs = request.route_handler.opt["inputs"]
    names = [parameter.name for parameter in inputs if parameter.location == "query"]
    validation.validate_option_names(request.query_params, names)


async def _save_attachment(request: HubRequest, path: str) -> AttachmentReference:
    attachments = get_hub(request).attachments
    if request.headers.get("content-type", "").lower().startswith(FORM_MEDIA_TYPE):
        raise HttpError(
            415,
            "send the file itself as the body, and not a form: with curl, use -T. "
            "Send a form to /v1/attachments/batch",
        )
    chunks = stream_body(request, attachments.max_bytes, "split the file")
    # `stream_body` refuses a larger file, with the limit that it exceeds.
    size = get_content_length(request)
    expected_size = size if size <= attachments.max_bytes else 0
    return await attachments.save_file(request.user, path, chunks, expected_size)


def _get_attachment_path(request: HubRequest) -> str:
    return "{}/{system}/{directory}/{number}".format(BUS_PREFIX, **request.path_params)


def _build_error_response(request: HubRequest, error: Exception) -> Response[bytes]:
    match error:
        case HttpError():
            problem = error
        case ConfigurationError():
            problem = HttpError(400, str(error))
        case QueueFull():
            retry_after = int(error.retry_after)
            problem = HttpError(429, "a queue on the hub is full", retry_after=retry_after)
        case Error():
            problem = report_unavailable(error)
        case HTTPException() if error.status_code < 500:
            problem = HttpError(error.status_code, f"{error.detail}: see /openapi.json")
            if error.status_code == 405:
                document, path = request.app.state.openapi_document, request.scope["path"]
                methods = ", ".join(openapi.list_methods(document, path))
                problem = HttpError(405, f"this path accepts only {methods}: see /openapi.json")
                problem.headers["allow"] = methods
        case _:
            log.error("Unhandled exception in a hub request", exc_info=error)
            problem = HttpError(500, "internal error: the hub's log has the traceback")
    return Response(
        problem.body,
        status_code=problem.status,
        headers=problem.headers,
        media_type=PROBLEM_MEDIA_TYPE,
    )
