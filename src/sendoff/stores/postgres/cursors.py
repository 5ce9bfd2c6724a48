"""Tracks where a queue's last claims ended, and decides when to scan its index from the start."""

from msgspec import Struct

# Commits arrive out of order and workers release jobs, so a row can appear behind a cursor.
FULL_SCAN_INTERVAL = 1.0
# An old snapshot makes a full scan slow, so full scans get at most this fraction of the time.
FULL_SCAN_TIME_FRACTION = 0.05
MAX_CURSORS = 8


class ClaimCursor(Struct, order=True):
    """The index position of the last job that was claimed at one priority."""

    sort_priority: int
    due_at: str
    id: int


class ClaimCursorSet:
    """The cursors of one queue, for its MAX_CURSORS most recently claimed priorities."""

    def __init__(self) -> None:
        self._cursors: dict[int, ClaimCursor] = {}
        self._full_scan_at = self._requested_at = float("-inf")
        self._full_scan_duration = 0.0
        self._is_exhausted = True

    def get_cursors(self, now: float) -> list[ClaimCursor]:
        """Return the sorted cursors for the next claim, or none if a full scan is due."""
        is_requested = self._requested_at > self._full_scan_at
        interval = max(
            0 if self._is_exhausted or is_requested else FULL_SCAN_INTERVAL,
            self._full_scan_duration / FULL_SCAN_TIME_FRACTION,
        )
        return [] if now - self._full_scan_at >= interval else sorted(self._cursors.values())

    def request_full_scan(self, now: float) -> None:
        """Request a full scan that starts at `now` or later, as FULL_SCAN_TIME_FRACTION allows."""
        self._requested_at = now

    def record_full_scan(self, now: float, duration: float) -> None:
        """Record a claim that used no cursor, and whose scan took `duration` seconds."""
        self._full_scan_at, self._full_scan_duration = now, duration

    def advance_cursors(self, cursors: list[ClaimCursor], *, is_exhausted: bool) -> None:
        """Store a claim's `cursors`. `is_exhausted` means that it found no further jobs."""
        self._is_exhausted = is_exhausted
        advanced = {cursor.sort_priority: cursor for cursor in cursors}
        unchanged = [item for item in self._cursors.items() if item[0] not in advanced]
        self._cursors = dict([*unchanged, *advanced.items()][-MAX_CURSORS:])
