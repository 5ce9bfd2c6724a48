"""How long a search takes to find one email address among a million jobs. For Sendoff only."""

import math
import time
from contextlib import closing
from dataclasses import dataclass
from itertools import batched

import sendoff
from benchmarks.subjects import SubjectConfig
from benchmarks.workloads import Metrics, Workload

ENQUEUE_BATCH_SIZE = 10_000


@dataclass(frozen=True)
class Search(Workload):
    """Searches for the oldest job, in the history if `is_drained`, or else while stored."""

    is_drained: bool
    job_count: int = 1_000_000

    def measure(self, config: SubjectConfig, url: str, scale: float) -> Metrics:
        with closing(sendoff.App(url)) as app:

            @app.task(name="shop.send_receipt")
            async def send_receipt(order_id: int, address: str) -> None: ...

            numbers = range(math.ceil(self.job_count * scale))
            for batch in batched(numbers, ENQUEUE_BATCH_SIZE, strict=False):
                app.enqueue_many(send_receipt.job(number, get_address(number)) for number in batch)
            if self.is_drained:
                app.drain()
        # A new App, so that the time includes connecting.
        with closing(sendoff.App(url)) as app:
            started_at = time.perf_counter()
            jobs = app.search_jobs(get_address(0))
            seconds = time.perf_counter() - started_at
        actual = [(job.id, job.state) for job in jobs]
        if actual != [(1, "done" if self.is_drained else "ready")] or jobs.is_partial:
            raise AssertionError(f"the search returned {actual}, with is_partial={jobs.is_partial}")
        return {"seconds": seconds}


def get_address(number: int) -> str:
    return f"customer.{number}@example.com"
