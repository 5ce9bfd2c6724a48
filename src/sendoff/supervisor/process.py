"""The supervisor's handle on one child process."""

import logging
import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from math import inf
from multiprocessing import Pipe
from time import monotonic

from msgspec import json

from sendoff.core.claim import Deregistration
from sendoff.core.liveness import LEASE_DURATION
from sendoff.runtime.process_tree import kill_processes, list_process_trees
from sendoff.supervisor.child import (
    ChildConfig,
    ChildMessage,
    Command,
    Ended,
    LimitReached,
    ReplacementLimits,
    Role,
    Started,
    Stop,
    UrlRequest,
)
from sendoff.supervisor.loop_interrupt import INTERRUPT_SIGNAL
from sendoff.worker.async_runner import CLEANUP_TIMEOUT
from sendoff.worker.deadline_table import BATCH_JOB_ID, TABLE_BYTES, DeadlineTable
from sendoff.worker.heartbeat import create_worker_id
from sendoff.worker.quarantine import Assignment
from sendoff.worker.watchdog import ProcessHealth

log = logging.getLogger("sendoff")

# A child whose watchdog thread has not run for this long is frozen, or a handler holds its GIL.
UNRESPONSIVE_THRESHOLD = 1.0
# A longer interval between two checks means that the supervisor itself did not run.
MAX_CHECK_INTERVAL = 0.5
# A frozen child is killed at this fraction of the lease, before its jobs can go to other workers.
FROZEN_LEASE_FRACTION = 0.8
# How long to wait for killed subprocesses, some of which may belong to another user.
KILL_TIMEOUT = 10.0
# How long past its grace period a child may take to store its last outcomes and exit.
EXIT_TIMEOUT = CLEANUP_TIMEOUT + 1
# The usual temporary directory may be read-only, or on a disk that is full.
SHARED_MEMORY_DIRECTORY = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None


