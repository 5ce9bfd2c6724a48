"""Groups the events of a run by job."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from math import inf
from operator import itemgetter
from pathlib import Path
from typing import Self

from chaos.checker.debounce import DebounceHistory
from chaos.checker.events import Event, read_events

LIFECYCLE_EVENT_NAMES = frozenset(
    {
        "cancellable_start",
        "cancellable_activity",
        "interrupted",
        "follower_start",
        "callback",
        "deaths",
    }
)


@dataclass
class EnqueueCall:
    """One enqueue call. Its `result` stays "unknown" if the producer is killed."""

    called_at: float
    in_transaction: bool
    result: str = "unknown"
    returned_at: float = inf
    # Whether the row that its transaction wrote is in the database.
    committed: bool = False

    @property
    def accepted(self) -> bool:
        return self.result == "accepted" or self.committed

    @property
    def is_discarded(self) -> bool:
        return not self.accepted and (self.in_transaction or self.result == "rejected")


@dataclass(slots=True)
class Job:
    """Everything that the history records about one job."""

    name: str
    task: str
    key: str | None
    call: EnqueueCall
    starts: list[float] = field(default_factory=list)
    # Starts whose record a freeze may have delayed after the worker decided to run the job.
    delayed_starts: list[float] = field(default_factory=list)
    first_end: float = inf
    # The positions of its rows in the `effects` table.
    effects: list[int] = field(default_factory=list)
    # Its state in the store when the run is over.
    state: str | None = None


@dataclass
class Attempt:
    """One attempt of a hanging or slow job."""

    job: str
    worker: str
    process: int
    started_at: float
    last_activity_at: float = -inf


class History:
    """The events of a run, indexed by job, enqueue call and attempt."""

    def __init__(self, events: Iterable[Event]) -> None:
        # In enqueue order.
        self.jobs: dict[str, Job] = {}
        self.enqueue_calls: dict[str, EnqueueCall] = {}
        # Jobs that ran or were stored, but were never enqueued.
        self.unexpected_jobs: set[str] = set()
        self.faults: Counter[str] = Counter()
        self.fault_events: list[Event] = []
        self.runs: dict[str, Attempt] = {}
        self.poisoned_processes: set[int] = set()
        self.fenced_count = 0
        self.debounce = DebounceHistory()
        self.partition_runs: list[Event] = []
        self.lifecycle_events: list[Event] = []
        self.workflow_steps: list[Event] = []
        self.run_events: dict[str, Event] = {}
        self._resumed_at: dict[int, float] = defaultdict(lambda: -inf)
        self._last_starts: dict[tuple[int, int], float] = defaultdict(lambda: -inf)
        for event in sorted(events, key=itemgetter("at")):
            self._apply_event(event)
            self.debounce.apply_event(event)

    @classmethod
    def read(cls, directory: Path) -> Self:
        return cls(read_events(directory))

    def _apply_event(self, event: Event) -> None:
        at = event["at"]
        match event["event"]:
            case "enqueue":
                call = self.enqueue_calls[event["call"]] = EnqueueCall(at, event["transaction"])
                for name, task, key in event["jobs"]:
                    self.jobs[name] = Job(name, task, key, call)
            case "result":
                call = self.enqueue_calls[event["call"]]
                call.result, call.returned_at = event["result"], at
            case "start":
                job, thread = self._get_job(event["job"]), (event["process"], event["thread"])
                job.starts.append(at)
                # A freeze delays at most one start for each thread.
                if self._last_starts[thread] < self._resumed_at[event["process"]]:
                    job.delayed_starts.append(at)
                self._last_starts[thread] = at
                if job.task == "poison":
                    self.poisoned_processes.add(event["process"])
                if "run" in event:
                    self.runs[event["run"]] = Attempt(
                        job.name, event["worker"], event["process"], at
                    )
            case "activity":
                self.runs[event["run"]].last_activity_at = at
            case "end":
                job = self._get_job(event["job"])
                job.first_end = min(job.first_end, at)
            case "partition_run":
                self.partition_runs.append(event)
            case name if name in LIFECYCLE_EVENT_NAMES:
                self.lifecycle_events.append(event)
            case "workflow_step":
                self.workflow_steps.append(event)
            case "fenced":
                self.fenced_count += 1
            case "fault":
                self.faults[event["name"]] += 1
                self.fault_events.append(event)
            case "resume":
                self._resumed_at.update(dict.fromkeys(event["processes"], at))
            case "database":
                self._apply_database_event(event)
            case name:
                self.run_events[name] = event

    def _apply_database_event(self, event: Event) -> None:
        for name in event["orders"]:
            self.enqueue_calls[name].committed = True
        for position, name in enumerate(event["effects"]):
            self._get_job(name).effects.append(position)
        for name, state in event["stored"].items():
            self._get_job(name).state = state

    def _get_job(self, name: str) -> Job:
        if name in self.jobs:
            return self.jobs[name]
        self.unexpected_jobs.add(name)
        return Job(name, "", None, EnqueueCall(inf, False))
