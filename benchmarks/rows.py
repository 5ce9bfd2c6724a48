"""The comparisons. A row is a command-line name for one or more lines of the table."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from benchmarks.comparison import Comparison, Target
from benchmarks.subjects import Handler, SubjectConfig
from benchmarks.subjects.variants import SubjectVariant
from benchmarks.trials import Trial
from benchmarks.workloads import Workload
from benchmarks.workloads.django_orm import DjangoWrite
from benchmarks.workloads.drain import Drain, HeldKeyDrain
from benchmarks.workloads.enqueue import Enqueue
from benchmarks.workloads.idle import IdleCost, Latency
from benchmarks.workloads.memory import EnqueueAndRun
from benchmarks.workloads.search import Search
from benchmarks.workloads.snapshot import SnapshotDrain
from benchmarks.workloads.sqlalchemy_orm import SqlalchemyWrite
from benchmarks.workloads.steady_load import SteadyLoad
from benchmarks.workloads.workflows import STEP_COUNT, FanOut, StepDrain

POSTGRES = SubjectConfig("sendoff", "postgres")
POSTGRES_SYNC = SubjectConfig("sendoff", "postgres", handler="sync")
SQLITE = SubjectConfig("sendoff", "sqlite")
SQLITE_SYNC = SubjectConfig("sendoff", "sqlite", handler="sync")
PGQUEUER = SubjectConfig("pgqueuer", "postgres")
PROCRASTINATE = SubjectConfig("procrastinate", "postgres")
HUEY = SubjectConfig("huey", "sqlite", handler="sync")
GRAPHILE = SubjectConfig("graphile", "postgres")
DRAMATIQ = SubjectConfig("dramatiq", "rabbitmq", handler="sync")
CELERY = SubjectConfig("celery", "rabbitmq", handler="sync")
MEMORY = SubjectConfig("sendoff", "memory", handler="sync")
IN_MEMORY = (
    SubjectConfig("huey", "memory", handler="sync"),
    SubjectConfig("dramatiq", "memory", handler="sync"),
    SubjectVariant("pgqueuer", "memory", class_path="pgqueuer:InMemory"),
)
CHARTED_ROWS = ("drain", "many-keys", "bulk", "enqueue", "latency", "sqlite-drain", "memory")

MANY_KEYS = 1_000
# More keys than any backlog has jobs, so that every job has its own key.
UNIQUE_KEYS = 10**12
PARTITION_COUNT = 1_000
LARGE_PARTITION_COUNT = 100_000


def compare_with_peer(
    title: str,
    workload: Workload,
    config: SubjectConfig,
    peer: SubjectConfig,
    target: Target | None = None,
    metric: str = "jobs/s",
) -> Comparison:
    """Compare Sendoff with `peer` on the same workload."""
    return Comparison(title, Trial(config, workload), Trial(peer, workload), target, metric)


def compare_held_key(store: str, config: SubjectConfig) -> Comparison:
    return Comparison(
        f"{store} drain over {MANY_KEYS:,} keys, "
        f"{HeldKeyDrain.held_count:,} jobs behind a held key",
        Trial(config, HeldKeyDrain(keys=MANY_KEYS)),
        Trial(config, Drain(keys=MANY_KEYS)),
        Target(0.8),
        reference_label="no held key",
    )


def build_partition_trial(config: SubjectConfig, partition_count: int) -> Trial:
    variant = SubjectVariant(
        "sendoff", config.store, class_path="partitions:Partitioned", arguments=(partition_count,)
    )
    # The backlog starts with a job in every partition, and only grows.
    return Trial(variant, Drain(backlog=partition_count))


def compare_partitions(store: str, config: SubjectConfig, target: Target | None) -> Comparison:
    return Comparison(
        f"{store} drain over {PARTITION_COUNT:,} partitions with a limit",
        build_partition_trial(config, PARTITION_COUNT),
        Trial(config, Drain()),
        target,
        reference_label="plain drain",
    )


def compare_many_partitions(store: str, config: SubjectConfig, target: Target | None) -> Comparison:
    return Comparison(
        f"{store} drain over {LARGE_PARTITION_COUNT:,} partitions with a limit",
        build_partition_trial(config, LARGE_PARTITION_COUNT),
        build_partition_trial(config, PARTITION_COUNT),
        target,
        reference_label=f"{PARTITION_COUNT:,} partitions",
    )


def compare_statistics(store: str, config: SubjectConfig) -> Comparison:
    without_statistics = SubjectVariant(
        "sendoff", config.store, class_path="sendoff:WithoutStatistics"
    )
    trials = Trial(config, Drain()), Trial(without_statistics, Drain())
    return Comparison(f"{store} drain", *trials, Target(0.95), reference_label="no statistics")


def compare_history(title: str, config: SubjectConfig, workload: Workload) -> Comparison:
    without_history = SubjectVariant("sendoff", config.store, class_path="sendoff:WithoutHistory")
    trials = Trial(config, workload), Trial(without_history, workload)
    return Comparison(title, *trials, Target(0.9), reference_label="no history")


def compare_search(store: str, config: SubjectConfig) -> Comparison:
    return Comparison(
        f"{store} search of {Search.job_count:,} history records",
        Trial(config, Search(is_drained=True)),
        Trial(config, Search(is_drained=False)),
        Target(1, at_most=True, absolute=True),
        "seconds",
        "as many stored jobs",
    )


def compare_with_plain(
    title: str, class_name: str, workload: Workload, target: Target, reference_label: str
) -> Comparison:
    """Compare a class of `subjects.job_options` with the default settings, on PostgreSQL."""
    variant = SubjectVariant("sendoff", "postgres", class_path=f"job_options:{class_name}")
    trials = Trial(variant, workload), Trial(POSTGRES, workload)
    return Comparison(f"PostgreSQL {title}", *trials, target, reference_label=reference_label)


def compare_capacity(
    store: str, config: SubjectConfig, capacity: int, unbounded: Enqueue
) -> Comparison:
    return Comparison(
        f"{store} enqueue, capacity {capacity:,}",
        Trial(config, replace(unbounded, capacity=capacity)),
        Trial(config, unbounded),
        Target(0.5),
        reference_label="no capacity",
    )


def compare_capacities(store: str, config: SubjectConfig) -> list[Comparison]:
    return [
        compare_capacity(
            store, config, 100, Enqueue("sync", round_size=100, drain_each_round=True)
        ),
        compare_capacity(store, config, 1_000_000, Enqueue("sync")),
    ]


def compare_fan_out(store: str, config: SubjectConfig) -> list[Comparison]:
    def compare_subscribers(
        subscribers: int, title: str, target: Target | None = None
    ) -> Comparison:
        variant = SubjectVariant(
            "sendoff", config.store, class_path="events:FanOut", arguments=(subscribers,)
        )
        trials = Trial(variant, Drain()), Trial(config, Drain())
        return Comparison(
            f"{store} deliveries to {title}", *trials, target, reference_label="plain drain"
        )

    return [
        compare_subscribers(1, "1 subscriber"),
        compare_subscribers(10, "10 subscribers", Target(0.5)),
    ]


def compare_workflow_steps(handler: Handler) -> Comparison:
    def build_variant(subject: str, class_path: str, handler: Handler) -> SubjectVariant:
        arguments = (STEP_COUNT,)
        return SubjectVariant(
            subject, "postgres", handler, class_path=class_path, arguments=arguments
        )

    return compare_with_peer(
        f"PostgreSQL workflows of {STEP_COUNT} steps, {handler}",
        StepDrain(),
        build_variant("sendoff", "workflows:StepWorkflows", handler),
        build_variant("dbos", "dbos:DBOS", "sync"),
        Target(10),
        "steps/s",
    )


def compare_workflow_fan_out(
    store: str, config: SubjectConfig, target: Target | None
) -> Comparison:
    variant = SubjectVariant("sendoff", config.store, class_path="workflows:FanOutWorkflow")
    return Comparison(
        f"{store} fan-out and fan-in of {FanOut.child_count:,} children",
        Trial(variant, FanOut()),
        Trial(config, Drain()),
        target,
        reference_label="plain drain",
    )


def compare_rabbitmq(store: str, config: SubjectConfig) -> Comparison:
    backlog = 30_000
    return Comparison(
        f"{store} outbox to RabbitMQ to inbox, over {MANY_KEYS:,} keys",
        Trial(
            SubjectVariant("sendoff", config.store, class_path="events:OverRabbitMQ"),
            Drain(MANY_KEYS, backlog),
        ),
        Trial(
            SubjectVariant("sendoff", "sqlite", class_path="bare_amqp:BareAmqp"),
            Drain(backlog=backlog),
        ),
        Target(0.8),
        reference_label="bare aio-pika",
    )


def compare_with_orm_row(
    title: str, config: SubjectConfig, write: Callable[..., Workload]
) -> Comparison:
    job, row = (Trial(config, write(kind)) for kind in ("job", "row"))
    return Comparison(
        title, job, row, Target(1.5, at_most=True), "µs each", reference_label="one ORM row"
    )


def compare_django(store: str, config: SubjectConfig) -> list[Comparison]:
    return [
        compare_with_orm_row(
            f"{store} enqueue through Django, {'in atomic()' if atomic else 'autocommit'}",
            config,
            partial(DjangoWrite, atomic=atomic),
        )
        for atomic in (False, True)
    ]


def compare_sqlalchemy(store: str, config: SubjectConfig, *drivers: str) -> list[Comparison]:
    return [
        compare_with_orm_row(
            f"{store} enqueue through SQLAlchemy on {driver}",
            config,
            partial(SqlalchemyWrite, driver=driver),
        )
        for driver in drivers
    ]


def compare_hub(store: str, config: SubjectConfig) -> Comparison:
    over_broker = compare_rabbitmq(store, config).trial
    return Comparison(
        f"{store} outbox to hub to inbox, over {MANY_KEYS:,} keys",
        Trial(
            SubjectVariant("sendoff", config.store, class_path="hub:OverHub"), over_broker.workload
        ),
        over_broker,
        Target(1),
        reference_label="RabbitMQ",
    )


ROWS: dict[str, list[Comparison]] = {
    "drain": [
        compare_with_peer("PostgreSQL drain, async handler", Drain(), POSTGRES, peer, target)
        for peer, target in ((PGQUEUER, Target(4)), (GRAPHILE, Target(2)))
    ],
    "workflow-steps": [compare_workflow_steps("sync"), compare_workflow_steps("async")],
    "workflow-children": [compare_workflow_fan_out("PostgreSQL", POSTGRES, Target(0.35))],
    "broker": [
        compare_with_peer("PostgreSQL drain, beside a broker's", Drain(), POSTGRES, peer)
        for peer in (DRAMATIQ, CELERY)
    ],
    "payload": [
        compare_with_peer(
            "PostgreSQL drain, 10 kB payloads",
            Drain(),
            replace(POSTGRES, text_size=10_000),
            replace(peer, text_size=10_000),
            Target(2),
        )
        for peer in (PGQUEUER, GRAPHILE)
    ],
    "failures": [
        compare_with_plain(
            "drain, every job fails once", "FailingOnce", Drain(), Target(0.18), "plain drain"
        )
    ],
    "rate": [
        compare_with_plain(
            "drain, rate far above the load", "RateLimited", Drain(), Target(0.5), "plain drain"
        )
    ],
    "steady": [
        compare_with_peer(
            f"PostgreSQL steady load of {rate:,} jobs/s, server and worker",
            SteadyLoad(rate),
            POSTGRES,
            peer,
            Target(bound, at_most=True),
            "CPU µs a job",
        )
        for rate in (200, 1000)
        for peer, bound in ((PGQUEUER, 0.33), (GRAPHILE, 1))
    ],
    "drain-sync": [
        Comparison(
            "PostgreSQL drain, sync handler",
            Trial(POSTGRES_SYNC, Drain()),
            Trial(POSTGRES, Drain()),
            Target(0.5),
            reference_label="async handler",
        )
    ],
    "many-keys": [
        compare_with_peer(
            f"PostgreSQL drain over {MANY_KEYS:,} keys",
            Drain(keys=MANY_KEYS),
            POSTGRES,
            peer,
            target,
        )
        for peer, target in ((PROCRASTINATE, Target(25)), (GRAPHILE, Target(2)))
    ],
    "one-key": [
        compare_with_peer(
            "PostgreSQL drain of one key", Drain(keys=1), POSTGRES, PROCRASTINATE, Target(8)
        )
    ],
    "own-key": [
        Comparison(
            "PostgreSQL drain, every job with its own key",
            Trial(POSTGRES, Drain(keys=UNIQUE_KEYS)),
            Trial(POSTGRES, Drain(keys=MANY_KEYS)),
            Target(0.5),
            reference_label=f"{MANY_KEYS:,} keys",
        )
    ],
    "held-key": [compare_held_key("PostgreSQL", POSTGRES)],
    "partitions": [compare_partitions("PostgreSQL", POSTGRES, Target(0.5))],
    "many-partitions": [compare_many_partitions("PostgreSQL", POSTGRES, Target(0.5))],
    "statistics": [
        compare_statistics("PostgreSQL", POSTGRES),
        compare_statistics("SQLite", SQLITE),
    ],
    "history": [
        compare_history("PostgreSQL drain", POSTGRES, Drain()),
        compare_history("PostgreSQL drain of one key", POSTGRES, Drain(keys=1)),
        compare_history("SQLite drain", SQLITE, Drain()),
        compare_history("SQLite drain of one key", SQLITE, Drain(keys=1)),
    ],
    "search": [compare_search("PostgreSQL", POSTGRES), compare_search("SQLite", SQLITE)],
    "snapshot": [
        Comparison(
            f"PostgreSQL drain of {SnapshotDrain.backlog:,} jobs, old snapshot and late commits",
            Trial(POSTGRES, SnapshotDrain()),
            Trial(POSTGRES, Drain()),
            Target(0.8),
            reference_label="usual drain",
        )
    ],
    "bulk": [
        compare_with_peer("PostgreSQL bulk enqueue", Enqueue("bulk"), POSTGRES, peer, target)
        for peer, target in ((PGQUEUER, None), (GRAPHILE, Target(2.4)))
    ],
    "bulk-options": [
        compare_with_plain(
            "bulk enqueue, options that differ from job to job",
            "VariedOptions",
            Enqueue("bulk"),
            Target(0.6),
            "equal options",
        )
    ],
    "enqueue": [
        Comparison(
            f"PostgreSQL enqueue one at a time, {enqueue_mode}",
            Trial(POSTGRES, Enqueue(enqueue_mode)),
            Trial(PGQUEUER, Enqueue("async")),
            Target(1.5),
        )
        for enqueue_mode in ("sync", "async")
    ],
    "coroutines": [
        compare_with_peer(
            "PostgreSQL enqueue from 64 coroutines",
            Enqueue("64 coroutines", round_size=3_200),
            POSTGRES,
            PGQUEUER,
            Target(10),
        )
    ],
    "capacity": compare_capacities("PostgreSQL", POSTGRES),
    "django": compare_django("PostgreSQL", POSTGRES),
    "sqlalchemy": compare_sqlalchemy("PostgreSQL", POSTGRES, "psycopg", "asyncpg"),
    "latency": [
        compare_with_peer(
            "PostgreSQL idle latency",
            Latency("async"),
            POSTGRES,
            PGQUEUER,
            Target(0.55, at_most=True),
            metric,
        )
        for metric in ("p50 ms", "p99 ms")
    ],
    "fan-out": compare_fan_out("PostgreSQL", POSTGRES) + compare_fan_out("SQLite", SQLITE),
    "bus": [compare_rabbitmq("PostgreSQL", POSTGRES), compare_rabbitmq("SQLite", SQLITE)],
    "memory": [
        compare_with_peer("In memory, enqueue and run", EnqueueAndRun(), MEMORY, peer, target)
        for peer, target in zip(IN_MEMORY, map(Target, (1.5, 2, 2)), strict=True)
    ],
    "hub": [compare_hub("PostgreSQL", POSTGRES), compare_hub("SQLite", SQLITE)],
    "sqlite-drain": [
        Comparison(
            f"SQLite drain, {config.handler} handler",
            Trial(config, Drain()),
            Trial(HUEY, Drain()),
            Target(12),
        )
        for config in (SQLITE_SYNC, SQLITE)
    ],
    "sqlite-workflow-children": [compare_workflow_fan_out("SQLite", SQLITE, None)],
    "sqlite-held-key": [compare_held_key("SQLite", SQLITE)],
    "sqlite-partitions": [compare_partitions("SQLite", SQLITE, None)],
    "sqlite-many-partitions": [compare_many_partitions("SQLite", SQLITE, None)],
    "sqlite-enqueue": [
        compare_with_peer("SQLite enqueue one at a time", Enqueue("sync"), SQLITE, HUEY, Target(1))
    ],
    "sqlite-capacity": compare_capacities("SQLite", SQLITE),
    "sqlite-django": compare_django("SQLite", SQLITE),
    "sqlite-sqlalchemy": compare_sqlalchemy("SQLite", SQLITE, "pysqlite", "aiosqlite"),
    "sqlite-latency": [
        compare_with_peer(
            "SQLite idle latency",
            Latency("sync"),
            SQLITE_SYNC,
            HUEY,
            Target(0.1, at_most=True),
            "p50 ms",
        ),
        compare_with_peer(
            "SQLite idle worker",
            IdleCost(),
            SQLITE_SYNC,
            HUEY,
            Target(1, at_most=True, absolute=True),
            "% of a core",
        ),
    ],
}
