"""Stores partitions' overrides, and reads their state."""

from collections.abc import Sequence

from msgspec import json

from sendoff.core.partitions import PartitionOverride, PartitionSample, PartitionStates
from sendoff.runtime.operations import Operation
from sendoff.stores.sqlite.session import Session
from sendoff.stores.sqlite.sql import SQL, encode_json
from sendoff.stores.transactions import Query, TransactionAdapter


def update_partition(
    adapter: TransactionAdapter, queue: str, key: str, override: PartitionOverride
) -> Operation[None]:
    """Merge `override` into the stored one, and delete the row if it becomes empty."""
    partition = {"queue": queue, "key": key}
    yield Query(adapter, SQL["upsert_override"], partition | {"override": encode_json(override)})
    yield Query(adapter, SQL["delete_empty_override"], partition)
    yield Query(adapter, SQL["insert_overridden_queue"], partition)


def sample_partitions(session: Session, queue: str, sample_size: int) -> PartitionSample:
    """Implement `PartitionStore.sample_partitions`."""
    response = session.execute("sample_partitions", queue=queue, sample_size=sample_size)
    return json.decode(response, type=PartitionSample)


def read_partitions(
    session: Session, queue: str, keys: Sequence[str], count_limit: int, now: float
) -> PartitionStates:
    """Implement `PartitionStore.read_partitions`."""
    response = session.execute(
        "read_partitions", queue=queue, keys=encode_json(keys), count_limit=count_limit, now=now
    )
    return json.decode(response, type=PartitionStates)
