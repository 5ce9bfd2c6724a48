"""Log filters and formatters that add the running job to any logger's records."""

import json
import logging
from contextvars import copy_context
from datetime import UTC, datetime
from typing import Any, override

from sendoff.core.text import MASK, escape_control_characters
from sendoff.worker.attempt import current_attempt
from sendoff.worker.log_masking import mask_log_record
from sendoff.worker.propagation import is_sensitive_name, logged_variables

_JOB_FIELDS = ("job_id", "job_task", "job_queue", "job_attempt")
_STANDARD_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime", "job"}


def enable_logger() -> None:
    """Add the propagated context variables to the records of Sendoff's logger, and enable it.

    `dictConfig` by default disables every logger that exists when it is called.
    """
    logger = logging.getLogger("sendoff")
    logger.disabled = False
    logger.addFilter(_add_variables)


def _get_logged_values() -> dict[str, object]:
    context = copy_context()
    return {
        variable.name: MASK if is_sensitive_name(variable.name) else context[variable]
        for variable in logged_variables.get()
        if variable in context
    }


def _add_variables(record: logging.LogRecord) -> bool:
    """Give `record` an attribute for each propagated context variable that is set."""
    for name, value in _get_logged_values().items():
        vars(record).setdefault(name, value)
    return True


def is_unprinted(record: logging.LogRecord) -> bool:
    """Return whether no console handler below the root logger has written `record`."""
    logger = logging.getLogger(record.name)
    while logger.parent:
        for handler in logger.handlers:
            is_console = isinstance(handler, logging.StreamHandler) and not isinstance(
                handler, logging.FileHandler
            )
            if is_console and record.levelno >= handler.level and handler.filter(record):
                return False
        logger = logger.parent
    return True


class TextFormatter(logging.Formatter):
    """Escapes the control characters that an exception's message may contain."""

    @override
    def formatException(self, ei: Any) -> str:
        return escape_control_characters(super().formatException(ei), keep="\n")


class JobContext(logging.Filter):
    """A filter for a log handler. It sets job_id, job_task, job_queue and job_attempt, or None.

    It also sets each propagated context variable by its name, and `job`, a prefix for text formats
    that is empty outside a handler. It masks the running job's sensitive values.
    """

    @override
    def filter(self, record: logging.LogRecord) -> bool:
        values: tuple[object, ...] = (None,) * len(_JOB_FIELDS)
        prefix = ""
        if attempt := current_attempt.get(None):
            job = attempt.job
            values = (job.id, job.task, attempt.claim.queue, job.attempts + 1)
            # Sendoff's own records of a failure name the job in their message.
            prefix = "" if hasattr(record, "job_task") else f"[job {job.id} {job.task}] "
        if logged_values := _get_logged_values():
            pairs = " ".join(f"{name}={value}" for name, value in logged_values.items())
            prefix += f"[{escape_control_characters(pairs)}] "
        for name, value in zip((*_JOB_FIELDS, "job"), (*values, prefix), strict=True):
            vars(record).setdefault(name, value)
        return _add_variables(record) and mask_log_record(record)


class JsonFormatter(logging.Formatter):
    """Formats a record as one line of JSON, with the running job and the fields of `extra`."""

    @override
    def format(self, record: logging.LogRecord) -> str:
        JobContext().filter(record)
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
            "process": record.process,
            "exception": self.formatException(record.exc_info)
            if record.exc_info
            else record.exc_text,
        }
        extras = {
            name: value for name, value in vars(record).items() if name not in _STANDARD_FIELDS
        }
        entry = {
            name: value for name, value in (fields | extras | fields).items() if value is not None
        }
        return json.dumps(entry, default=str, skipkeys=True)
