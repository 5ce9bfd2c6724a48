"""Passes consecutive job ids to a statement as a range.

SQLite scans a range in one pass. For a list, it builds a temporary index and seeks each id.
"""

from collections.abc import Sequence
from functools import cache

from sendoff.stores.sqlite.sql import SQL, encode_json
from sendoff.stores.transactions import Query, TransactionAdapter


def build_id_query(
    adapter: TransactionAdapter, statement_name: str, ids: Sequence[int], /, **parameters: object
) -> Query:
    """Return the query for a statement that includes `in_id_list` or `jobs_in_id_list`."""
    if ids and list(ids) == list(range(ids[0], ids[0] + len(ids))):
        bounds = {"first_id": ids[0], "last_id": ids[-1]}
        return Query(adapter, _build_range_statement(statement_name), parameters | bounds)
    return Query(adapter, SQL[statement_name], parameters | {"ids": encode_json(ids)})


@cache
def _build_range_statement(statement_name: str) -> str:
    sql = SQL[statement_name].replace(SQL["in_id_list"], SQL["in_id_range"])
    return sql.replace(SQL["jobs_in_id_list"], SQL["jobs_in_id_range"])
