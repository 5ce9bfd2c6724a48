"""A shop publishes through RabbitMQ to systems on PostgreSQL and SQLite, whose topology changes.

The warehouse shares the shop's store, and billing shares the depot's.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

import pika

import sendoff
from chaos.bus.faults import build_bus_faults
from chaos.bus.topology import TopologyChanges, read_effects
from chaos.checker.bus import EXTRA_RECEIVER, PATTERNS, find_violations
from chaos.checker.report import Report
from chaos.injector import FaultInjector
from chaos.processes import ProcessGroup, Program
from chaos.recorder import Recorder
from chaos.settings import Settings
from chaos.shop.database import Database
from harness import Postgres, Proxy, RabbitMQ
from harness.processes import wait_until
from sendoff.bus.membership import read_members
from sendoff.bus.subscriptions import SubscriptionSet

WORKER_COUNTS = {"shop": 2, "depot": 2, "audit": 1, "archive": 1, "billing": 1, "warehouse": 1}
RECEIVERS = tuple(system for system in WORKER_COUNTS if system in PATTERNS)
SHARED_STORES = {"warehouse": "shop", "billing": "depot"}
# Receives every message, so its depth shows how many duplicates were sent.
TAP_QUEUE = "tap"


def run(settings: Settings) -> Report:
    settings = replace(settings, jobs=settings.jobs // 4 or 1, faults=settings.faults // 2 or 1)
    with ExitStack() as cleanup:
        return BusSoak(settings, cleanup).run()


class BusSoak:
    """The servers, processes and checks of one `bus` run."""

    def __init__(self, settings: Settings, cleanup: ExitStack) -> None:
        self._settings = settings
        postgres = cleanup.enter_context(Postgres())
        self._broker = broker = cleanup.enter_context(RabbitMQ())
        cleanup.callback(lambda: (settings.directory / "rabbitmq.log").write_text(broker.log()))
        self._urls = {name: postgres.create_database() for name in ("shop", "depot")}
        for name in ("audit", "archive"):
            self._urls[name] = f"sqlite:///{settings.directory}/{name}.db"
        self._apps: dict[str, sendoff.App] = {}
        self._databases: dict[str, Database] = {}
        for name, url in self._urls.items():
            self._apps[name] = cleanup.enter_context(closing(sendoff.App(url)))
            self._apps[name].status()
            self._databases[name] = cleanup.enter_context(closing(Database(url)))
            self._databases[name].create_tables()
        for name, owner in SHARED_STORES.items():
            self._urls[name], self._apps[name] = self._urls[owner], self._apps[owner]
            self._databases[name] = self._databases[owner]
        self._databases[EXTRA_RECEIVER] = self._databases["billing"]
        self._environments = {
            system: {
                "SENDOFF_URL": url,
                "CHAOS_SYSTEM": system,
                "CHAOS_BUS": broker.url(),
                "CHAOS_DIRECTORY": str(settings.directory),
            }
            for system, url in self._urls.items()
        }
        self._proxies = {
            f"{system}-{number}": cleanup.enter_context(Proxy(broker.port))
            for system, count in WORKER_COUNTS.items()
            for number in range(count)
        }
        self._record = cleanup.enter_context(closing(Recorder(settings.directory, "soak")))
        self._process_group = cleanup.enter_context(ProcessGroup(settings.directory))
        self._topology = TopologyChanges(
            settings,
            self._process_group,
            self._record,
            self._apps,
            self._databases,
            self._environments,
        )

    def run(self) -> Report:
        settings, process_group = self._settings, self._process_group
        for name, proxy in self._proxies.items():
            command = ["sendoff", "worker", "chaos.bus.service:app"]
            process_group.workers.append(
                self._start(name, command, proxy.get_proxied_url(self._broker.url()))
            )
        wait_until(self._receivers_are_bound, "the receivers to connect", settings.timeout)
        self._count_tapped_messages()
        pace_arguments = [settings.seed, settings.jobs, time.monotonic(), settings.seconds]
        command = ["chaos.bus.producer", *map(str, pace_arguments)]
        process_group.producers.append(self._start("shop-producer", command, self._broker.url()))
        injector = FaultInjector(settings, process_group, self._record)
        with ThreadPoolExecutor(1) as executor:
            changes = executor.submit(self._topology.apply_changes)
            try:
                injector.inject_faults(
                    build_bus_faults(process_group, self._record, self._broker, self._proxies)
                )
                while not changes.done():
                    process_group.restart_exited()
                    time.sleep(0.1)
            finally:
                self._topology.is_cancelled = True
            changes.result()
        # After a timeout, the checks list the messages that are missing.
        with suppress(TimeoutError):
            wait_until(self._is_drained, "the last message", settings.timeout)
        return self._build_report(injector)

    def _start(self, name: str, command: list[str], bus: str) -> Program:
        environment = self._environments[name.partition("-")[0]] | {"CHAOS_BUS": bus}
        return self._process_group.start(name, command, environment)

    def _receivers_are_bound(self) -> bool:
        """The archive starts later, and the warehouse starts without a bus."""
        return bool(
            SubscriptionSet(self._apps["warehouse"]._get_store()).list_for_system("warehouse")
        ) and all(
            name in read_members(self._apps[name]._get_store())
            for name in ("depot", "audit", "billing")
        )

    def _is_drained(self) -> bool:
        """Check outbox, broker and inbox in that order, so that no message in transit is missed."""
        self._process_group.restart_exited()
        time.sleep(0.2)
        if self._process_group.is_producing or self._apps["shop"].messages().waiting:
            return False
        return not any(
            self._broker.count_messages(f"sendoff.{name}")
            or self._apps[name].messages().waiting
            or self._apps[name].messages().received
            for name in RECEIVERS
        )

    def _count_tapped_messages(self) -> int:
        with pika.Connection(pika.URLParameters(self._broker.url())) as connection:
            channel = connection.channel()
            result = channel.queue_declare(
                TAP_QUEUE, durable=True, arguments={"x-queue-type": "quorum"}
            )
            channel.queue_bind(TAP_QUEUE, "orders", "#")
            return result.method.message_count

    def _build_report(self, injector: FaultInjector) -> Report:
        orders = [name for (name,) in self._databases["shop"].fetch_rows("SELECT name FROM orders")]
        effects = {name: read_effects(self._databases[name], name) for name in PATTERNS}
        statistics = {
            "messages published": len(orders),
            "messages sent again": self._count_tapped_messages() - len(orders),
            "duplicates discarded": sum(
                self._apps[name].messages().duplicates
                for name in WORKER_COUNTS.keys() - SHARED_STORES
            ),
            **{
                f"applied by the {name}": len(applied_orders)
                for name, applied_orders in effects.items()
            },
            "faults": injector.fault_counts.total(),
            **{f"  {name}": count for name, count in sorted(injector.fault_counts.items())},
            "topology changes": self._topology.counts.total(),
            **{f"  {name}": count for name, count in sorted(self._topology.counts.items())},
        }
        reached_size = (
            len(orders) == self._settings.jobs
            and injector.fault_counts.total() >= self._settings.faults
        )
        size = {"the run reached its size": [] if reached_size else ["timed out"]}
        return Report(
            statistics, find_violations(orders, effects, self._topology.required_orders) | size
        )
