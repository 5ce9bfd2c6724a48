"""Temporary servers and network faults for the tests, the benchmarks and the soak."""

from harness.pgbouncer import PgBouncer
from harness.postgres import Postgres, PostgresStandby
from harness.programs import MissingProgram
from harness.proxy import Proxy
from harness.rabbitmq import RabbitMQ
from harness.rabbitmq_cluster import RabbitMQCluster

__all__ = [
    "MissingProgram",
    "PgBouncer",
    "Postgres",
    "PostgresStandby",
    "Proxy",
    "RabbitMQ",
    "RabbitMQCluster",
]
