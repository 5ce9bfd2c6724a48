"""Masks the running job's sensitive values in the records that its handler logs."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from sendoff.core.text import escape_control_characters, mask_secrets
from sendoff.worker.attempt import current_attempt

# A short secret such as "1" must not mask the job's id or attempt number.
_UNMASKED_FIELDS = frozenset({*vars(logging.makeLogRecord({})), "job_id", "job_attempt"})
_MAX_FIELD_DEPTH = 10


def mask_log_record(record: logging.LogRecord) -> bool:
    """A log filter that masks the message, the exception and the `extra` fields of `record`."""
    attempt = current_attempt.get(None)
    if attempt is None or not (secrets := attempt.list_secrets()):
        return True
    # The log handler reports a message that cannot be formatted.
    with suppress(Exception):
        # A formatter such as structlog's requires the message to remain a dict.
        if isinstance(record.msg, dict):
            record.msg = _mask_field(record.msg, secrets)
        elif (masked := mask_secrets(message := record.getMessage(), secrets)) != message:
            record.msg, record.args = masked, None
    if record.exc_info:
        text = logging.Formatter().formatException(record.exc_info)
        if (masked := mask_secrets(text, secrets)) != text:
            record.exc_info, record.exc_text = None, escape_control_characters(masked, keep="\n")
    for name in vars(record).keys() - _UNMASKED_FIELDS:
        with suppress(Exception):
            setattr(record, name, _mask_field(getattr(record, name), secrets))
    return True


def _mask_field(value: object, secrets: Sequence[str], depth: int = 0) -> object:
    """Return `value` itself if its text has none of `secrets`, or else a masked copy."""
    text = str(value)
    if (masked := mask_secrets(text, secrets)) == text:
        return value
    if depth < _MAX_FIELD_DEPTH:
        if isinstance(value, dict):
            return {
                _mask_field(key, secrets, _MAX_FIELD_DEPTH): _mask_field(item, secrets, depth + 1)
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [_mask_field(item, secrets, depth + 1) for item in value]
    return masked


def install_log_masking() -> None:
    """Apply `mask_log_record` to every record of this process, whichever handlers receive it."""
    # A record factory runs before the `extra` fields are set, so it cannot mask them.
    create_record = logging.Logger.makeRecord

    def create_masked_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        mask_log_record(record := create_record(*args, **kwargs))
        return record

    logging.Logger.makeRecord = create_masked_record  # type: ignore[method-assign]
