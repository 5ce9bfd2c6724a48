"""Builds each page's template context. Templates read everything else from the snapshot."""

from collections import defaultdict
from collections.abc import Callable

from sendoff.core import validation
from sendoff.core.message import get_delivery_status
from sendoff.core.stats import JobCount
from sendoff.dashboard import bus_pages, dead_letter_pages, job_pages
from sendoff.dashboard.charts import TIME_RANGES, ChartBuilder
from sendoff.dashboard.query import PAGE_SIZE, Context, Query, get_queue, parse_cursor
from sendoff.dashboard.routes_page import build_routes_context
from sendoff.dashboard.schedules_page import build_schedules_context
from sendoff.dashboard.totals import JobTotals, sum_counts
from sendoff.monitoring.capacity import estimate_capacity
from sendoff.monitoring.doctor import diagnose
from sendoff.monitoring.task_statistics import read_task_counters

MAX_OVERVIEW_QUEUES = 8
# With more queues, rendering a sparkline in each row is too slow.
MAX_SPARKLINES = 100


def _parse_time_range(query: Query) -> str:
    return validation.validate_choice("range", query.get("range", "10m"), TIME_RANGES)


def _build_chart_context(totals: JobTotals, query: Query, queue: str | None = None) -> Context:
    time_range = _parse_time_range(query)
    builder = ChartBuilder(totals.snapshot, TIME_RANGES[time_range], totals.select_queues(queue))
    return {"chart_builder": builder, "time_ranges": TIME_RANGES, "selected_range": time_range}


def _build_overview_context(totals: JobTotals, query: Query) -> Context:
    def get_activity(queue: str) -> float:
        job_count = totals.count_jobs("ready", "waiting", "retrying", "dead", queue=queue).value
        return totals.snapshot.recent_counters[queue].runs + job_count

    busiest_queues = sorted(totals.select_queues(None), key=get_activity, reverse=True)
    return _build_chart_context(totals, query) | {
        "diagnosis": diagnose(totals.snapshot),
        "queue_names": sorted(busiest_queues[:MAX_OVERVIEW_QUEUES]),
    }


def _build_queues_context(totals: JobTotals, query: Query) -> Context:
    queue_names = sorted(
        totals.snapshot.queues, key=lambda name: name.startswith(validation.RESERVED_PREFIX)
    )
    return _build_chart_context(totals, query) | {
        "queue_names": queue_names,
        "show_sparklines": len(queue_names) <= MAX_SPARKLINES,
    }


def _build_queue_context(totals: JobTotals, query: Query) -> Context:
    queue = get_queue(totals.snapshot, query.get("name", ""))
    estimate = estimate_capacity(totals.snapshot, queue)
    return _build_chart_context(totals, query, queue.name) | {"queue": queue, "capacity": estimate}


def _build_tasks_context(totals: JobTotals, query: Query) -> Context:
    time_range, start = _parse_time_range(query), parse_cursor(query)
    counters, observed_seconds = read_task_counters(totals.snapshot.store, TIME_RANGES[time_range])
    busiest_first = sorted(counters.items(), key=lambda item: (-item[1].run.count, item[0]))
    stop = start + PAGE_SIZE
    return {
        "task_counters": busiest_first[start:stop],
        "observed_seconds": observed_seconds,
        "next_cursor": stop if len(counters) > stop else None,
        "time_ranges": TIME_RANGES,
        "selected_range": time_range,
    }


def _build_messages_context(totals: JobTotals, _: Query) -> Context:
    subscribers = {subscription.destination.task for subscription in totals.snapshot.subscriptions}
    counts_by_status: defaultdict[str, list[JobCount]] = defaultdict(list)
    for count in totals.list_counts():
        if count.queue.startswith(validation.RESERVED_PREFIX) or count.task in subscribers:
            status = get_delivery_status(count.queue, count.task, count.state)
            counts_by_status[status].append(count)
    return {"counts_by_status": counts_by_status, "sum_counts": sum_counts}


# The context builder for each page's URL path.
PAGES: dict[str, Callable[[JobTotals, Query], Context]] = {
    "": _build_overview_context,
    "queues": _build_queues_context,
    "queue": _build_queue_context,
    "tasks": _build_tasks_context,
    "jobs": job_pages.build_jobs_context,
    "job": job_pages.build_job_context,
    "dead": dead_letter_pages.build_dead_letters_context,
    "dead-group": dead_letter_pages.build_group_context,
    "keys": dead_letter_pages.build_keys_context,
    "workers": lambda *_: {},
    "schedules": build_schedules_context,
    "routes": build_routes_context,
    "messages": _build_messages_context,
    "trace": bus_pages.build_trace_context,
    "hub": bus_pages.build_hub_context,
    "doctor": lambda totals, _: {"diagnosis": diagnose(totals.snapshot)},
}
