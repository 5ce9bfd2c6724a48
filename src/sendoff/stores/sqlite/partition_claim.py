"""Selects a queue's ready jobs round-robin by partition, within each partition's limits."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import chain, zip_longest

from msgspec import Struct, json

from sendoff.core.claim import MAX_CLAIM_BYTES
from sendoff.core.partitions import SCAN_RESUME_DELAY, PartitionState, get_cursor_after
from sendoff.core.queue import QueueConfig
from sendoff.core.rate_limit import Quota
from sendoff.stores.sqlite import task_index
from sendoff.stores.sqlite.session import Session
from sendoff.stores.sqlite.sql import encode_json


class _ReadyJob(Struct, array_like=True, gc=False):
    """A candidate for a claim from a partitioned queue."""

    id: int
    size: int
    wait_microseconds: int
    partition_key: str


_decode_partitions = json.Decoder(list[PartitionState]).decode
_decode_pages = json.Decoder(list[list[_ReadyJob]]).decode


class PartitionSelection:
    """The jobs of one claim. `parameters` are those of the fragment `is_claimable`, and `now`.

    `select_jobs` only reads, so it needs no write lock.
    """

    def __init__(
        self, session: Session, config: QueueConfig, parameters: Mapping[str, object], cursor: str
    ) -> None:
        self.jobs: list[_ReadyJob] = []
        self.cursor = cursor
        self.has_more = False
        # Seconds after which another claim may find a job that this one could not.
        self.retry_delays: list[float] = []
        self._session = session
        self._statement_suffix = task_index.get_statement_suffix(session)
        self._config = config
        self._parameters = parameters
        self._partitions: dict[str, tuple[PartitionState, Quota]] = {}

    def select_jobs(self, limit: int, max_skipped_count: float) -> None:
        """Select up to `limit` jobs. It skips at most `max_skipped_count` partitions."""
        resume_cursor = self._find_eligible_partitions(limit, max_skipped_count)
        candidates, byte_count = self._read_jobs(limit), 0
        for job in candidates[:limit]:
            byte_count += job.size
            if self.jobs and byte_count > MAX_CLAIM_BYTES:
                break
            self.jobs.append(job)
        self.has_more |= len(candidates) >= limit or len(candidates) > len(self.jobs)
        if resume_cursor is not None and len(self.jobs) >= len(self._partitions):
            self.cursor = resume_cursor
        elif self.jobs:
            self.cursor = get_cursor_after(self.jobs[-1].partition_key)

    def consume_tokens(self) -> None:
        """Remove a token from its partition's bucket for each selected job."""
        for key, job_count in Counter(job.partition_key for job in self.jobs).items():
            partition, quota = self._partitions[key]
            if quota.tokens is not None:
                tokens = quota.tokens - job_count
                burst = partition.resolve_limits(self._config)["burst"] or 0
                self._session.execute(
                    "upsert_bucket",
                    **self._parameters,
                    key=key,
                    tokens=tokens,
                    full_in=(burst - tokens) / quota.refill,
                )

    def _find_eligible_partitions(self, limit: int, max_skipped_count: float) -> str | None:
        """Find up to `limit` partitions with a quota. Returns a cursor if it stops early."""
        skipped_count = 0
        # The quota of any partition that has a key, but no override, bucket or running job.
        default_quota = PartitionState("any").compute_quota(self._config, limit)
        for partition in self._scan_partitions(limit):
            if len(self._partitions) == limit:
                break
            if skipped_count >= max_skipped_count:
                self.retry_delays.append(SCAN_RESUME_DELAY)
                return partition.key
            is_default = partition.key and partition == PartitionState(partition.key)
            quota = default_quota if is_default else partition.compute_quota(self._config, limit)
            if "paused" in partition.override:
                skipped_count += 1
            elif quota.start_count:
                self._partitions[partition.key] = partition, quota
            else:
                skipped_count += 1
                self.has_more = True
                if quota.tokens is not None and quota.tokens < 1:
                    self.retry_delays.append((1 - quota.tokens) / quota.refill)
        return None

    def _scan_partitions(self, page_size: int) -> Iterator[PartitionState]:
        """Yield each partition that has a claimable job, from the cursor and wrapping around."""
        response = self._session.execute("count_running_by_partition", **self._parameters)
        running_counts = json.decode(response, type=dict[str, int])
        page_size += 1
        for start, stop in ((self.cursor, None), ("", self.cursor)):
            while True:
                response = self._session.execute(
                    "scan_partitions" + self._statement_suffix,
                    **self._parameters,
                    start=start,
                    stop=stop,
                    limit=page_size,
                )
                page = _decode_partitions(response)
                for partition in page:
                    partition.running_count = running_counts.get(partition.key, 0)
                    yield partition
                if len(page) < page_size:
                    break
                start, page_size = get_cursor_after(page[-1].key), page_size * 2

    def _read_jobs(self, limit: int) -> list[_ReadyJob]:
        """Return jobs in round-robin order. Each pass divides the rest of `limit` equally."""
        jobs: list[_ReadyJob] = []
        quotas = {key: quota.start_count for key, (_, quota) in self._partitions.items()}
        offset = 0
        while quotas and len(jobs) < limit:
            share = -((len(jobs) - limit) // len(quotas))
            limits = {key: min(share, quota - offset) for key, quota in quotas.items()}
            pages = self._read_partitions(limits, offset)
            jobs += filter(None, chain.from_iterable(zip_longest(*pages.values())))
            self.has_more |= any(offset + len(pages[key]) == quotas[key] for key in quotas)
            offset += share
            quotas = {
                key: quota
                for key, quota in quotas.items()
                if len(pages[key]) == share and quota > offset
            }
        return jobs

    def _read_partitions(self, limits: dict[str, int], offset: int) -> dict[str, list[_ReadyJob]]:
        """Return the jobs from `offset` of each partition in `limits`, in the same order."""
        # LIMIT cannot depend on a row, so each limit needs a statement.
        keys_by_limit = defaultdict(list)
        for key, limit in limits.items():
            keys_by_limit[limit].append(key)
        pages: dict[str, list[_ReadyJob]] = {}
        for limit, keys in keys_by_limit.items():
            response = self._session.execute(
                "select_partition_jobs" + self._statement_suffix,
                **self._parameters,
                keys=encode_json(keys),
                offset=offset,
                limit=limit,
            )
            pages.update(zip(keys, _decode_pages(response), strict=True))
        return {key: pages[key] for key in limits}
