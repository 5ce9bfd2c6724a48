"""The history and the properties of debounced jobs."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

from chaos.checker.events import Event

# A start that is recorded within this many seconds of a resume may have preceded the freeze.
RESUME_MARGIN = 1


@dataclass
class DebouncedRun:
    """One attempt of a debounced job. `ended_at` is None if it failed or was killed."""

    name: str
    process: int
    started_at: float
    ended_at: float | None = None


class DebounceHistory:
    """Each key's committed enqueues in order of commit, and its runs in order of start."""

    def __init__(self) -> None:
        self._commits: dict[str, list[str]] = defaultdict(list)
        self._runs: dict[str, list[DebouncedRun]] = defaultdict(list)
        self._runs_by_id: dict[str, DebouncedRun] = {}
        self._resume_times: dict[int, list[float]] = defaultdict(list)
        self._event_counts: Counter[str] = Counter()

    def apply_event(self, event: Event) -> None:
        self._event_counts[event["event"]] += 1
        match event["event"]:
            case "debounce_start":
                run = DebouncedRun(event["job"], event["process"], event["at"])
                self._runs[event["key"]].append(run)
                self._runs_by_id[event["run"]] = run
            case "debounce_end":
                self._runs_by_id[event["run"]].ended_at = event["at"]
            case "resume":
                for process in event["processes"]:
                    self._resume_times[process].append(event["at"])
            case "revisions":
                for key, name in map(str.split, event["rows"]):
                    self._commits[key].append(name)

    def find_wrong_arguments(self) -> Iterator[str]:
        for key in sorted(self._commits.keys() | self._runs.keys()):
            names, runs = self._commits[key], self._runs[key]
            for run in runs:
                if run.name not in names:
                    yield f"key {key}: {run.name} ran, though its enqueue did not commit"
            if not names:
                continue
            latest_runs = [run for run in runs if run.name == names[-1]]
            if all(run.ended_at is None for run in latest_runs):
                yield f"key {key}: {names[-1]} was committed last, and never finished"
                continue
            for run in self._list_unfrozen_runs(key):
                if run.name != names[-1] and run.started_at > latest_runs[0].started_at:
                    yield f"key {key}: {run.name} ran after {names[-1]}, which was committed last"

    def find_overlaps(self) -> Iterator[str]:
        for key in self._runs:
            for earlier, later in combinations(self._list_unfrozen_runs(key), 2):
                if earlier.ended_at is not None and earlier.ended_at > later.started_at:
                    yield f"key {key}: {later.name} started while {earlier.name} was running"

    def list_finished_and_last_names(self) -> tuple[set[str], set[str]]:
        """Return the jobs that have finished a run, and the last committed job of each key."""
        finished = {run.name for run in self._runs_by_id.values() if run.ended_at is not None}
        return finished, {names[-1] for names in self._commits.values() if names}

    def compute_statistics(self) -> dict[str, int]:
        return {
            "debounced enqueues committed": sum(map(len, self._commits.values())),
            "  debounce keys": sum(map(bool, self._commits.values())),
            "  debounced runs": len(self._runs_by_id),
            "debounced enqueues in slow transactions": self._event_counts["debounce_slow"],
            "debounced enqueues rolled back": self._event_counts["debounce_rollback"],
        }

    def _list_unfrozen_runs(self, key: str) -> list[DebouncedRun]:
        """Omit each run that a freeze interrupted, since it may have outlived its lease."""
        return [
            run
            for run in self._runs[key]
            if not any(
                run.started_at - RESUME_MARGIN <= resumed_at <= (run.ended_at or run.started_at)
                for resumed_at in self._resume_times[run.process]
            )
        ]
