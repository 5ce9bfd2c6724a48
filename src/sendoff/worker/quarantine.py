"""Divides each queue's slots between a main process and a quarantine process.

A stuck attempt is stopped only by the end of its process, which waits for the other jobs there.
So a task that has had one runs in a separate process for a while, where no other task delays that.
"""

from collections import Counter
from collections.abc import Iterable, Mapping

from msgspec import Struct

from sendoff.worker.config import DEFAULT_CONCURRENCY

# A task leaves quarantine this long after its last stuck attempt.
QUARANTINE_DURATION = 60.0


class Assignment(Struct, tag=True):
    """The slots and tasks of one process. Its slot counts never decrease while it claims jobs."""

    is_quarantine: bool = False
    # A queue that is not listed has all of its slots in the main process.
    slot_counts: dict[str, int] = {}
    # The quarantined tasks of each queue that both processes serve.
    quarantined_tasks: dict[str, list[str]] = {}

    def get_slot_count(self, queue: str, concurrency: int) -> int:
        """Return this process's share of the `concurrency` of `queue`."""
        return self.slot_counts.get(queue, 0 if self.is_quarantine else concurrency)

    def filter_tasks(self, queue: str, tasks: Iterable[str]) -> tuple[str, ...]:
        """Return the `tasks` that this process claims from `queue`."""
        if (quarantined := self.quarantined_tasks.get(queue)) is None:
            return tuple(tasks)
        return tuple(task for task in list(tasks) if (task in quarantined) == self.is_quarantine)


class QueueLayout(Struct):
    """The declared concurrency and the declared tasks of each queue."""

    concurrency: dict[str, int] = {}
    tasks: dict[str, list[str]] = {}

    def get_concurrency(self, queue: str) -> int:
        """Return the declared concurrency of `queue`, or the default."""
        return self.concurrency.get(queue, DEFAULT_CONCURRENCY)


class Quarantine:
    """The quarantined tasks of each queue, with their expiry times."""

    def __init__(self) -> None:
        self._expiry_times: dict[tuple[str, str], float] = {}

    def __bool__(self) -> bool:
        return bool(self._expiry_times)

    def add_task(self, queue: str, task: str, now: float) -> bool:
        """Start or extend the quarantine of `task` in `queue`. Returns whether it is new."""
        is_new = (queue, task) not in self._expiry_times
        self._expiry_times[queue, task] = now + QUARANTINE_DURATION
        return is_new

    def has_expired(self, now: float) -> bool:
        """Return whether every task's quarantine has expired at `now`."""
        return all(expiry <= now for expiry in self._expiry_times.values())

    def remove_expired(self, now: float) -> None:
        """Remove the tasks whose quarantine has expired at `now`."""
        self._expiry_times = {
            key: expiry for key, expiry in self._expiry_times.items() if expiry > now
        }

    def assign_slots(
        self, layout: QueueLayout, main_usage: Counter[str], quarantine_usage: Counter[str]
    ) -> tuple[Assignment, Assignment]:
        """Return the assignments of the main process and of the quarantine process.

        `main_usage` and `quarantine_usage` count the slots that their predecessors still occupy.
        Together with those, the slots of a queue never exceed its concurrency.
        """
        tasks_by_queue: dict[str, list[str]] = {}
        for queue, task in self._expiry_times:
            tasks_by_queue.setdefault(queue, []).append(task)
        split_queues = _select_split_queues(layout, tasks_by_queue)
        main, quarantine = Assignment(False, {}, split_queues), Assignment(True, {}, split_queues)
        for queue in {*tasks_by_queue, *main_usage, *quarantine_usage}:
            concurrency = layout.get_concurrency(queue)
            share = concurrency if queue in tasks_by_queue else 0
            if queue in split_queues:
                share = concurrency // 2
            main_free = concurrency - share - main_usage[queue]
            quarantine_free = share - quarantine_usage[queue]
            total_free = main_free + quarantine_free
            main.slot_counts[queue] = max(0, min(main_free, total_free))
            quarantine.slot_counts[queue] = max(0, min(quarantine_free, total_free))
        return main, quarantine


def _select_split_queues(
    layout: QueueLayout, tasks_by_queue: Mapping[str, list[str]]
) -> dict[str, list[str]]:
    """A queue with one slot, or with no other task, moves to the quarantine process whole."""
    return {
        queue: tasks
        for queue, tasks in tasks_by_queue.items()
        if layout.get_concurrency(queue) > 1 and set(layout.tasks.get(queue, ())) - set(tasks)
    }
