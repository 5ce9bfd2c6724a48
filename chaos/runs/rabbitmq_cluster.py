"""Kills the leader of a receiver's queue in a three-node RabbitMQ cluster, several times."""

from contextlib import ExitStack

from chaos.bus.failover import FailoverRun
from chaos.checker.report import Report
from chaos.settings import Settings
from harness import Postgres, RabbitMQCluster

QUEUE = "sendoff.depot"
# The fractions of the load after which the leader is killed.
KILL_POINTS = (0.05, 0.35, 0.65)


def run(settings: Settings) -> Report:
    with ExitStack() as cleanup:
        postgres, cluster = map(cleanup.enter_context, (Postgres(), RabbitMQCluster()))
        store_urls = {system: postgres.create_database() for system in ("shop", "depot")}
        failover = FailoverRun(settings, cleanup, cluster.url(), store_urls)
        for number, fraction in enumerate(KILL_POINTS, 1):
            failover.wait_for_progress(fraction)
            leader = cluster.find_leader(QUEUE)
            failover.measure_recovery(f"kill {number} of the queue's leader", leader.kill)
            leader.start()
        return failover.build_report()
