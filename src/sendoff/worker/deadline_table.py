"""Each running job's deadline, in memory that a supervisor can read while this process is stuck."""

import mmap
import threading
from collections import Counter

MAX_SLOT_COUNT = 1 << 20
# The table has four sections: deadlines, job ids, offsets of queue names, and queue names.
SECTION_BYTES = 8 * MAX_SLOT_COUNT
TABLE_BYTES = 4 * SECTION_BYTES
# The job id of a slot that runs a batch, in which the slow job cannot be identified.
BATCH_JOB_ID = 0


class DeadlineTable:
    """Each slot's deadline, job id and queue, mapped from `descriptor` or else anonymous.

    Deadlines are monotonic times, and 0 for a free slot. Slot indexes start at 1: index 0 of each
    section describes the whole process. Untouched pages use no memory.
    """

    def __init__(self, descriptor: int = -1) -> None:
        self._memory = mmap.mmap(descriptor, TABLE_BYTES)
        view = memoryview(self._memory)
        self.deadlines = view[:SECTION_BYTES].cast("d")
        # The first entry is the number of slots in use.
        self.job_ids = view[SECTION_BYTES : 2 * SECTION_BYTES].cast("q")
        self._name_offsets = view[2 * SECTION_BYTES : 3 * SECTION_BYTES].cast("q")
        self._memory.seek(3 * SECTION_BYTES)
        self._offsets_by_queue: dict[str, int] = {}
        self._lock = threading.Lock()
        # By job id: deadlines that only this process knows, and that apply if they are earlier.
        self.local_deadlines: dict[int, float] = {}

    def add_slot(self, queue: str) -> int:
        """Allocate a slot of `queue`, and return its index."""
        with self._lock:
            if queue not in self._offsets_by_queue:
                self._offsets_by_queue[queue] = self._memory.tell()
                self._memory.write(queue.encode() + b"\0")
            self._name_offsets[self.job_ids[0] + 1] = self._offsets_by_queue[queue]
            self.job_ids[0] += 1
            return self.job_ids[0]

    @property
    def heartbeat(self) -> float:
        """When the watchdog thread last ran, or 0 if it is not started or has stopped."""
        return self.deadlines[0]

    @heartbeat.setter
    def heartbeat(self, now: float) -> None:
        self.deadlines[0] = now

    @property
    def is_closed(self) -> bool:
        """Whether the worker has released its prefetched jobs and starts no more."""
        return bool(self._name_offsets[0])

    def mark_closed(self) -> None:
        """Set `is_closed`."""
        self._name_offsets[0] = 1

    @property
    def running_count(self) -> int:
        """The number of occupied slots."""
        return sum(map(bool, self.deadlines[1 : self.job_ids[0] + 1]))

    def count_running_by_queue(self) -> Counter[str]:
        """Return the number of occupied slots of each queue."""
        slots = range(1, self.job_ids[0] + 1)
        offsets = (self._name_offsets[slot] for slot in slots if self.deadlines[slot])
        return Counter(
            self._memory[offset : self._memory.find(b"\0", offset)].decode() for offset in offsets
        )

    def list_overdue_jobs(self, now: float) -> list[int]:
        """Return the ids of the running jobs whose deadline is before `now`."""
        slots = range(1, self.job_ids[0] + 1)
        running = ((self.job_ids[slot], self.deadlines[slot]) for slot in slots)
        return [
            job_id
            for job_id, deadline in running
            if deadline and min(deadline, self.local_deadlines.get(job_id, deadline)) < now
        ]
