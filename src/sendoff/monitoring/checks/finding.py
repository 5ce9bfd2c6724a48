"""The result of a health check, and the text that several checks include in it."""

from typing import Literal

from msgspec import Struct

from sendoff.core.job import JobFilter
from sendoff.monitoring.snapshot import StoreSnapshot

type Severity = Literal["warning", "critical"]


class Finding(Struct):
    """A problem that a check detected. `check` is its machine-readable code."""

    check: str
    severity: Severity
    evidence: str
    remedy: str


def describe_failed_job(snapshot: StoreSnapshot, job_filter: JobFilter) -> str:
    """Return a suffix for the evidence with the first matching job's id and last error."""
    job = snapshot.find_job(job_filter)
    return f". See job {job.id}: {job.failures[-1].error}" if job and job.failures else ""


def describe_dead_letter_commands(options: str) -> str:
    """Return the end of a remedy: the commands that retry or delete the selected dead jobs."""
    return f"then run `sendoff retry {options}`, or `sendoff purge {options}` to delete them"