class ChildProcess:
    """Spawns `command` as a child process, exchanges messages with it, and monitors it."""

    def __init__(
        self,
        command: Sequence[str],
        role: Role,
        grace: float,
        limits: ReplacementLimits,
        *,
        sends_summary: bool,
    ) -> None:
        self.worker_id = create_worker_id()
        self.role = role
        self.spawned_at = monotonic()
        self.startup: Started | None = None
        self.has_started = False
        self.ended: Ended | None = None
        self.health = ProcessHealth()
        self.is_retiring = False
        # Describes the `ReplacementLimits` limit that it has reached.
        self.reached_limit: str | None = None
        # Whether it was ever assigned only part of the slots or tasks.
        self.was_restricted = False
        self._grace = max(grace, EXIT_TIMEOUT)
        self._assignment: Assignment | None = None
        self._kill_at = self._exited_at = inf
        self._was_killed = self._is_crash = False
        self._leftover_pids: list[int] = []
        self._last_heartbeat = self._unresponsive_seconds = 0.0
        self._checked_at = self.spawned_at
        self.channel, child_channel = Pipe()
        death_pipe_reader, self._death_pipe_writer = os.pipe()
        with child_channel, tempfile.TemporaryFile(dir=SHARED_MEMORY_DIRECTORY) as table_file:
            table_file.truncate(TABLE_BYTES)
            self.deadline_table = DeadlineTable(table_file.fileno())
            child_config = ChildConfig(
                self.worker_id, role, limits, sends_summary, table_file.fileno(), death_pipe_reader
            )
            self.channel.send_bytes(json.encode(child_config))
            descriptors = [child_channel.fileno(), table_file.fileno(), death_pipe_reader]
            # The session identifies its subprocesses even after a crash. It has no terminal, so
            # Ctrl-C does not reach them and they cannot wait for input.
            self._process = subprocess.Popen(
                [*command, str(child_channel.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,
            )
        os.close(death_pipe_reader)
        self.pid = self._process.pid

    @property
    def is_stopping(self) -> bool:
        """Whether it was told to stop, or has sent `Ended`."""
        return self._kill_at != inf

    @property
    def is_active(self) -> bool:
        """Whether it is neither stopping nor retiring."""
        return not self.is_stopping and not self.is_retiring

    @property
    def is_drained(self) -> bool:
        """Whether it ended because no job was due."""
        return self.ended is not None and self.ended.reason == "drained"

    @property
    def is_ready(self) -> bool:
        """Whether it can run both sync and async jobs."""
        is_stalled = self._get_stall_duration() > self._lease / 3 or (
            self._unresponsive_seconds > self._lease / 3 and not self.deadline_table.running_count
        )
        return self.has_started and self.is_active and not is_stalled and not self.is_frozen

    @property
    def may_start_jobs(self) -> bool:
        """Whether it is responsive, and has not yet released its prefetched jobs."""
        return (
            not self.deadline_table.is_closed
            and self._unresponsive_seconds < UNRESPONSIVE_THRESHOLD
        )

    @property
    def has_runnable_jobs(self) -> bool:
        """Whether it has a running job that is neither stuck nor suspended."""
        health = self.health
        return self.deadline_table.running_count > len(health.stuck_attempts) + len(
            health.suspended_job_ids
        )

    @property
    def _lease(self) -> float:
        return self.startup.lease if self.startup else LEASE_DURATION

    @property
    def is_frozen(self) -> bool:
        """Whether a signal such as SIGSTOP has stopped it."""
        try:
            return bool(os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT))
        except ChildProcessError:
            return False

    @property
    def has_crashed(self) -> bool:
        """Whether its exit counts as a crash for the jobs that it held."""
        return self._is_crash or (self.has_started and not self.ended and not self._was_killed)

    def receive_messages(self) -> Iterator[ChildMessage]:
        """Yield the messages that have arrived, without blocking."""
        try:
            while not self.channel.closed and self.channel.poll():
                message: ChildMessage = json.decode(self.channel.recv_bytes(), type=ChildMessage)
                self._record_message(message)
                yield message
        except EOFError, OSError:
            self.channel.close()

    def set_assignment(self, assignment: Assignment) -> None:
        """Set the slots and tasks that it serves. The first call starts its worker."""
        if not self.is_stopping and assignment != self._assignment:
            self.has_started, self._assignment = True, assignment
            self.was_restricted |= bool(assignment.slot_counts)
            self._send_command(assignment)

    def request_url(self) -> None:
        """Make it send the store's URL with the current credentials."""
        if self.has_started:
            self._send_command(UrlRequest())

    def describe_fault(self) -> str | None:
        """Return why it must be replaced, or None."""
        if stuck_attempts := self.health.stuck_attempts:
            return stuck_attempts[0].describe()
        if self._get_stall_duration() > self._lease:
            return f"its event loop has been blocked for {self._lease:g} s"
        if (
            self._unresponsive_seconds > UNRESPONSIVE_THRESHOLD
            and self.deadline_table.list_overdue_jobs(monotonic())
        ):
            return "a handler has exceeded its timeout, and the process does not respond"
        return None

    def list_unresponsive_jobs(self) -> list[int]:
        """Return its running jobs if it cannot act on a cancellation, as when one holds the GIL."""
        is_unresponsive = self._unresponsive_seconds > UNRESPONSIVE_THRESHOLD
        return self.deadline_table.list_overdue_jobs(inf) if is_unresponsive else []

    def limit_cancelled_jobs(self, job_ids: Sequence[int]) -> None:
        """Treat its jobs among `job_ids` as timed out, once the grace period has passed."""
        for job_id in set(job_ids).intersection(self.list_unresponsive_jobs()):
            self.deadline_table.local_deadlines.setdefault(job_id, monotonic() + self._grace)

    def retire(self, fault: str | None) -> None:
        """Make it stop claiming, and exit when only its stuck attempts remain. Log `fault`."""
        if fault:
            log.warning("replacing process %d once its other jobs finish: %s", self.pid, fault)
        elif self.reached_limit:
            log.info("replacing process %d once its jobs finish: %s", self.pid, self.reached_limit)
        self.is_retiring = True
        self._send_command(Stop())

    def stop(self, grace: float) -> None:
        """Make it stop claiming, and kill it if it has not exited soon after `grace` seconds."""
        # A child that is still importing holds no job, and does not read commands yet.
        timeout = grace + EXIT_TIMEOUT if self.has_started else 0
        self._kill_at = min(self._kill_at, monotonic() + timeout)
        if self.has_started:
            self._send_command(Stop(grace))

    def interrupt_blocked_loop(self) -> None:
        """Signal it if an attempt is overdue, since that attempt may block its event loop."""
        if self.has_started and self.deadline_table.list_overdue_jobs(monotonic()):
            self._process.send_signal(INTERRUPT_SIGNAL)

    def check_exited(self) -> bool:
        """Kill it if it cannot exit by itself. Returns whether it has exited."""
        if self._process.poll() is None and not self._was_killed and self._check_must_kill():
            self._was_killed = True
            self._leftover_pids = list_process_trees([self.pid])
            self._process.kill()
        return self._process.returncode is not None

    def kill_subprocesses(self) -> bool:
        """After its exit, kill the subprocesses of its attempts. Returns whether all are gone."""
        if self._process.returncode == 0 and self.ended:
            return True
        self._exited_at = min(self._exited_at, monotonic())
        # Not sooner, or a handler would see its subprocess end, and report that as its outcome.
        root_pids = [self.pid, *self._leftover_pids, *self.health.detached_pids]
        self._leftover_pids = list_process_trees(root_pids)
        kill_processes(self._leftover_pids)
        return not self._leftover_pids or monotonic() > self._exited_at + KILL_TIMEOUT

    def describe_exit(self) -> str:
        """Return its exit status or fatal signal, as text."""
        if self._was_killed:
            return "killed by the supervisor"
        status = self._process.returncode
        return f"exit status {status}" if status >= 0 else signal.strsignal(-status) or "a signal"

    def reap(self) -> Deregistration:
        """After its exit, close its pipes and return the deregistration that releases its jobs."""
        self.channel.close()
        os.close(self._death_pipe_writer)
        suspended_ids = self.health.suspended_job_ids
        overdue_ids = self.deadline_table.list_overdue_jobs(monotonic())
        timed_out_ids = [job_id for job_id in overdue_ids if job_id not in suspended_ids]
        # A batch's timeout counts as a crash, so its jobs run in isolation and only one fails.
        return Deregistration(
            self.worker_id, self.has_crashed or BATCH_JOB_ID in timed_out_ids, timed_out_ids
        )

    def _send_command(self, command: Command) -> None:
        with suppress(OSError):  # It has just died.
            self.channel.send_bytes(json.encode(command))

    def _record_message(self, message: ChildMessage) -> None:
        match message:
            case Started():
                self.startup = message
            case ProcessHealth():
                self.health = message
            case LimitReached():
                self.reached_limit = message.reason
            case Ended():
                self.ended, self._leftover_pids = message, message.leftover_pids
                self._kill_at = min(self._kill_at, monotonic() + EXIT_TIMEOUT)

    def _get_stall_duration(self) -> float:
        return monotonic() - (self.health.loop_stalled_since or inf)

    def _measure_unresponsiveness(self, now: float) -> float:
        heartbeat = self.deadline_table.heartbeat
        if heartbeat == self._last_heartbeat and (heartbeat or self.is_frozen):
            self._unresponsive_seconds += min(now - self._checked_at, MAX_CHECK_INTERVAL)
        else:
            self._unresponsive_seconds = 0
        self._last_heartbeat, self._checked_at = heartbeat, now
        return self._unresponsive_seconds

    def _check_must_kill(self) -> bool:
        now, table = monotonic(), self.deadline_table
        if now >= self._kill_at:
            return True
        if (seconds := self._measure_unresponsiveness(now)) < UNRESPONSIVE_THRESHOLD:
            return False
        if seconds > self._lease * FROZEN_LEASE_FRACTION and (
            self.is_frozen or not table.running_count
        ):
            log.warning("killing process %d, which has not run for %.0f s", self.pid, seconds)
            return True
        if seconds > EXIT_TIMEOUT and 0 < table.running_count <= len(table.list_overdue_jobs(now)):
            return True
        # An attempt that timed out after the last heartbeat probably holds the GIL, and then no
        # other job can finish. As a crash, a repeat makes those jobs run in isolation.
        timed_out_count = len(table.list_overdue_jobs(now - self._grace))
        self._is_crash = timed_out_count > len(table.list_overdue_jobs(table.heartbeat))
        self._is_crash &= seconds > self._grace
        return self._is_crash
