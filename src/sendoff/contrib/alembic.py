"""Applies Sendoff's migrations in an Alembic revision, and hides its tables from autogenerate."""

from alembic import op

from sendoff.errors import ConfigurationError
from sendoff.runtime.operations import run_operation
from sendoff.stores.schema import build_postgres_statement
from sendoff.stores.sqlite import schema
from sendoff.stores.transactions import adapt_transaction

__all__ = ["include_name", "upgrade"]


def upgrade() -> None:
    """Create Sendoff's schema, or bring it up to date. Call it in a revision's `upgrade`."""
    context = op.get_context()
    if context.dialect.name == "postgresql":
        _execute(build_postgres_statement())
    elif context.dialect.name != "sqlite":
        raise ConfigurationError(f"Sendoff has no store for {context.dialect.name}")
    elif context.as_sql:
        # A SQLite script cannot depend on the stored version. First use creates the other tables.
        _execute(schema.CREATE_VERSION_TABLE)
    else:
        run_operation(schema.migrate(adapt_transaction(op.get_bind()), upgrade_existing=True))


def include_name(name: str | None, kind: str, parents: object) -> bool:
    """Exclude Sendoff's schema and tables. Pass this function to `context.configure`."""
    if kind == "schema":
        return name != "sendoff"
    return not (kind == "table" and (name or "").startswith("sendoff_"))


def _execute(sql: str) -> None:
    # op.execute would parse :word as a parameter, and in offline mode may double each %.
    context = op.get_context()
    if context.as_sql:
        context.impl.static_output(sql.strip().removesuffix(";") + ";")
    else:
        op.get_bind().exec_driver_sql(sql, execution_options={"no_parameters": True})
