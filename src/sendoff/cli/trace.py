"""`sendoff trace`: shows where a message, or each message of a document, is."""

import sys
from datetime import UTC, datetime
from typing import Annotated

from cyclopts import Parameter

from sendoff.cli.connection import open_existing_store
from sendoff.cli.loading import load_app, require_durable
from sendoff.cli.options import AsJson
from sendoff.cli.output import Preview, print_json, print_note, print_table
from sendoff.core.message_trace import MessageTrace, TraceEntry
from sendoff.core.text import escape_control_characters
from sendoff.errors import BusError, ConfigurationError
from sendoff.monitoring.message_trace import trace_message

HEADINGS = ("MESSAGE", "SIDE", "STATUS", "RECEIVER", "JOB", "STORED", "FINISHED", "DETAIL")


def show_trace(
    id_or_key: str,
    /,
    *,
    url: list[str] | None = None,
    app: Annotated[str | None, Parameter(name="--app")] = None,
    as_json: AsJson = False,
) -> None:
    """Show where a message is, or each message of an order key or a subject.

    Parameters
    ----------
    url
        The store. Repeat it to combine the stores of a sender, a hub and receivers.
    app
        An App, as MODULE:APP. Use its store, and ask its hub about the messages that it has sent.
    """
    if app and url:
        raise ConfigurationError("an App has its own store: pass --app or --url, not both")
    if app:
        trace = _trace_app(app, id_or_key)
    else:
        urls = dict.fromkeys(url) if url else [None]
        trace = trace_message([*map(open_existing_store, urls)], id_or_key)
    if as_json:
        print_json(
            {
                "entries": list(trace),
                "is_partial": trace.is_partial,
                "omits_delivered_events": trace.omits_delivered_events,
            }
        )
    elif trace:
        print_table(HEADINGS, map(_build_row, trace))
    else:
        text = f'Found no message with the id, key or subject "{id_or_key}".'
        print(escape_control_characters(text))
    for note in trace.list_notes():
        print_note(note)
    if not trace:
        sys.exit(1)


def _trace_app(target: str, id_or_key: str) -> MessageTrace:
    require_durable(app := load_app(target))
    try:
        return app.trace_message(id_or_key, ask_hub=True)
    except (BusError, ConfigurationError) as error:
        # This raises again if the error is not about the hub or its token.
        trace = app.trace_message(id_or_key)
        print_note(escape_control_characters(f"the hub is not shown: {error}"))
        return trace


def _build_row(entry: TraceEntry) -> list[object]:
    route = " ".join(filter(None, (entry.exchange, entry.routing_key)))
    return [
        entry.message_id or "-",
        entry.side,
        entry.status,
        entry.receiver or "-",
        str(entry.job_id or "-"),
        _format_time(entry.stored_at),
        _format_time(entry.finished_at),
        Preview(entry.error or route),
    ]


def _format_time(timestamp: float | None) -> str:
    if timestamp is None:
        return "-"
    return f"{datetime.fromtimestamp(timestamp, UTC):%Y-%m-%dT%H:%M:%S.%f}"[:-3] + "Z"
