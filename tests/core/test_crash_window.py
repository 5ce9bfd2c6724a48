"""A crash repeats the jobs that a worker holds, so their number is bounded by its throughput."""

import pytest

from sendoff.core.prefetch import PrefetchController

CONCURRENCY = 20
ROUND_TRIP_SECONDS = 0.01


@pytest.mark.parametrize("jobs_per_second", [100, 2000, 20_000, 200_000])
def test_worker_holds_100_ms_of_work_beyond_its_slots(jobs_per_second):
    controller = PrefetchController(CONCURRENCY)
    jobs_per_round_trip = int(jobs_per_second * ROUND_TRIP_SECONDS)
    buffered_count = finished_count = 0
    held_counts = []
    for round_trip in range(200):
        now = round_trip * ROUND_TRIP_SECONDS
        controller.update_throughput(now, finished_count, finished_count / jobs_per_second)
        buffered_count += controller.get_claim_size(0, buffered_count, 1, controller.prefetch)
        held_counts.append(buffered_count)
        run_count = min(buffered_count, jobs_per_round_trip)
        buffered_count -= run_count
        finished_count += run_count
    assert finished_count > 150 * jobs_per_round_trip
    # The throughput is sampled once for each round trip.
    assert max(held_counts) <= jobs_per_second // 10 + jobs_per_round_trip + CONCURRENCY
