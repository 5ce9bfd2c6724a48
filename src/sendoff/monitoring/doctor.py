"""Runs every health check on a store."""

from typing import Literal

from msgspec import Struct

from sendoff.monitoring.backend_advice import BackendAdvice, check_backend, get_backend_advice
from sendoff.monitoring.capacity import CapacityEstimate, estimate_capacity
from sendoff.monitoring.checks.backlog import check_backlog
from sendoff.monitoring.checks.bus import check_bus
from sendoff.monitoring.checks.database import check_database
from sendoff.monitoring.checks.finding import Finding, Severity
from sendoff.monitoring.checks.hub import check_hub
from sendoff.monitoring.checks.jobs import check_dead_jobs, check_pending_jobs
from sendoff.monitoring.checks.partitions import check_partitions
from sendoff.monitoring.checks.routing import (
    check_routing,
    check_subscriptions,
    list_orphaned_deliveries,
)
from sendoff.monitoring.checks.throughput import check_failing_queues, check_stalled_queues
from sendoff.monitoring.checks.workflows import check_workflows
from sendoff.monitoring.snapshot import StoreSnapshot

# These come first within a severity, because each means that a whole queue or bus has stopped.
_OUTAGE_CHECKS = (
    "abandoned-jobs",
    "unserved-queue",
    "failing-queue",
    "stalled-queue",
    "bus-down",
    "bus-blocked",
    "hub-stalled",
)


class Diagnosis(Struct):
    """The findings, worst first, with the capacity estimates and the backend advice."""

    findings: list[Finding]
    capacity: list[CapacityEstimate]
    backend: BackendAdvice

    @property
    def status(self) -> Severity | Literal["healthy"]:
        """The highest severity among the findings, or "healthy" if there are none."""
        return self.findings[0].severity if self.findings else "healthy"


def diagnose(snapshot: StoreSnapshot) -> Diagnosis:
    """Run every check on `snapshot`."""
    estimates = [
        estimate
        for queue in snapshot.queues.values()
        if (estimate := estimate_capacity(snapshot, queue))
    ]
    advice = get_backend_advice(snapshot)
    orphaned_deliveries = list_orphaned_deliveries(snapshot)
    findings = [
        *check_dead_jobs(snapshot),
        *check_routing(snapshot, orphaned_deliveries),
        *check_pending_jobs(snapshot, {(job.queue, job.task) for job in orphaned_deliveries}),
        *check_failing_queues(snapshot),
        *check_stalled_queues(snapshot),
        *check_workflows(snapshot),
        *check_partitions(snapshot),
        *check_subscriptions(snapshot),
        *check_bus(snapshot),
        *check_hub(snapshot),
        *check_database(snapshot),
        *(finding for estimate in estimates for finding in check_backlog(snapshot, estimate)),
        *check_backend(advice),
    ]
    return Diagnosis(sorted(findings, key=_get_sort_key), estimates, advice)


def _get_sort_key(finding: Finding) -> tuple[bool, int]:
    return finding.severity != "critical", (*_OUTAGE_CHECKS, finding.check).index(finding.check)
