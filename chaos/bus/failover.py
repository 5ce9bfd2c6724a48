"""A shop publishes to a depot at a constant rate, while a server fails over."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress

import sendoff
from chaos.bus.topology import read_effects
from chaos.checker.bus import find_violations
from chaos.checker.report import Report
from chaos.processes import ProcessGroup
from chaos.settings import Settings
from chaos.shop.database import UNAVAILABLE_ERRORS, Database
from harness.processes import wait_until
from sendoff.app.client import get_state
from sendoff.bus.membership import read_members

MAX_MESSAGE_COUNT = 6000
MAX_DURATION = 30
RECOVERY_TIMEOUT = 60
WORKERS_PER_SYSTEM = 2
POLL_INTERVAL = 0.02


class FailoverRun:
    """Starts the workers and the producer, measures each failover, and checks the result."""

    def __init__(
        self, settings: Settings, cleanup: ExitStack, bus_url: str, store_urls: dict[str, str]
    ) -> None:
        """`store_urls` has the PostgreSQL URLs of the systems "shop" and "depot"."""
        self._message_count = min(settings.jobs, MAX_MESSAGE_COUNT)
        duration = min(settings.seconds, MAX_DURATION)
        self._timeout = duration + RECOVERY_TIMEOUT
        self._statistics: dict[str, int] = {}
        self._processes = processes = cleanup.enter_context(ProcessGroup(settings.directory))
        self._apps, self._databases, environments = {}, {}, {}
        for system, url in store_urls.items():
            self._apps[system] = cleanup.enter_context(closing(sendoff.App(url)))
            get_state(self._apps[system]).store.prepare()
            self._databases[system] = cleanup.enter_context(closing(Database(url)))
            self._databases[system].create_tables()
            environments[system] = {
                "SENDOFF_URL": url,
                "CHAOS_SYSTEM": system,
                "CHAOS_BUS": bus_url,
                "CHAOS_MAX_SENDERS": str(WORKERS_PER_SYSTEM),
                "CHAOS_DIRECTORY": str(settings.directory),
            }
            command = ["sendoff", "worker", "chaos.bus.service:app"]
            processes.workers += [
                processes.start(f"{system}-{number}", command, environments[system])
                for number in range(WORKERS_PER_SYSTEM)
            ]
        wait_until(self._are_workers_ready, "the workers to connect")
        self._initial_children = self._list_children()
        arguments = [settings.seed, self._message_count, time.monotonic(), duration]
        command = ["chaos.bus.producer", *map(str, arguments)]
        processes.producers.append(processes.start("producer", command, environments["shop"]))

    def wait_for_progress(self, fraction: float) -> None:
        """Wait until the depot has applied `fraction` of the run's messages."""
        self._wait_for_effects(int(fraction * self._message_count))

    def measure_recovery(self, description: str, inject_fault: Callable[[], None]) -> None:
        """Record the time from the fault until a message that follows it has been applied."""
        if self._count_rows("depot", "effects") >= self._message_count:
            raise RuntimeError(f"the load ended before {description}: pass more --seconds")
        injected_at = time.monotonic()
        inject_fault()
        self._wait_for_effects(min(self._count_rows("shop", "orders") + 1, self._message_count))
        duration = time.monotonic() - injected_at
        self._statistics[f"ms to recover from {description}"] = round(1000 * duration)

    def build_report(self) -> Report:
        """Wait for the remaining messages, and check them."""
        # After a timeout, the checks list the messages that are missing.
        with suppress(TimeoutError):
            self.wait_for_progress(1)
            wait_until(self._is_drained, "the last message", self._timeout)
        orders = [str(number) for number in range(self._message_count)]
        effects = {"depot": read_effects(self._databases["depot"], "depot")}
        statistics = {
            "messages published": self._count_rows("shop", "orders"),
            "duplicates discarded": self._apps["depot"].messages().duplicates,
        }
        restarts = [
            name
            for name, children in self._list_children().items()
            if children != self._initial_children[name]
        ]
        return Report(
            statistics | self._statistics,
            find_violations(orders, effects, {}) | {"no process was restarted": restarts},
        )

    def _are_workers_ready(self) -> bool:
        time.sleep(POLL_INTERVAL)
        shop, depot = (get_state(self._apps[system]).store for system in ("shop", "depot"))
        worker_counts = {len(store.list_workers()) for store in (shop, depot)}
        return worker_counts == {WORKERS_PER_SYSTEM} and "depot" in read_members(depot)

    def _is_drained(self) -> bool:
        time.sleep(POLL_INTERVAL)
        with suppress(sendoff.StoreError):
            shop, depot = (self._apps[system].messages() for system in ("shop", "depot"))
            return not (self._processes.is_producing or shop.waiting or depot.received)
        return False

    def _list_children(self) -> dict[str, list[int]]:
        return {worker.name: worker.list_children() for worker in self._processes.workers}

    def _wait_for_effects(self, count: int) -> None:
        def has_effects() -> bool:
            time.sleep(POLL_INTERVAL)
            if (producer := self._processes.producers[0]).exit_status:
                raise RuntimeError(f"the producer failed:\n{producer.log.read_text()[-3000:]}")
            return self._count_rows("depot", "effects") >= count

        wait_until(has_effects, f"{count:,} applied messages", self._timeout)

    def _count_rows(self, system: str, table: str) -> int:
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                return self._databases[system].fetch_rows(f"SELECT count(*) FROM {table}")[0][0]
            except UNAVAILABLE_ERRORS:
                if time.monotonic() > deadline:
                    raise
                time.sleep(POLL_INTERVAL)
