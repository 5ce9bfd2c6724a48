"""The shop on one SQLite file."""

import signal
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from random import Random

from chaos.checker.report import Report
from chaos.faults import build_process_faults
from chaos.injector import Fault, NoTarget
from chaos.processes import ProcessGroup
from chaos.settings import Settings
from chaos.shop.soak import Soak


def run(settings: Settings) -> Report:
    path = settings.directory / "shop.db"

    @contextmanager
    def hold_lock(rng: Random) -> Iterator[str]:
        with closing(sqlite3.connect(path, timeout=0.3)) as connection:
            try:
                connection.execute("BEGIN IMMEDIATE")
            except sqlite3.OperationalError:
                raise NoTarget from None
            yield path.name

    with Soak(settings, f"sqlite:///{path}") as soak:
        return soak.run(
            [
                *build_process_faults(soak.process_group, soak.record),
                Fault("hold the write lock", 2, hold_lock, (0.2, 2)),
                Fault("hold the write lock past a lease", 0.2, hold_lock, (11, 12)),
                Fault("kill everything", 0.7, partial(kill_everything, soak.process_group)),
            ]
        )


@contextmanager
def kill_everything(process_group: ProcessGroup, rng: Random) -> Iterator[str]:
    """Kill every process that has the file open, so that SQLite recovers from the WAL."""
    for program in process_group.workers + process_group.producers:
        if program.exit_status is None:
            program.signal_group(signal.SIGKILL)
    yield "everything"
