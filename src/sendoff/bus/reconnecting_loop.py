"""The base of `Sender` and `Receiver`: reconnecting, reporting health and detecting idleness."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from time import monotonic, sleep

from sendoff.bus.health import ConnectionState, HealthReporter, Role
from sendoff.bus.transport import Transport
from sendoff.core.backoff import Backoff
from sendoff.errors import BusError, StoreError
from sendoff.stores.roles import MetadataStore

RECONNECT_BACKOFF = Backoff(0.1, 3.0)
IDLE_POLL_INTERVAL = 0.005


class ReconnectingLoop(ABC):
    """Keeps one connection to the bus open, and reconnects with backoff until it is stopped."""

    def __init__(self, store: MetadataStore, transport: Transport, system: str, role: Role) -> None:
        self.is_stopping = False
        self._wakeup = asyncio.Event()
        # Whether the first connection attempt has ended, successfully or not.
        self.has_attempted_connection = False
        self._idle_check_requested_at = 0.0
        # When the last poll that found nothing to do started.
        self._idle_at = 0.0
        self._event_loop: asyncio.AbstractEventLoop | None = None
        self._transport = transport
        self._system = system
        self._reporter = HealthReporter(store, system, role, transport.display_name)

    @property
    def is_idle_check_pending(self) -> bool:
        """Whether no poll since `request_idle_check` has been idle, and one still can be."""
        return (
            self._idle_at < self._idle_check_requested_at
            and self._reporter.health.state not in ("down", "blocked")
            and not self.is_stopping
        )

    def request_idle_check(self) -> None:
        """Set `is_idle_check_pending` and start a poll. Safe to call from any thread."""
        self._idle_check_requested_at = monotonic()
        self.wake()

    def wake(self) -> None:
        """Interrupt the current poll delay. Safe to call from any thread."""
        if self._event_loop and not self._wakeup.is_set():
            with suppress(RuntimeError):  # The event loop has closed.
                self._event_loop.call_soon_threadsafe(self._wakeup.set)

    def stop(self) -> None:
        """Make `run` return once its current batch is stored."""
        self.is_stopping = True
        self.wake()

    def wait_until_idle(
        self, timeout: float, should_abort: Callable[[], bool] = lambda: False
    ) -> bool:
        """Block until a new poll finds nothing to do, the bus is unavailable or `stop` is called.

        Returns False after `timeout` seconds, or once `should_abort` returns True. It must not be
        called on the thread of `run`.
        """
        started_at = monotonic()
        self.request_idle_check()
        while self.is_idle_check_pending:
            if should_abort() or monotonic() - started_at > timeout:
                return False
            sleep(IDLE_POLL_INTERVAL)
        return True

    async def run(self) -> None:
        """Run one connection after another until `stop` is called."""
        self._event_loop, delay = asyncio.get_running_loop(), RECONNECT_BACKOFF.initial
        while not self.is_stopping:
            started_at = monotonic()
            try:
                await self._run_connection()
                continue
            except BusError as error:
                with suppress(StoreError):
                    await self._report_health("down", str(error))
            except StoreError:  # The dispatcher reports outages.
                pass
            self.has_attempted_connection = True
            was_stable = monotonic() - started_at > RECONNECT_BACKOFF.maximum
            delay = RECONNECT_BACKOFF.get_next_delay(0 if was_stable else delay)
            reconnect_at = monotonic() + delay
            while not self.is_stopping and (remaining := reconnect_at - monotonic()) > 0:
                await self._wait_for_wakeup(remaining)

    @abstractmethod
    async def _run_connection(self) -> None:
        """Open a connection, and use it until the loop stops or needs a new one."""

    async def _report_health(self, state: ConnectionState, detail: str = "") -> None:
        if self._reporter.is_report_due(state):
            await asyncio.to_thread(self._reporter.report, state, detail)

    async def _wait_for_wakeup(self, timeout: float) -> bool:
        """Wait up to `timeout` seconds for a call of `wake`, and return whether there was one."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._wakeup.wait(), timeout)
        was_woken = self._wakeup.is_set()
        self._wakeup.clear()
        return was_woken
