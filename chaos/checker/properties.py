"""The properties of every history. Each `find_*` function yields its violations."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate, combinations
from math import inf

from chaos.checker import lifecycle, workflows
from chaos.checker.history import History, Job
from chaos.checker.partitions import (
    compute_partition_statistics,
    find_concurrency_violations,
    find_rate_violations,
)
from chaos.checker.records import compute_record_statistics, find_wrong_records
from chaos.checker.report import Report
from chaos.checker.timeouts import find_overlaps, find_restarts, was_killed_while_alone

ALWAYS_FAILING_TASKS = ("failing", "poison")


def find_lost_jobs(history: History) -> Iterator[str]:
    for job in history.jobs.values():
        if job.state == "dead":
            if job.task not in ALWAYS_FAILING_TASKS and not was_killed_while_alone(history, job):
                yield f"{job.name} ({job.task}) is dead, though it does not always fail"
        elif job.state:
            yield f"{job.name} ({job.task}) is still {job.state}"
        elif job.call.accepted and job.first_end == inf:
            yield f"{job.name} ({job.task}) is missing and never finished"


def find_unexpected_jobs(history: History) -> Iterator[str]:
    for name in sorted(history.unexpected_jobs):
        yield f"{name} was never enqueued"
    for job in history.jobs.values():
        if job.call.is_discarded and (job.starts or job.state):
            yield f"{job.name} was stored, though its enqueue was rejected or did not commit"


def find_order_violations(history: History) -> Iterator[str]:
    jobs_by_key = defaultdict(list)
    for job in history.jobs.values():
        if job.key and job.starts:
            jobs_by_key[job.key].append(job)
    for key, jobs in jobs_by_key.items():
        for earlier, later in combinations(jobs, 2):
            if _precedes(earlier, later) and (violation := _describe_reordering(earlier, later)):
                yield f"key {key}: {later.name} {violation}"


def _precedes(earlier: Job, later: Job) -> bool:
    # A commit whose response was lost can take effect at any later time.
    call = earlier.call
    return call is later.call or (
        call.result == "accepted" and call.returned_at < later.call.called_at
    )


def _describe_reordering(earlier: Job, later: Job) -> str | None:
    started_at = later.starts[0]
    if earlier.state != "dead" and earlier.first_end > started_at:
        return f"started before {earlier.name} had ended"
    if any(start > started_at and start not in earlier.delayed_starts for start in earlier.starts):
        return f"started, and then {earlier.name} did"
    if earlier.effects and later.effects and earlier.effects[-1] > later.effects[0]:
        return f"had its effect before {earlier.name} did"
    return None


def find_wrong_effects(history: History) -> Iterator[str]:
    for job in history.jobs.values():
        # A job that ran was stored, even if its producer received no result.
        expected = job.task == "effect" and (job.call.accepted or bool(job.starts))
        if len(job.effects) != expected:
            yield f"{job.name} had {len(job.effects)} effects"


def find_overflows(history: History) -> Iterator[str]:
    capacity = history.run_events["settings"]["capacity"]
    if (depth := compute_max_depth(history)) > capacity:
        yield f"the bounded queue held {depth} jobs, and its capacity is {capacity}"


def compute_max_depth(history: History) -> int:
    """Return a lower bound on the peak depth of the bounded queue.

    A job is pending at least from its confirmed enqueue until its handler first finishes.
    """
    changes = []
    for job in history.jobs.values():
        if job.task == "bounded" and job.state != "dead":
            returned_at = job.call.returned_at if job.call.result == "accepted" else inf
            if (stored := min([returned_at, *job.starts])) < job.first_end:
                changes += [(stored, 1), (job.first_end, -1)]
    return max(accumulate(change for _, change in sorted(changes)), default=0)


def find_unmet_sizes(history: History) -> Iterator[str]:
    settings = history.run_events["settings"]
    accepted = sum(job.call.accepted for job in history.jobs.values())
    for quantity, reached in (("jobs", accepted), ("faults", history.faults.total())):
        if reached < settings[quantity]:
            yield f"timed out after {reached:,} of {settings[quantity]:,} {quantity}"


def find_wrong_debounced_arguments(history: History) -> Iterator[str]:
    return history.debounce.find_wrong_arguments()


def find_debounce_overlaps(history: History) -> Iterator[str]:
    return history.debounce.find_overlaps()


PROPERTIES = {
    "every accepted job ran or is dead": find_lost_jobs,
    "no rolled-back job ran": find_unexpected_jobs,
    "every key is in order": find_order_violations,
    "effects happened exactly once": find_wrong_effects,
    "no capacity was exceeded": find_overflows,
    "no timed-out attempt overlapped its key": find_overlaps,
    "no timeout restarted another job": find_restarts,
    "the run reached its size": find_unmet_sizes,
    "no partition exceeded its concurrency": find_concurrency_violations,
    "no partition exceeded its rate by 5%": find_rate_violations,
    "each debounce key ran its last committed arguments": find_wrong_debounced_arguments,
    "no two runs of a debounce key overlapped": find_debounce_overlaps,
    "no cancelled job overlapped its key": lifecycle.find_cancellation_overlaps,
    "no interrupted job ran again": lifecycle.find_cancelled_restarts,
    "every cancellable job and its successor ended": lifecycle.find_unfinished_lifecycle_jobs,
    "each death had exactly one on_failure job": lifecycle.find_wrong_callbacks,
    "each finished job has exactly one history record": find_wrong_records,
    "every workflow reached its ending": workflows.find_wrong_endings,
    "no finished workflow step ran again": workflows.find_repeated_steps,
    "workflow effects and fan-ins happened exactly once": workflows.find_wrong_workflow_effects,
    "compensations ran exactly once, last first": workflows.find_wrong_compensations,
}


def check_history(history: History) -> Report:
    violations = {name: list(find(history)) for name, find in PROPERTIES.items()}
    return Report(_compute_statistics(history), violations)


def _compute_statistics(history: History) -> dict[str, int]:
    jobs = history.jobs.values()
    accepted = [job for job in jobs if job.call.accepted]
    run_events = history.run_events
    capacity = run_events["settings"]["capacity"]
    return {
        "jobs accepted": len(accepted),
        "  with a key": sum(job.key is not None for job in accepted),
        "  with an effect under complete(tx=...)": sum(job.task == "effect" for job in accepted),
        "  dead after failures": sum(
            job.state == "dead" and job.task == "failing" for job in accepted
        ),
        "  dead after crashes": sum(
            job.state == "dead" and job.task == "poison" for job in accepted
        ),
        "  healthy, but dead after injected crashes": sum(
            job.state == "dead" and was_killed_while_alone(history, job) for job in accepted
        ),
        "  started again after a fault": sum(
            len(job.starts) > 1 + (job.task == "flaky" or job.task.startswith("hang_"))
            and job.task not in ALWAYS_FAILING_TASKS
            for job in accepted
        ),
        "attempts that hung": sum(run.last_activity_at > 0 for run in history.runs.values()),
        "jobs rolled back": sum(job.call.result == "rolled back" for job in jobs),
        "jobs rejected": sum(job.call.result == "rejected" for job in jobs),
        "jobs whose producer got no result": sum(job.call.result == "unknown" for job in jobs),
        "completions rejected for a lost claim": history.fenced_count,
        f"jobs at most in the queue bounded to {capacity}": compute_max_depth(history),
        **compute_partition_statistics(history),
        **history.debounce.compute_statistics(),
        **lifecycle.compute_lifecycle_statistics(history),
        **compute_record_statistics(history),
        **workflows.compute_workflow_statistics(history),
        "seconds from the last fault's end to an empty queue": round(
            run_events["drained"]["at"] - run_events["faults_cleared"]["at"]
        ),
        "faults": history.faults.total(),
        **{f"  {name}": count for name, count in history.faults.most_common()},
    }
