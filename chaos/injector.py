"""Injects faults in a seeded order, and clears each after its duration."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from itertools import count
from random import Random

from chaos.processes import ProcessGroup
from chaos.recorder import Recorder
from chaos.settings import Settings

POLL_INTERVAL = 0.02
# After the requested fault count, the interval grows by this factor so that producers finish.
SLOWDOWN_FACTOR = 4


class NoTarget(Exception):
    """The fault has no running target."""


@dataclass(frozen=True)
class Fault:
    """A fault, its relative frequency, and the range of its duration in seconds."""

    name: str
    weight: float
    # Entering the context injects the fault, and exiting clears it.
    inject: Callable[[Random], AbstractContextManager[object]]
    duration_range: tuple[float, float] = (0, 0)


class FaultInjector:
    """Injects and clears faults, and restarts the processes that exit."""

    def __init__(self, settings: Settings, process_group: ProcessGroup, record: Recorder) -> None:
        self.fault_counts: Counter[str] = Counter()
        self._settings = settings
        self._process_group = process_group
        self._record = record
        self._active_faults: list[tuple[float, ExitStack]] = []

    def inject_faults(self, faults: Sequence[Fault]) -> None:
        """Inject `faults` until the fault and job counts are reached, or the timeout expires."""
        settings = self._settings
        due_at = time.monotonic()
        deadline = due_at + settings.timeout
        try:
            for index in count():
                # One generator for each fault, so that a skipped fault does not change the later
                # ones.
                rng = Random(f"{settings.seed}:fault:{index}")
                due_at += rng.uniform(0.2, 1.8) * self._get_interval()
                while time.monotonic() < min(due_at, deadline) and not self._is_finished():
                    self._poll()
                if self._is_finished() or time.monotonic() > deadline:
                    break
                self._inject_fault(rng.choices(faults, [fault.weight for fault in faults])[0], rng)
                self._poll()
            while self._active_faults:
                self._poll()
        finally:
            self._clear_due_faults(float("inf"))

    def _get_interval(self) -> float:
        settings = self._settings
        interval = settings.seconds / settings.faults
        return (
            interval if self.fault_counts.total() < settings.faults else interval * SLOWDOWN_FACTOR
        )

    def _is_finished(self) -> bool:
        return (
            self.fault_counts.total() >= self._settings.faults
            and not self._process_group.is_producing
        )

    def _inject_fault(self, fault: Fault, rng: Random) -> None:
        seconds = rng.uniform(*fault.duration_range)
        cleanup = ExitStack()
        try:
            target = cleanup.enter_context(fault.inject(rng))
        except NoTarget:
            return
        self._active_faults.append((time.monotonic() + seconds, cleanup))
        self.fault_counts[fault.name] += 1
        self._record("fault", name=fault.name, target=target, seconds=seconds)

    def _poll(self) -> None:
        self._clear_due_faults(time.monotonic())
        self._process_group.restart_exited()
        time.sleep(POLL_INTERVAL)

    def _clear_due_faults(self, now: float) -> None:
        for entry in [entry for entry in self._active_faults if entry[0] <= now]:
            self._active_faults.remove(entry)
            entry[1].close()
