"""Kills the PostgreSQL primary of a sender and a receiver, and promotes its synchronous standby."""

from contextlib import ExitStack

from chaos.bus.failover import FailoverRun
from chaos.checker.report import Report
from chaos.settings import Settings
from harness import Postgres, PostgresStandby, RabbitMQ

# The fraction of the load after which the primary is killed.
KILL_POINT = 0.3


def run(settings: Settings) -> Report:
    with ExitStack() as cleanup:
        broker = cleanup.enter_context(RabbitMQ())
        primary = cleanup.enter_context(Postgres({"synchronous_standby_names": "*"}))
        standby = cleanup.enter_context(PostgresStandby(primary))
        store_urls = {
            system: f"{standby.add_host(primary.create_database())}?target_session_attrs=read-write"
            for system in ("shop", "depot")
        }
        failover = FailoverRun(settings, cleanup, broker.url(), store_urls)
        failover.wait_for_progress(KILL_POINT)

        def fail_over() -> None:
            primary.kill()
            standby.promote()

        failover.measure_recovery("the kill of the primary, with the promotion", fail_over)
        return failover.build_report()
