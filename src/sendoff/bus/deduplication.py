"""Classifies messages by identity, which is the source and the id, and by content."""

from collections.abc import Mapping
from hashlib import sha256
from typing import Literal
from zlib import crc32

from sendoff.core.attachment_reference import get_attachment_prefix
from sendoff.core.message import ID_CONFLICT_TASK, Message
from sendoff.core.message_move import DUPLICATES_SECTION, DedupKeys, RejectedMessage
from sendoff.core.text import escape_control_characters
from sendoff.stores.roles import MetadataStore

type Classification = Literal["new", "duplicate", "conflict"]
# The fingerprint of each key. None matches any content.
type Fingerprints = dict[str, int | None]

MAX_KEY_LENGTH = 200
BODY_MASK = 0xFFFF_FFFF


class Deduplicator:
    """Collects the deduplication keys of one commit.

    `stored` holds the keys that earlier attempts at the commit returned in `DuplicateKeys`.
    """

    def __init__(self, stored: Mapping[str, int | None]) -> None:
        self._stored = stored
        self._added: Fingerprints = {}
        self._duplicate_count = 0

    def add_message(self, message: Message) -> Classification:
        """Record `message` and classify it.

        An identity that returns with another body is a conflict. With the same body and another
        exchange or routing key it is new, because it can match other subscribers.
        """
        key, fingerprint = get_dedup_key(message), compute_fingerprint(message)
        if self._add_key(key, fingerprint):
            return "new"
        original = self._stored[key] if key in self._stored else self._added[key]
        # Each variant has its own key, so that its redelivery is a duplicate too.
        variant_key = f"{fingerprint:x}/{key}"
        if original is None or original == fingerprint or not self._add_key(variant_key, None):
            self._duplicate_count += 1
            return "duplicate"
        return "conflict" if (original ^ fingerprint) & BODY_MASK else "new"

    def add_identity(self, message: Message) -> bool:
        """Record `message` without comparing content or counting. Return whether it is new."""
        return self._add_key(get_dedup_key(message), None)

    def build_dedup_keys(self, scope: str, now: float, retention: float) -> DedupKeys:
        """Return the keys and the duplicate count, to be committed with the messages."""
        return DedupKeys(scope, self._added, now, now - retention, self._duplicate_count)

    def _add_key(self, key: str, fingerprint: int | None) -> bool:
        if key in self._stored or key in self._added:
            return False
        self._added[key] = fingerprint
        return True


def get_dedup_key(message: Message) -> str:
    """Return the key that identifies `message` by its source and id."""
    return build_dedup_key(message.source, message.id)


def build_dedup_key(source: str | None, message_id: str | None) -> str:
    """Return the key of the message that has `source` and `message_id`."""
    key = f"{len(source or '')}:{source}{message_id}"
    return key if len(key) <= MAX_KEY_LENGTH else sha256(key.encode()).hexdigest()


def compute_fingerprint(message: Message) -> int:
    """Return 31 bits for the route and 32 for the body and attachments.

    It is compared only between messages of one identity, so a checksum is sufficient.
    """
    body_checksum = crc32(message.body)
    for name in sorted(message.attachments):
        body_checksum = crc32(message.attachments[name].sha256.encode(), body_checksum)
    route_checksum = crc32(f"{message.exchange} {message.key}".encode())
    return route_checksum >> 1 << 32 | body_checksum


def reject_conflict(message: Message) -> RejectedMessage:
    """Return the dead letter for a `message` whose id was already used for another body."""
    error = escape_control_characters(
        f'Conflict: source "{message.source}" already used id "{message.id}" for a different '
        "body. Give each message a unique id. `sendoff retry` delivers this one"
    )
    return RejectedMessage(
        ID_CONFLICT_TASK, message.to_payload(), error, get_attachment_prefix(message.attachments)
    )


def count_duplicates(store: MetadataStore) -> int:
    """Return how many duplicates `store` has discarded since it was created."""
    return sum(map(int, store.read_entries(DUPLICATES_SECTION).entries.values()))
