"""The store role that configures and lists partitions."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Protocol

from sendoff.core.partitions import (
    PartitionOverride,
    PartitionSample,
    PartitionStates,
    PartitionStatus,
)
from sendoff.runtime.operations import Operation
from sendoff.stores.transactions import TransactionAdapter

SAMPLE_SIZE = 500
# A listing first counts up to SCREENING_COUNT_LIMIT ready jobs of each sampled partition, and then
# up to EXACT_COUNT_LIMIT of those that it selects.
SCREENING_COUNT_LIMIT = 100
EXACT_COUNT_LIMIT = 5000


class PartitionStore(Protocol):
    """Stores partitions' overrides and reads their state, at a cost that no backlog increases."""

    @abstractmethod
    def update_partition(self, queue: str, key: str, override: PartitionOverride) -> None:
        """Merge `override` into the stored one, whose row is deleted if it becomes empty."""

    @abstractmethod
    def update_partition_in_transaction(
        self, transaction: TransactionAdapter, queue: str, key: str, override: PartitionOverride
    ) -> Operation[None]:
        """Like `update_partition`, in the application's `transaction`."""

    @abstractmethod
    def sample_partitions(self, queue: str, sample_size: int) -> PartitionSample:
        """Read `sample_size` evenly spaced job ids, and list up to that many keys of each kind.

        The kinds are: with ready jobs, with running jobs, with a token bucket, and paused.
        """

    @abstractmethod
    def read_partitions(self, queue: str, keys: Sequence[str], count_limit: int) -> PartitionStates:
        """Return the state of each of `keys`, counting up to `count_limit` of its ready jobs."""

    def get_partition(self, queue: str, key: str) -> PartitionStatus:
        """Return the status of one partition, even if it has no jobs and no override."""
        return self._read_statuses(queue, [key], EXACT_COUNT_LIMIT)[0]

    def list_partitions(self, queue: str, limit: int = 10) -> list[PartitionStatus]:
        """Return the `limit` largest, throttled and paused partitions each, largest first."""
        sample = self.sample_partitions(queue, SAMPLE_SIZE)
        if not (keys := sorted({*sample.keys, *sample.estimated_counts})):
            return []

        def rank_partitions(keys: Sequence[str], count_limit: int) -> list[PartitionStatus]:
            statuses = self._read_statuses(queue, keys, count_limit)
            for status in statuses:
                if status.estimated:
                    estimate = round(sample.estimated_counts.get(status.key, 0))
                    status.ready = max(status.ready, estimate)
            return sorted(statuses, key=lambda status: (-status.ready, -status.running, status.key))

        ranked = rank_partitions(keys, SCREENING_COUNT_LIMIT)
        selections = (
            [status.key for status in ranked if status.ready or status.running],
            [status.key for status in ranked if status.throttled_by],
            [status.key for status in ranked if status.paused],
        )
        selected_keys = {key for selection in selections for key in selection[:limit]}
        return rank_partitions(sorted(selected_keys), EXACT_COUNT_LIMIT)

    def _read_statuses(
        self, queue: str, keys: Sequence[str], count_limit: int
    ) -> list[PartitionStatus]:
        states = self.read_partitions(queue, keys, count_limit)
        return [
            state.build_status(queue, states.config, count_limit) for state in states.partitions
        ]
