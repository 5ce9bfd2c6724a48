"""One unit of `--processes`: a main process, with its quarantine and retiring processes."""

import logging
from collections import Counter
from math import inf
from time import monotonic

from sendoff.supervisor.child import Role
from sendoff.supervisor.process import ChildProcess
from sendoff.worker.quarantine import Quarantine, QueueLayout

log = logging.getLogger("sendoff")

# A retiring process claims no jobs, and exits when only its stuck attempts remain.
MAX_RETIRING_PROCESSES = 2
MAX_PROCESSES = MAX_RETIRING_PROCESSES + 2


class Replica:
    """The processes that together provide each queue's `concurrency` once."""

    def __init__(self) -> None:
        self.processes: list[ChildProcess] = []
        # With `--drain`: nothing is due that a main process could run.
        self.is_drained = False
        self._quarantine = Quarantine()
        self._layout = QueueLayout()

    def list_missing_roles(self) -> list[Role]:
        """Return the roles that need a new process, within `MAX_PROCESSES`."""
        roles: list[Role] = [] if self.is_drained else ["main"]
        if self._quarantine:
            roles.append("quarantine")
        # Processes that a reload is stopping do not count: they exit within the grace period.
        process_count = sum(
            process.is_retiring or not process.is_stopping for process in self.processes
        )
        missing = [role for role in roles if not self._has_process(role)]
        return missing[: max(0, MAX_PROCESSES - process_count)]

    def rebalance(self) -> None:
        """Retire the processes that must be replaced, and assign the free slots to the others."""
        for process in self.processes:
            if process.is_active and process.has_started:
                self._retire_if_needed(process)
        retiring = [process for process in self.processes if process.is_retiring]
        if any(process.may_start_jobs for process in retiring):
            return
        usage: dict[Role, Counter[str]] = {"main": Counter(), "quarantine": Counter()}
        for process in retiring:
            usage[process.role].update(process.deadline_table.count_running_by_queue())
        for process in self.processes:
            if process.is_active and process.startup:
                self._layout = process.startup.layout
        main, quarantine = self._quarantine.assign_slots(
            self._layout, usage["main"], usage["quarantine"]
        )
        for process in self.processes:
            if process.is_active and process.startup:
                process.set_assignment(main if process.role == "main" else quarantine)

    def remove_process(self, process: ChildProcess) -> None:
        """Remove `process`, which has exited, and update `is_drained`."""
        self.processes.remove(process)
        # The jobs that `process` held or enqueued may be due now.
        self.is_drained = False
        if not process.is_drained:
            return
        if process.role == "quarantine":
            self._quarantine.remove_expired(inf)
        else:
            # A main process with part of the slots or tasks has not seen all that is due.
            has_successor = bool(self.processes or self._quarantine)
            self.is_drained = has_successor or not process.was_restricted

    def _has_process(self, role: Role) -> bool:
        return any(
            process.role == role and (process.is_active or process.is_drained)
            for process in self.processes
        )

    def _retire_if_needed(self, process: ChildProcess) -> None:
        now = monotonic()
        fault = process.describe_fault()
        has_expired = process.role == "quarantine" and self._quarantine.has_expired(now)
        if not (fault or has_expired or process.reached_limit):
            return
        retiring_count = sum(other.is_retiring for other in self.processes)
        # At the limit it keeps claiming, so that its free slots stay in use.
        if retiring_count >= MAX_RETIRING_PROCESSES and process.has_runnable_jobs:
            return
        process.retire(fault)
        if process.role == "quarantine":
            self._quarantine.remove_expired(now)
        for attempt in process.health.stuck_attempts:
            if self._quarantine.add_task(attempt.queue, attempt.task, now):
                log.warning(
                    "task %s runs in a quarantine process after a stuck attempt", attempt.task
                )
