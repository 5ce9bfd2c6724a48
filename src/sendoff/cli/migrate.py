"""`sendoff migrate`: creates or upgrades the schema."""

from sendoff.app.client import Client, get_state
from sendoff.cli.loading import require_durable
from sendoff.cli.options import AsJson, Flag, Url
from sendoff.cli.output import print_json
from sendoff.stores.backends import parse_store_url
from sendoff.stores.schema import build_postgres_script, build_sqlite_script


def migrate_schema(*, url: Url = None, sql: Flag = False, as_json: AsJson = False) -> None:
    """Create the store, or upgrade its schema. Stop processes of older releases first.

    Parameters
    ----------
    sql
        Print the SQL that creates the schema (on PostgreSQL, or upgrades it), without connecting.
    """
    if sql and (backend := parse_store_url(url).backend) != "memory":
        print(build_sqlite_script(0) if backend == "sqlite" else build_postgres_script())
        return
    client = Client(url)
    require_durable(client)
    store = get_state(client).store
    before, after = store.get_version(), store.migrate()
    after.check_compatible(store.display_name)
    if as_json:
        print_json(
            {"store": store.display_name, "from": before and before.version, "to": after.version}
        )
    else:
        result = "is up to date" if before == after else "was upgraded" if before else "was created"
        print(f"The schema of {store.display_name} {result}: version {after.version}.")
