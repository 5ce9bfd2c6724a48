"""Configures and reads partitions on PostgreSQL, through partitions.sql."""

from collections.abc import Sequence
from typing import override

from msgspec import json

from sendoff.core.partitions import PartitionOverride, PartitionSample, PartitionStates
from sendoff.runtime.operations import Operation
from sendoff.stores.postgres.base import PostgresStoreBase
from sendoff.stores.transactions import TransactionAdapter


class PostgresPartitionStore(PostgresStoreBase):
    """Implements `PartitionStore`."""

    @override
    def update_partition(self, queue: str, key: str, override: PartitionOverride) -> None:
        self._call_function("update_partition", {"queue": queue, "key": key, "override": override})

    @override
    def update_partition_in_transaction(
        self, transaction: TransactionAdapter, queue: str, key: str, override: PartitionOverride
    ) -> Operation[None]:
        request = {"queue": queue, "key": key, "override": override}
        yield from self._call_in_transaction(transaction, "update_partition", request)

    @override
    def sample_partitions(self, queue: str, sample_size: int) -> PartitionSample:
        request = {"queue": queue, "sample_size": sample_size}
        return json.decode(self._call_function("sample_partitions", request), type=PartitionSample)

    @override
    def read_partitions(self, queue: str, keys: Sequence[str], count_limit: int) -> PartitionStates:
        request = {"queue": queue, "keys": keys, "count_limit": count_limit}
        return json.decode(self._call_function("read_partitions", request), type=PartitionStates)
