"""Builds the contexts of the page that traces a message, and of a hub's page."""

from sendoff.core.hub_queues import HUB_DEAD_LETTERS
from sendoff.core.job import JobFilter, JobRecord
from sendoff.core.message_trace import build_trace_entry
from sendoff.dashboard.query import Context, Query
from sendoff.dashboard.totals import JobTotals
from sendoff.monitoring.hub_status import list_system_statuses, read_registry
from sendoff.monitoring.masking import mask_jobs
from sendoff.monitoring.message_trace import trace_message

# The page repeats its search at each refresh.
TRACE_TIMEOUT = 4.0
# Their whole payloads are read, and each can have 1 MiB.
MAX_DEAD_LETTER_COUNT = 25


def build_trace_context(totals: JobTotals, query: Query) -> Context:
    """Trace the parameter `key`, which is a message's id, order key or subject."""
    key = query.get("key", "").strip()
    trace = trace_message([totals.snapshot.store], key, timeout=TRACE_TIMEOUT) if key else None
    return {"key": key, "trace": trace}


def build_hub_context(totals: JobTotals, query: Query) -> Context:
    """List the hub's companies, systems and routes, and its oldest dead letters."""
    snapshot = totals.snapshot
    registry = read_registry(snapshot)
    statuses = list_system_statuses(snapshot, registry)
    dead_counts = {status.queue: status.dead_count for status in statuses}
    if queue := snapshot.queues.get(HUB_DEAD_LETTERS):
        dead_counts[queue.name] = queue.dead
    dead_jobs: list[JobRecord] = []
    for name in filter(dead_counts.get, dead_counts):
        if limit := MAX_DEAD_LETTER_COUNT - len(dead_jobs):
            job_filter = JobFilter(queue=name, states=("dead",), limit=limit)
            dead_jobs += snapshot.store.list_jobs(job_filter)
    return {
        "statuses_by_company": {
            company: [status for status in statuses if status.system.company == company]
            for company in registry.companies
        },
        "routes": sorted(registry.routes, key=lambda route: (route.source, route.receiver)),
        "systems": registry.systems,
        "dead_count": sum(dead_counts.values()),
        "dead_letters": [
            *filter(None, map(build_trace_entry, mask_jobs(snapshot.store, dead_jobs)))
        ],
    }
