"""The property of Sendoff's own history: one record for each job that finished, and no other."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from math import inf

from chaos.checker.history import History

CANCELLABLE_TASKS = ("cancellable_sync", "cancellable_thread")


def find_wrong_records(history: History) -> Iterator[str]:
    """Each job's expected record follows from its handlers' events and from the stored jobs."""
    if (event := history.run_events.get("records")) is None:
        return
    job_ids = [job_id for job_id, *_ in (*event["records"], *event["stored"])]
    for job_id, count in Counter(job_ids).items():
        if count > 1:
            yield f"job {job_id} is recorded or stored {count} times"
    # By task and job name. A job that is still stored has its state here instead of a record's.
    states: dict[tuple[str, str], list[str]] = defaultdict(list)
    for _, task, name, state in (*event["records"], *event["stored"]):
        states["cancellable" if task in CANCELLABLE_TASKS else task, name].append(state)
    for task, name, allowed in _list_expected_states(history, states):
        if (actual := states.get((task, name), [])) not in allowed:
            yield f"{name} ({task}) has the states {actual}, and must have one of {allowed}"


def compute_record_statistics(history: History) -> dict[str, int]:
    records = history.run_events.get("records", {}).get("records", [])
    return {
        "history records": len(records),
        "  of cancelled jobs": sum(state == "cancelled" for *_, state in records),
    }


def _list_expected_states(
    history: History, states: dict[tuple[str, str], list[str]]
) -> Iterator[tuple[str, str, list[list[str]]]]:
    """Yield a task, a job's name, and each list of states that is valid for it."""
    for job in history.jobs.values():
        # Another property reports an accepted job that is missing and never finished.
        expected = [job.state] if job.state else ["done"] * (job.first_end < inf)
        yield job.task, job.name, [expected]
    finished_names, last_names = history.debounce.list_finished_and_last_names()
    for name in last_names | {name for task, name in states if task == "debounced"}:
        # A job whose acknowledgement was lost after it ran can still be replaced.
        yield "debounced", name, [["dead"], *[["done"]] * (name in finished_names)]
    for event in history.lifecycle_events:
        match event["event"]:
            case "cancellable_start":
                yield "cancellable", event["job"], [["done"], ["cancelled"], ["dead"]]
            case "interrupted":
                yield "cancellable", event["job"], [["cancelled"], ["dead"]]
            case "follower_start":
                yield "follower", event["job"], [["done"], ["dead"]]
