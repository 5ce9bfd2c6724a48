"""Changes subscribers and their transports while messages flow and other faults are injected."""

import os
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from random import Random
from typing import Any

import sendoff
from chaos.bus.deployment import Deployment, read_deployment, write_deployment
from chaos.checker.bus import EXTRA_RECEIVER, PATTERNS
from chaos.processes import ROOT, ProcessGroup
from chaos.recorder import Recorder
from chaos.settings import Settings
from chaos.shop.database import Database
from harness.processes import wait_until
from sendoff.bus.membership import find_in_transit, read_members
from sendoff.core.message import get_bus_outbox

OLD_NAME, NEW_NAME = "extra.old", "extra.new"
# No routing key matches it, so the subscriber only finishes its pending deliveries.
UNUSED_PATTERN = "unused"


class TopologyChanges:
    """`environments` has the variables with which each system's commands run."""

    def __init__(
        self,
        settings: Settings,
        process_group: ProcessGroup,
        record: Recorder,
        apps: Mapping[str, sendoff.App],
        databases: Mapping[str, Database],
        environments: Mapping[str, Mapping[str, str]],
    ) -> None:
        self.counts: Counter[str] = Counter()
        # For a receiver that did not subscribe throughout, the orders that it must apply.
        self.required_orders: dict[str, Callable[[str], bool]] = {}
        self.is_cancelled = False
        self._settings, self._process_group, self._record = settings, process_group, record
        self._apps, self._databases, self._environments = apps, databases, environments
        write_deployment(settings.directory, "archive", Deployment(is_stopped=True))
        write_deployment(settings.directory, "warehouse", Deployment(has_bus=False))

    def apply_changes(self) -> None:
        """Apply every change, spread over the run. The seed interleaves the sequences."""
        sequences = [
            [self.start_late_receiver],
            [self.add_subscriber, self.rename_subscriber, self.prune_subscriber],
            [self.move_to_the_bus, self.move_off_the_bus, self.move_to_the_bus],
        ]
        schedule = [sequence for sequence in sequences for _ in sequence]
        Random(f"{self._settings.seed}:topology").shuffle(schedule)
        started_at, interval = time.monotonic(), self._settings.seconds / (len(schedule) + 2)
        for index, sequence in enumerate(schedule, 1):
            self._wait_until(lambda index=index: time.monotonic() > started_at + index * interval)
            change = sequence.pop(0)
            change()
            self.counts[name := change.__name__.replace("_", " ")] += 1
            self._record("topology", name=name)

    def start_late_receiver(self) -> None:
        self._deploy("archive")
        self._wait_until(lambda: self._is_member("archive"))
        self._require_later_orders("archive")

    def add_subscriber(self) -> None:
        pattern = PATTERNS[EXTRA_RECEIVER]
        self._deploy("billing", "--apply", extra_subscriber=OLD_NAME, extra_pattern=pattern)
        self._require_later_orders(EXTRA_RECEIVER)

    def rename_subscriber(self) -> None:
        self._deploy("billing", "--rename", OLD_NAME, NEW_NAME, extra_subscriber=NEW_NAME)

    def prune_subscriber(self) -> None:
        # An order that the App's other subscriber has applied was routed before the prune.
        routed = set(read_effects(self._databases["billing"], "billing"))
        is_after_start = self.required_orders[EXTRA_RECEIVER]
        self.required_orders[EXTRA_RECEIVER] = lambda order: (
            is_after_start(order) and order in routed
        )
        self._deploy("billing", "--prune", extra_pattern=UNUSED_PATTERN)

    def move_to_the_bus(self) -> None:
        self._deploy("warehouse", has_bus=True)
        self._wait_until(lambda: self._is_member("warehouse"))

    def move_off_the_bus(self) -> None:
        """Follow the documented steps, and return to the bus whenever the worker refuses."""
        shop, store = self._apps["shop"], self._apps["shop"]._get_store()
        shop.pause(get_bus_outbox("shop"))
        while self._is_member("warehouse"):
            self._deploy("warehouse", has_bus=True)
            self._wait_until(lambda: not find_in_transit(store, "warehouse"))
            self._deploy("warehouse", has_bus=False)
            self._wait_until(
                lambda: not self._is_member("warehouse") or find_in_transit(store, "warehouse")
            )
        shop.resume(get_bus_outbox("shop"))

    def _is_member(self, system: str) -> bool:
        return system in read_members(self._apps[system]._get_store())

    def _require_later_orders(self, receiver: str) -> None:
        with self._databases["shop"].transaction() as connection:
            # The lock waits for the producer's open transaction.
            connection.execute("LOCK TABLE orders")
            [(first_order,)] = connection.execute("SELECT count(*) FROM orders")
        self.required_orders[receiver] = lambda order: int(order) >= first_order

    def _deploy(self, system: str, *routes_options: str, **changes: Any) -> None:
        """Kill the workers of `system`, run `sendoff routes`, and let them start with `changes`."""
        directory = self._settings.directory
        deployment = replace(read_deployment(directory, system), **changes, is_stopped=True)
        write_deployment(directory, system, deployment)
        for worker in self._process_group.workers:
            if worker.name.startswith(system):
                worker.signal_group(signal.SIGKILL)
        if routes_options:
            # Unbinding fails while the broker is down.
            self._wait_until(lambda: self._run_routes(system, routes_options))
        write_deployment(directory, system, replace(deployment, is_stopped=False))

    def _run_routes(self, system: str, options: tuple[str, ...]) -> bool:
        command = [sys.executable, "-m", "sendoff", "routes", "chaos.bus.service:app", *options]
        environment = os.environ | self._environments[system]
        with (self._settings.directory / "routes.log").open("ab") as log:
            result = subprocess.run(
                command, cwd=ROOT, env=environment, stdout=log, stderr=log, check=False
            )
        return result.returncode == 0

    def _wait_until(self, condition: Callable[[], object]) -> None:
        wait_until(
            lambda: self.is_cancelled or bool(condition()),
            "a topology change",
            self._settings.timeout,
        )
        if self.is_cancelled:
            raise TimeoutError("the run ended during a topology change")


def read_effects(database: Database, receiver: str) -> list[str]:
    """Return the orders that `receiver` applied, in the order in which it did."""
    rows = database.fetch_rows("SELECT name FROM effects ORDER BY position")
    prefix = f"{receiver} "
    return [name.removeprefix(prefix) for (name,) in rows if name.startswith(prefix)]
