"""The API's path, query and header parameters, declared once for the handlers and for OpenAPI."""

from typing import Any, Literal, NamedTuple

from litestar import Request

from sendoff.bus.transports.http.contract import MAX_ATTEMPTS_HEADER, MAX_BATCH_EVENTS
from sendoff.core import validation


class QueryParameter(NamedTuple):
    """An optional string in the query."""

    name: str
    description: str
    location: Literal["query"] = "query"

    @property
    def schema(self) -> dict[str, Any]:
        """The JSON Schema of the value."""
        return {"type": "string"}

    def read_value(self, request: Request[Any, Any, Any]) -> str | None:
        """Return the parameter's value in `request`, or None if it is absent."""
        return request.query_params.get(self.name)


class IntegerParameter(NamedTuple):
    """An optional integer in the query or in a header."""

    name: str
    description: str
    minimum: int
    maximum: int
    default: int
    location: Literal["query", "header"] = "query"

    @property
    def schema(self) -> dict[str, Any]:
        """The JSON Schema of the value."""
        bounds = {"minimum": self.minimum, "maximum": self.maximum}
        return {"type": "integer", **bounds, "default": self.default}

    def read_value(self, request: Request[Any, Any, Any]) -> int:
        """Return the parameter's value in `request`, or raise `ConfigurationError`."""
        values = request.query_params if self.location == "query" else request.headers
        text = values.get(self.name, str(self.default))
        is_integer = text.isascii() and text.isdecimal() and len(text) < 10
        return validation.validate_int(
            self.name, int(text) if is_integer else text, self.minimum, self.maximum
        )


class PathParameter(NamedTuple):
    """A segment of an attachment's path. `AttachmentReference` validates the whole path."""

    name: str
    description: str
    schema: dict[str, Any]
    location: Literal["path"] = "path"


type ApiParameter = QueryParameter | IntegerParameter | PathParameter

EXCHANGE = QueryParameter("exchange", "The exchange of events that have no exchange attribute.")
LIMIT = IntegerParameter("limit", "The maximum number of events.", 1, MAX_BATCH_EVENTS, 100)
WAIT = IntegerParameter("wait", "Seconds to wait if no event is available.", 0, 60, 0)
HOLD = IntegerParameter(
    "hold", "Seconds after which an unacknowledged batch is delivered again.", 1, 43_200, 30
)
CONSUMER = QueryParameter("consumer", "A request with the same name receives its batch again.")
MAX_ATTEMPTS = IntegerParameter(
    MAX_ATTEMPTS_HEADER,
    "Deliveries after which an unacknowledged event is dead-lettered. 0 means never.",
    minimum=0,
    maximum=1_000_000,
    default=10,
    location="header",
)
RECEIVE = (LIMIT, WAIT, HOLD, MAX_ATTEMPTS, CONSUMER)

TRACE_KEY = QueryParameter("key", "Required. An event's id, partitionkey or subject.")
TICKET = QueryParameter("ticket", "The ticket in the received event. The sender needs none.")
ATTACHMENT_PATH = (
    PathParameter("system", "The system that uploads the file.", {"type": "string"}),
    PathParameter(
        "directory",
        "A random directory name, shared by the files of one event.",
        {"type": "string", "pattern": "^[0-9a-f]{32}$"},
    ),
    PathParameter(
        "number",
        "The file's index in the directory.",
        {"type": "integer", "minimum": 0, "maximum": 999},
    ),
)
