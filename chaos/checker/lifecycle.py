"""The properties of interrupted jobs and of failure callbacks."""

from collections import Counter
from collections.abc import Iterator
from math import inf

from chaos.checker.events import Event
from chaos.checker.history import Attempt, History
from chaos.checker.timeouts import may_have_lost_lease


def find_cancellation_overlaps(history: History) -> Iterator[str]:
    """A cancelled job must have stopped before the next job of its key starts."""
    follower_starts = _get_first_times(history, "follower_start")
    for run in _list_runs(history):
        started_at = follower_starts.get(run.job, inf)
        if started_at < run.last_activity_at and not may_have_lost_lease(
            history, run, run.last_activity_at
        ):
            yield f"the next job of {run.job} started while that job was still running"


def find_cancelled_restarts(history: History) -> Iterator[str]:
    """A job must not start again once a handler has seen its cancellation."""
    interruptions = _get_first_times(history, "interrupted")
    for run in _list_runs(history):
        if run.started_at > interruptions.get(run.job, inf) and not may_have_lost_lease(
            history, run, run.started_at
        ):
            yield f"{run.job} started again after its handler was interrupted"


def find_wrong_callbacks(history: History) -> Iterator[str]:
    """No job of a run is retried or purged, so each dead job has died exactly once."""
    for event in _list_events(history, "deaths"):
        dead_ids, callback_counts = set(event["dead_ids"]), Counter(event["callback_ids"])
        for job_id in sorted(dead_ids | callback_counts.keys()):
            if callback_counts[job_id] != (job_id in dead_ids):
                state = "is dead" if job_id in dead_ids else "is not dead"
                yield f"job {job_id} {state}, and had {callback_counts[job_id]} on_failure jobs"


def find_unfinished_lifecycle_jobs(history: History) -> Iterator[str]:
    for event in _list_events(history, "deaths"):
        for job_id, state in event["pending"]:
            yield f"job {job_id} is still {state}"
    follower_starts = _get_first_times(history, "follower_start")
    for name in _get_first_times(history, "cancellable_start").keys() - follower_starts.keys():
        yield f"the next job of {name} never ran"


def compute_lifecycle_statistics(history: History) -> dict[str, int]:
    reasons = {event["id"]: event["reason"] for event in _list_events(history, "callback")}
    return {
        "running jobs interrupted": len(_get_first_times(history, "interrupted")),
        "on_failure jobs run": len(reasons),
        **{f"  for {reason}": count for reason, count in Counter(reasons.values()).most_common()},
    }


def _list_events(history: History, name: str) -> list[Event]:
    return [event for event in history.lifecycle_events if event["event"] == name]


def _get_first_times(history: History, name: str) -> dict[str, float]:
    """Return, for each job, the time of its first event called `name`."""
    return {event["job"]: event["at"] for event in reversed(_list_events(history, name))}


def _list_runs(history: History) -> list[Attempt]:
    runs = {
        event["run"]: Attempt(
            event["job"], event["worker"], event["process"], event["at"], event["at"]
        )
        for event in _list_events(history, "cancellable_start")
    }
    for event in _list_events(history, "cancellable_activity"):
        runs[event["run"]].last_activity_at = event["at"]
    return list(runs.values())
