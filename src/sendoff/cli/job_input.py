"""Parses and validates the JSON input of `sendoff enqueue`."""

import re
from difflib import get_close_matches
from functools import cache
from typing import Any
from unicodedata import normalize

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from sendoff.app.app import App
from sendoff.app.client import Client, get_state
from sendoff.app.definition import DEFAULT_QUEUE
from sendoff.app.producer import MAX_COMMIT_BYTES, check_commit_size
from sendoff.core import validation
from sendoff.core.codec import validate_untyped_payload
from sendoff.core.debounce import validate_debounce
from sendoff.core.job import DEFAULT_IDEMPOTENCY_WINDOW, InsertBatch, JobAttributes
from sendoff.core.options import JOB_OPTIONS, AttributeChanges, build_attribute_changes
from sendoff.errors import ConfigurationError, InvalidJob

STDIN_DESCRIPTOR = 0
EXCERPT_BYTES = 24
EXAMPLE_LINE = '{"task": "shop.confirm", "arguments": {"user": 7}}'


# One line of JSON Lines input: a task, its arguments and any job options.
JobLine: Any = msgspec.defstruct(
    "JobLine",
    [
        ("task", str | None, None),
        ("arguments", Raw, Raw(b"{}")),
        *((name, option.json_type | None, None) for name, option in JOB_OPTIONS.items()),
    ],
    forbid_unknown_fields=True,
)


class JobInputParser:
    """Builds `batches` from JSON input, and `notes` on names that may be misspelled.

    `flags` has the default job options.
    """

    def __init__(self, client: Client, task: str | None, flags: object) -> None:
        self.batches: list[InsertBatch] = []
        self.notes: list[str] = []
        self._client = client
        self._task = task
        self._changes = _build_changes(flags)
        self._total_bytes = 0
        self._choose_queue = cache(self._find_queue)
        self._list_queue_names = cache(lambda: [queue.name for queue in client.status()])

    def add_job(self, text: str) -> None:
        """Validate one JSON object and append its job to `batches`."""
        line = self._parse_line(text.encode(errors="surrogateescape"))
        task = validation.validate_name("task", line.task)
        changes = self._changes | _build_changes(line)
        if isinstance(self._client, App):
            definitions = {
                name: definition
                for definition in get_state(self._client).registry.definitions.values()
                for name in (definition.name, *definition.aliases)
                if definition.kind != "subscriber"
            }
            if not (definition := definitions.get(task)):
                raise InvalidJob(
                    f"the app has no task {task!r}: {validation.suggest_name(task, definitions)}"
                )
            attributes, window = definition.attributes, definition.idempotency_window
            if changes.get("idempotency_key") or changes.get("debounce_key"):
                changes["aliases"] = definition.aliases
            payload = definition.codec.validate_payload(bytes(line.arguments))
            if "queue" in changes:
                self._choose_queue(task, changes["queue"])
        else:
            attributes = JobAttributes(task, self._choose_queue(task, changes.get("queue")))
            payload, window = (
                validate_untyped_payload(bytes(line.arguments)),
                DEFAULT_IDEMPOTENCY_WINDOW,
            )
        app_name = get_state(self._client).system.name or None
        attributes = replace(attributes, **changes, idempotency_window=window, app=app_name)
        validate_debounce(attributes)
        self._total_bytes += len(payload)
        check_commit_size(self._total_bytes)
        if (
            self.batches
            and self.batches[-1].attributes == attributes
            and not attributes.idempotency_key
        ):
            self.batches[-1].payloads.append(payload)
        else:
            self.batches.append(InsertBatch(attributes, [payload]))

    def _parse_line(self, text: bytes) -> Any:
        fields = _decode_object(text, '{"user": 7}' if self._task else EXAMPLE_LINE)
        if self._task is not None:
            if {"task", "arguments"} <= fields.keys() and self._task.encode() in bytes(
                fields["task"]
            ):
                raise InvalidJob("this is a whole job, not its arguments: omit TASK")
            return JobLine(self._task, Raw(text))
        if "task" not in fields:
            raise InvalidJob(f'"task" is missing: write {EXAMPLE_LINE}, or pass TASK before --file')
        validation.validate_option_names(fields, JobLine.__struct_fields__)
        try:
            # Not strict, since exports write a priority of 5 as 5.0 or "5".
            return msgspec.json.decode(text, type=JobLine, strict=False)
        except msgspec.ValidationError as error:
            raise InvalidJob(str(error)) from None

    def _find_queue(self, task: str, requested_queue: str | None) -> str:
        used_queues = get_state(self._client).get_checked_store().discover_queues([task]).queues
        if requested_queue:
            if requested_queue not in used_queues:
                self._note_similar_queue(requested_queue)
            return requested_queue
        if len(used_queues) > 1:
            queue_list = ", ".join(sorted(used_queues))
            raise InvalidJob(
                f"{task} has used several queues ({queue_list}): pass --queue or --app"
            )
        if not used_queues:
            self.notes.append(
                f'the task {task!r} is new to this store, so it went to queue "{DEFAULT_QUEUE}": '
                "--app checks a task's name and finds its queue"
            )
        return used_queues[0] if used_queues else DEFAULT_QUEUE

    def _note_similar_queue(self, queue: str) -> None:
        # A misspelled name creates a queue without the intended queue's capacity and limits.
        names = self._list_queue_names()
        normalized_name = normalize("NFKC", queue).casefold().strip()
        if queue not in names and (matches := get_close_matches(normalized_name, names, n=1)):
            self.notes.append(f"the queue {queue!r} is new: did you mean {matches[0]!r}?")


def read_lines(file: str) -> list[str]:
    """Return the lines of the UTF-8 `file`, or of standard input if it is "-"."""
    name = "standard input" if file == "-" else file
    try:
        source = STDIN_DESCRIPTOR if file == "-" else file
        with open(source, encoding="utf-8-sig", closefd=file != "-") as stream:
            text = stream.read(MAX_COMMIT_BYTES + 1)
    except OSError as error:
        raise ConfigurationError(f"cannot read {name}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise InvalidJob(f"{name} is not UTF-8 text ({error.reason}): save it as UTF-8") from None
    check_commit_size(len(text))
    # Not splitlines, which also splits at characters that JSON allows inside a string.
    return text.split("\n")


def _decode_object(text: bytes, example: str) -> dict[str, Raw]:
    try:
        text.decode()
        return msgspec.json.decode(text, type=dict[str, Raw])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        if text.lstrip().startswith(b"["):
            raise InvalidJob(
                "this is an array: write one object on each line, as jq -c '.[]' does"
            ) from None
        reason = re.sub(
            r"\(byte (\d+)\)", lambda match: _format_excerpt(text, int(match[1])), str(error)
        )
        raise InvalidJob(f"{reason}: write one JSON object, like {example}") from None


def _format_excerpt(text: bytes, start: int) -> str:
    return f"at {text[start : start + EXCERPT_BYTES].decode(errors='ignore')!r}"


def _build_changes(options: object) -> AttributeChanges:
    """Return the attributes set by the job options of `options`, a JobLine or the CLI flags."""
    values = {name: getattr(options, name, None) for name in JOB_OPTIONS}
    return build_attribute_changes(
        {name: value for name, value in values.items() if value is not None}
    )
