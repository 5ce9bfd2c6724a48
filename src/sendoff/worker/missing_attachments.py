"""Dead-letters a delivery whose attachment was missing on the hub, before its handler runs.

The dead job holds its order key, like any other, so the key's later messages wait.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from sendoff.attachments.reader import Attachment
from sendoff.attachments.storage import FileStore
from sendoff.core.message import decode_message, is_message
from sendoff.core.retry import Permanent
from sendoff.core.text import LongSummaryError
from sendoff.errors import AttachmentError
from sendoff.worker.attempt import current_attempt


class MissingAttachment(Permanent, LongSummaryError):
    """Raised when a delivery's attachment was missing on the hub and is not restored locally."""


@contextmanager
def require_attachments(files: FileStore) -> Iterator[None]:
    """A job hook. It passes once an operator has saved each missing file in `files`."""
    payload = current_attempt.get().job.payload
    if '"missing_attachments":' in payload and is_message(payload):
        message = decode_message(payload)
        for name, hub_path in message.missing_attachments.items():
            reference = message.attachments[name]
            try:
                Attachment(name, reference, files).open().close()
            except AttachmentError:
                raise MissingAttachment(
                    f"the hub does not have attachment {name!r} ({hub_path}) as it was attached. "
                    f"Get the file from {message.source!r}, and save it as "
                    f"{files.display_name}/{reference.path}"
                ) from None
    yield
