"""Reads and writes metadata entries, including the subscriptions."""

from collections.abc import Mapping

from msgspec import json

from sendoff.core.message_move import (
    SUBSCRIPTIONS,
    MetadataSection,
    SubscriptionPlanner,
    SubscriptionUpdate,
)
from sendoff.runtime.operations import Operation, run_operation
from sendoff.stores.roles import MAX_KEY
from sendoff.stores.sqlite import ordering
from sendoff.stores.sqlite.session import Session
from sendoff.stores.sqlite.sql import SQL, encode_json
from sendoff.stores.transactions import Query, TransactionAdapter


def read_entries(
    adapter: TransactionAdapter, section: str, start: str, stop: str, now: float
) -> Operation[MetadataSection]:
    """Return the entries of `section` for which `start <= key < stop`."""
    parameters = {"section": section, "start": start, "stop": stop, "now": now}
    return json.decode(
        (yield Query(adapter, SQL["read_entries"], parameters)), type=MetadataSection
    )


def get_revision(session: Session, section: str) -> int:
    """Return the revision of `section`."""
    return int(session.execute("get_revision", section=section))


def write_entries(
    session: Session, section: str, entries: Mapping[str, str | None], expected_revision: int | None
) -> bool:
    """Set `entries`. Returns False instead if `expected_revision` is given and is not current."""
    if expected_revision is not None and expected_revision != get_revision(session, section):
        return False
    run_operation(_replace_entries(session.adapter, section, entries))
    return True


def update_subscriptions(
    adapter: TransactionAdapter, update: SubscriptionUpdate
) -> Operation[None]:
    """Write the entries of `update`, and regroup its subscribers' deliveries."""
    yield from _replace_entries(adapter, update.section, update.entries)
    if update.subscribers:
        yield from ordering.regroup_deliveries(adapter, update.subscribers)


def apply_subscription_plan(
    adapter: TransactionAdapter, plan: SubscriptionPlanner
) -> Operation[None]:
    """Take the write lock, call `plan` with the stored subscriptions, and write its update."""
    yield Query(adapter, SQL["acquire_write_lock"], {})
    if update := plan((yield from read_entries(adapter, SUBSCRIPTIONS, "", MAX_KEY, now=0))):
        yield from update_subscriptions(adapter, update)


def _replace_entries(
    adapter: TransactionAdapter, section: str, entries: Mapping[str, str | None]
) -> Operation[None]:
    parameters = {"section": section, "entries": encode_json(entries)}
    for statement_name in ("increment_revision", "delete_entries", "insert_entries"):
        yield Query(adapter, SQL[statement_name], parameters)
