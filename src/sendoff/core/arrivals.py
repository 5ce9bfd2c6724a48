"""Estimates each queue's arrivals from successive job counts, so that enqueue counts nothing.

Arrivals equal the jobs that ended plus the increase in depth. Each arrival uses one job id, so the
number of new ids is an upper bound on the sum over all queues.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import cache

from msgspec import Struct

from sendoff.core.counters import QueueCounters
from sendoff.core.stats import StoreStats
from sendoff.core.validation import RESERVED_PREFIX

# Workers report outcomes with a delay. A deficit that lasts this many samples is attributed to
# cancelled jobs instead.
MAX_DEFICIT_COUNT = 3
MAX_SAMPLE_GAP = 30.0


# `rename` gives the keys under which the fields are stored, here and in `ArrivalState`.
class QueueSample(Struct, omit_defaults=True, rename={"deficits": "shortfalls"}):
    """One queue's depth and shed count at the last sample."""

    depth: float = 0
    shed: int = 0
    estimated: bool = False
    # For each consecutive sample, the decrease in depth that no reported outcome explains.
    deficits: list[float] = []


class ArrivalState(Struct, rename={"sampled_at": "at", "unmatched_ids": "spare_ids"}):
    """The state that `estimate_arrivals` carries from one sample to the next."""

    sampled_at: float = 0
    last_id: int | None = None
    # The number of ids not matched to an arrival. Some belong to uncommitted jobs.
    unmatched_ids: float = 0
    queues: dict[str, QueueSample] = {}


def estimate_arrivals(
    previous_state: ArrivalState,
    stats: StoreStats,
    ended_counts: Mapping[str, float],
    estimate_pending_jobs: Callable[[range], Mapping[str, float]],
) -> tuple[ArrivalState, dict[str, QueueCounters]]:
    """Return the new state, and each queue's arrivals and shed jobs since `previous_state`.

    `estimate_pending_jobs` returns how many jobs of an id range are unfinished in each queue.
    """
    new_ids = range((previous_state.last_id or 0) + 1, stats.last_id + 1)
    get_new_job_counts = cache(lambda: estimate_pending_jobs(new_ids))
    pending = [count for count in stats.counts if count.state not in ("dead", "done")]
    depths: Counter[str] = Counter()
    for count in pending:
        depths[count.queue] += count.job_count
    estimated_queues = {count.queue for count in pending if count.estimated}
    deep_queues = {count.queue for count in pending if count.estimated and count.state == "ready"}
    state, counters_by_queue = ArrivalState(stats.now, stats.last_id), {}
    # Messages leave the reserved queues without a reported outcome, so those are skipped.
    for queue in (queue for queue in stats.shed if not queue.startswith(RESERVED_PREFIX)):
        previous = previous_state.queues.get(queue, QueueSample())
        current = QueueSample(depths[queue], stats.shed[queue], queue in estimated_queues)
        state.queues[queue] = current
        ended_count = ended_counts.get(queue, 0)
        if (current.estimated or previous.estimated) and previous_state.last_id is not None:
            # The difference of two estimates is mostly sampling error, so count the new ids.
            # In a queue with a deep backlog, none of the new jobs has ended yet.
            arrivals = get_new_job_counts().get(queue, 0)
            arrivals += 0 if queue in deep_queues else ended_count
        else:
            arrivals = _compute_arrivals(previous, current, ended_count)
        shed_count = max(0, current.shed - previous.shed)
        counters_by_queue[queue] = QueueCounters(arrivals, shed=shed_count)
    id_count = previous_state.unmatched_ids + len(new_ids)
    total_arrivals = sum(counters.arrivals for counters in counters_by_queue.values())
    state.unmatched_ids = max(0, id_count - total_arrivals)
    scale = id_count / total_arrivals if total_arrivals > id_count else 1
    gap = stats.now - previous_state.sampled_at
    for counters in counters_by_queue.values():
        counters.arrivals = round(counters.arrivals * scale)
        if 0 <= gap <= MAX_SAMPLE_GAP:
            counters.observed_seconds = gap
        else:
            counters.unobserved_arrivals = counters.arrivals
    return state, counters_by_queue


def _compute_arrivals(previous: QueueSample, current: QueueSample, ended_count: float) -> float:
    """Return the arrivals between two exact samples.

    A negative result is recorded in `current` as a deficit, which later reports offset.
    """
    arrivals = current.depth - previous.depth + ended_count
    if arrivals < 0:
        current.deficits = [*previous.deficits, -arrivals]
        current.depth -= arrivals
        if len(current.deficits) == MAX_DEFICIT_COUNT:
            current.depth, current.deficits = current.depth - min(current.deficits), []
    return max(arrivals, 0)
