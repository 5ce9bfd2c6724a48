"""Stores and reads the state of each connection to the bus, for `status` and `doctor`."""

import logging
from collections.abc import Iterable
from time import monotonic
from typing import Literal

from msgspec import Struct, json
from msgspec.structs import replace

from sendoff.stores.roles import MetadataStore

log = logging.getLogger("sendoff")

type Role = Literal["sending", "receiving"]
type ConnectionState = Literal[
    "connected", "down", "blocked", "refused", "unbound", "full", "unattended"
]

SECTION = "links"
REPORT_INTERVAL = 10.0
REPORT_TIMEOUT = 3 * REPORT_INTERVAL


class BusHealth(Struct):
    """The last reported state of a system's sending or receiving connection."""

    system: str
    role: Role
    bus: str
    state: ConnectionState
    detail: str = ""
    at: float = 0
    # The total seconds spent connected, which is the clock of the inbox's deduplication keys.
    connected: float = 0
    # The queue on the broker, if the connection is for `App.consume`.
    queue: str | None = None

    @property
    def summary(self) -> str:
        """One line that describes the connection, for logs and `sendoff status`."""
        detail = self.detail and f" ({self.detail})"
        role = f'{self.role} from queue "{self.queue}"' if self.queue else self.role
        return f"{self.system} {role} through {self.bus}: {self.state}{detail}"


def read_health(store: MetadataStore) -> list[BusHealth]:
    """Return all reports. One older than REPORT_TIMEOUT has the state "unattended"."""
    section = store.read_entries(SECTION)
    reports = [json.decode(value, type=BusHealth) for _, value in sorted(section.entries.items())]
    unattended = {"state": "unattended", "detail": "no worker of this system is running"}
    return [
        report if section.now - report.at < REPORT_TIMEOUT else replace(report, **unattended)
        for report in reports
    ]


def delete_queue_reports(store: MetadataStore, system: str, queues: Iterable[str]) -> None:
    """Delete the reports of the `queues` that `system` no longer consumes."""
    if keys := [_get_entry_key(system, "receiving", queue) for queue in queues]:
        store.write_entries(SECTION, dict.fromkeys(keys))


def _get_entry_key(system: str, role: Role, queue: str | None) -> str:
    return f"{system} {role} {queue}" if queue else f"{system} {role}"


class HealthReporter:
    """Stores the state of one connection when it changes, and every REPORT_INTERVAL seconds."""

    def __init__(
        self, store: MetadataStore, system: str, role: Role, bus: str, queue: str | None = None
    ) -> None:
        self.health = BusHealth(system, role, bus, "unattended", queue=queue)
        self._store = store
        self._key = _get_entry_key(system, role, queue)
        self._report_at = 0.0

    def is_report_due(self, state: ConnectionState) -> bool:
        """Return whether `state` is new, or the last report is REPORT_INTERVAL seconds old."""
        return state != self.health.state or monotonic() >= self._report_at

    def report(self, state: ConnectionState, detail: str = "") -> None:
        """Store `state`, and log it if it has changed."""
        health = self.health
        has_changed = state != health.state
        health.state, health.detail = state, detail
        if has_changed:
            log.log(logging.INFO if state == "connected" else logging.WARNING, "%s", health.summary)
        # The report stays due until it is stored, so the inbox never uses an unread total.
        self._report_at = 0.0
        section = self._store.read_entries(SECTION)
        if stored := section.entries.get(self._key):
            previous = json.decode(stored, type=BusHealth)
            health.connected, elapsed = previous.connected, section.now - previous.at
            if (
                previous.state == state
                and state in ("connected", "unbound")
                and 0 < elapsed < REPORT_TIMEOUT
            ):
                health.connected += elapsed
        health.at = section.now
        self._store.write_entries(SECTION, {self._key: json.encode(health).decode()})
        self._report_at = monotonic() + REPORT_INTERVAL
