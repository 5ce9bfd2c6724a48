"""Generates the OpenAPI 3.1 document from the API's route handlers and msgspec structs.

Litestar's generator describes only the inputs that Litestar parses, and the handlers parse their
own to enforce size and time limits. So a handler declares its inputs in two options: `body`, a
struct or an OpenAPI content object, and `inputs`, its parameters.
"""

import re
from http import HTTPStatus
from inspect import getdoc
from typing import Any, get_origin, get_type_hints

from litestar import Litestar
from litestar.handlers import HTTPRouteHandler
from litestar.response import Stream
from litestar.routes import HTTPRoute
from msgspec import Struct, json

from sendoff.bus.transports.http import contract
from sendoff.core.attachment_reference import AttachmentReference, AttachmentReferences
from sendoff.hub.auth import PUBLIC_PATHS
from sendoff.hub.parameters import ApiParameter

type JsonObject = dict[str, Any]

JSON_MEDIA_TYPE = "application/json"
BINARY_MEDIA_TYPE = "application/octet-stream"

_SCHEMA_PREFIX = "#/components/schemas/"
# Generated clients use the schemas' names as class names, so those names are part of the API.
_SCHEMA_NAMES = {
    contract.PublishResponse.__name__: "Published",
    contract.EventResult.__name__: "Result",
    contract.CallerProfile.__name__: "Profile",
    AttachmentReference.__name__: "Reference",
}
_EVENT_ATTRIBUTES = {
    "specversion": 'Always "1.0".',
    "id": "Identifies the event within its source, for deduplication.",
    "source": "The caller's name, which is the default, or that name, a slash and a path.",
    "type": "The type of event. It is the routing key, unless routingkey is given.",
    "exchange": "The exchange whose routes are matched. Defaults to the query parameter.",
    "routingkey": "The key that direct and topic routes match.",
    "headers": "A flat JSON object as text, which headers routes match.",
    "partitionkey": "A Sendoff receiver handles the events of one key sequentially.",
    "sendoffpartition": "A Sendoff receiver serves the events of different values round-robin.",
    "attachments": "A JSON object as text, from names to upload responses.",
    "time": "The time of the occurrence, with a time zone.",
    "subject": "The subject of the event within its source. Not empty.",
    "datacontenttype": "The media type of the data.",
    "data_base64": "The data as base64, if it is not in data.",
}
# An event has no struct, because it may have any other attribute.
_EVENT_SCHEMA = {
    "description": "A CloudEvent. Other attributes reach the receivers unchanged.",
    "type": "object",
    "required": ["id", "type"],
    "properties": {
        **{
            name: {"type": "string", "description": text}
            for name, text in _EVENT_ATTRIBUTES.items()
        },
        "data": {},
    },
    "examples": [{"id": "1", "exchange": "orders", "type": "order.created", "data": {"n": 1}}],
}
_EVENT = {"$ref": f"{_SCHEMA_PREFIX}Event"}
_EVENT_BATCH = {"type": "array", "items": _EVENT, "maxItems": contract.MAX_BATCH_EVENTS}

EVENT_CONTENT = {
    "application/cloudevents+json": {"schema": _EVENT},
    contract.BATCH_MEDIA_TYPE: {"schema": _EVENT_BATCH},
    JSON_MEDIA_TYPE: {"schema": {"anyOf": [_EVENT, _EVENT_BATCH]}},
}
_FILE = {"type": "string", "format": "binary"}
BINARY_CONTENT = {BINARY_MEDIA_TYPE: {"schema": _FILE}}
_FORM = {"type": "object", "properties": {"file": {"type": "array", "items": _FILE}}}
FORM_CONTENT = {"multipart/form-data": {"schema": _FORM}}


def build_document(app: Litestar) -> JsonObject:
    """Return the OpenAPI document for the routes of `app`, without its `servers`."""
    paths: dict[str, JsonObject] = {}
    structs: list[type[Struct]] = []
    for route in app.routes:
        assert isinstance(route, HTTPRoute)
        for method, (handler, _) in route.route_handler_map.items():
            if method != "OPTIONS":
                operation = _describe_operation(handler, structs)
                if route.path in PUBLIC_PATHS:
                    operation["security"] = []
                paths.setdefault(route.path_format, {})[method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "Sendoff hub", "version": "1"},
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "schemas": _build_schemas(structs),
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def list_methods(document: JsonObject, path: str) -> list[str]:
    """Return the HTTP methods that `document` defines for the request path `path`."""
    return [
        method.upper()
        for template, operations in document["paths"].items()
        if re.fullmatch(re.sub(r"{\w+}", "[^/]+", template), path)
        for method in operations
    ]


def _describe_operation(handler: HTTPRouteHandler, structs: list[type[Struct]]) -> JsonObject:
    """Return the operation of `handler`, and append the structs that it refers to to `structs`."""

    def describe_content(body_type: Any, media_type: str = JSON_MEDIA_TYPE) -> JsonObject:
        if isinstance(body_type, dict):
            return body_type
        if body_type is Stream:
            return BINARY_CONTENT
        if body_type is AttachmentReferences:
            values = describe_content(AttachmentReference)[media_type]["schema"]
            return {media_type: {"schema": {"type": "object", "additionalProperties": values}}}
        if get_origin(body_type) is dict:
            return {media_type: {"schema": {"type": "object"}}}
        structs.append(body_type)
        name = _SCHEMA_NAMES.get(body_type.__name__, body_type.__name__)
        return {media_type: {"schema": {"$ref": _SCHEMA_PREFIX + name}}}

    success: JsonObject = {"description": HTTPStatus(handler.status_code).phrase}
    if handler.status_code != HTTPStatus.NO_CONTENT:
        success["content"] = describe_content(get_type_hints(handler.fn)["return"])
    error = {
        "description": "The request failed.",
        "content": describe_content(contract.Problem, contract.PROBLEM_MEDIA_TYPE),
    }
    retry_after = {"description": "Seconds to wait.", "schema": {"type": "integer"}}
    retryable_error = error | {"headers": {"Retry-After": retry_after}}
    operation: JsonObject = {
        "operationId": handler.operation_id,
        "summary": getdoc(handler.fn),
        "parameters": [*map(_describe_parameter, handler.opt.get("inputs", ()))],
        "responses": {
            str(handler.status_code): success,
            "429": retryable_error,
            "4XX": error,
            "503": retryable_error,
        },
    }
    if body := handler.opt.get("body"):
        operation["requestBody"] = {"required": True, "content": describe_content(body)}
    return operation


def _describe_parameter(parameter: ApiParameter) -> JsonObject:
    return {
        "name": parameter.name,
        "in": parameter.location,
        "description": parameter.description,
        "required": parameter.location == "path",
        "schema": parameter.schema,
    }


def _build_schemas(structs: list[type[Struct]]) -> JsonObject:
    _, components = json.schema_components(structs, ref_template=_SCHEMA_PREFIX + "{name}")
    text = json.encode(components).decode()
    for struct_name, schema_name in _SCHEMA_NAMES.items():
        text = re.sub(rf"\b{struct_name}\b", schema_name, text)
    schemas: JsonObject = json.decode(text)
    schemas["Delivery"]["properties"]["events"]["items"] = _EVENT
    return schemas | {"Event": _EVENT_SCHEMA}
