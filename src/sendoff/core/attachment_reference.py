"""References to stored files.

The files of one enqueue share a directory: jobs/STORE/RANDOM for a job or a local message, and
bus/SYSTEM/RANDOM for a message on the bus. Files are numbered, so paths contain no user input.
"""

import re
from collections.abc import Mapping

from msgspec import Struct

MAX_ATTACHMENT_COUNT = 100
LOCAL_PREFIX = "jobs"
BUS_PREFIX = "bus"
UNSENT_PREFIX = "unsent"

_PATH_PATTERN = re.compile(r"(jobs|bus)/[A-Za-z0-9][A-Za-z0-9_.-]{0,99}/[0-9a-f]{32}/[0-9]{1,3}")


class AttachmentReference(Struct, frozen=True):
    """The path, size and checksum of a stored file."""

    path: str
    size: int
    sha256: str

    def __post_init__(self) -> None:
        if not _PATH_PATTERN.fullmatch(self.path):
            raise ValueError("an attachment's path must be like bus/SYSTEM/32-HEX-DIGITS/0")


type AttachmentReferences = dict[str, AttachmentReference]


class JobExtras(Struct, omit_defaults=True):
    """The data that is stored with a job in addition to its arguments."""

    attachments: AttachmentReferences = {}


def get_attachment_prefix(references: Mapping[str, AttachmentReference]) -> str | None:
    """Return the directory that `references` share, or None if there are none."""
    return next((reference.path.rpartition("/")[0] for reference in references.values()), None)


def get_unsent_marker_directory(directory: str) -> str:
    """Map bus/SYSTEM/RANDOM to unsent/SYSTEM/RANDOM.

    That directory holds an empty file, named after the publisher's STORE, until the first send.
    """
    return UNSENT_PREFIX + directory.removeprefix(BUS_PREFIX)
