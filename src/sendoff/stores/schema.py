"""The schema version, and the SQL scripts that create or upgrade a store.

Version N is the result of the first N migrations. PostgreSQL's functions and request types hold no
data, so only their latest form is kept, and every upgrade replaces them.
"""

from pathlib import Path

from msgspec import Struct

from sendoff.errors import SchemaError

SCHEMA_VERSION = 2

# The files of postgres/functions, in load order. PostgreSQL checks the body of a function in
# LANGUAGE sql when it is created, so such a function comes after those that it calls.
POSTGRES_FUNCTION_FILES = (
    "types",
    "common",
    "capacity",
    "queues",
    "enqueue",
    "public",
    "ordering",
    "key_leases",
    "transitions",
    "history",
    "debounce",
    "partitions",
    "partition_status",
    "claim",
    "queue_lifecycle",
    "workers",
    "maintenance",
    "schedules",
    "metadata",
    "leases",
    "messages",
    "subscriptions",
    "cancellation",
    "lifecycle",
    "workflow_steps",
    "workflow_events",
    "failure_callbacks",
    "queries",
    "statistics",
)

_MIGRATION_LOCK = "pg_advisory_xact_lock(hashtextextended('sendoff migrate', 0))"
_STORES_DIRECTORY = Path(__file__).parent


class SchemaVersion(Struct):
    """The row of a store's `schema` table."""

    version: int
    # The lowest SCHEMA_VERSION that may use the store. Release 0.1 reads the column by this name.
    oldest_code: int
    # Why the store accepts no work, if `sendoff move` has fenced it.
    refusal: str | None = None

    def check_compatible(self, store_name: str) -> None:
        """Raise `SchemaError` if the stored schema is too old, too new or fenced."""
        if self.refusal:
            raise SchemaError(self.refusal)
        if self.oldest_code > SCHEMA_VERSION:
            raise SchemaError(
                f"the schema of {store_name} is version {self.version}, too new for this code, "
                f"which knows version {SCHEMA_VERSION}: upgrade the sendoff package"
            )
        if self.version < SCHEMA_VERSION:
            raise SchemaError(
                f"the schema of {store_name} is version {self.version}, and this code needs "
                f"version {SCHEMA_VERSION}: run `sendoff migrate`, and then restart processes of "
                "older releases"
            )


def build_sqlite_script(after: int) -> str:
    """Return the script that upgrades schema version `after`, which is 0 for a new store."""
    migrations = _read_scripts("sqlite/migrations")
    if after == 0:
        return migrations[-1].partition("-- section: schema\n")[2].partition("-- section: ")[0]
    return "\n".join(migrations[after:])


def build_postgres_script() -> str:
    """Return the upgrade statement in a transaction that sees a concurrent upgrade's commit."""
    return f"BEGIN ISOLATION LEVEL READ COMMITTED;\n{build_postgres_statement()};\nCOMMIT;"


def build_postgres_statement() -> str:
    """Return one statement that applies the missing migrations in the caller's transaction."""
    create_schema, lock_tables = _read_scripts("postgres/upgrade")
    migrations = _read_scripts("postgres/migrations")
    # create_schema replaces this statement, which a role that only owns the schema may not run.
    migrations[0] = migrations[0].removeprefix("CREATE SCHEMA IF NOT EXISTS sendoff;")
    functions = [
        (_STORES_DIRECTORY / f"postgres/functions/{name}.sql").read_text("utf-8")
        for name in POSTGRES_FUNCTION_FILES
    ]
    steps = [
        ("stored = 0", create_schema),
        (f"stored BETWEEN 1 AND {SCHEMA_VERSION - 1}", lock_tables),
        *((f"stored < {number}", sql) for number, sql in enumerate(migrations, 1)),
        (f"stored < {SCHEMA_VERSION}", "\n".join(functions)),
    ]
    return "\n".join(
        [
            f"DO $upgrade$ DECLARE stored integer := 0; BEGIN PERFORM {_MIGRATION_LOCK};",
            "IF EXISTS (SELECT FROM pg_tables",
            "WHERE schemaname = 'sendoff' AND tablename = 'schema')",
            "THEN SELECT version INTO stored FROM sendoff.schema; END IF;",
            *(
                f"IF {condition} THEN EXECUTE $step$\n{sql}$step$; END IF;"
                for condition, sql in steps
            ),
            "END $upgrade$",
        ]
    )


def read_postgres_lock_script() -> str:
    """Return the statement that locks every table, and that cannot be part of a deadlock."""
    return (_STORES_DIRECTORY / "postgres/upgrade/lock_tables.sql").read_text("utf-8")


def _read_scripts(directory: str) -> list[str]:
    return [
        path.read_text("utf-8") for path in sorted((_STORES_DIRECTORY / directory).glob("*.sql"))
    ]
