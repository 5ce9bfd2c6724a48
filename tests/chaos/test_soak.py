"""Short runs of the soak, on the real source and on a broken copy."""

import importlib
import shutil
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pytest

import sendoff
from chaos.checker.events import read_events
from chaos.checker.history import History
from chaos.faults import freeze_processes
from chaos.injector import Fault
from chaos.settings import Settings
from chaos.shop.soak import Soak
from tests.support.waiting import wait_until

pytestmark = pytest.mark.timeout(400)

# Its first faults come early, are of many kinds, and are soon over.
SEED = 4162


@pytest.mark.stores("sqlite", "postgres")
def test_short_soak_breaks_no_property(store, tmp_path, request):
    if store == "postgres":
        # Skips or fails like any other test if PostgreSQL is not installed.
        request.getfixturevalue("postgres")
    run = importlib.import_module(f"chaos.runs.{store}").run
    report = run(Settings(tmp_path, SEED, jobs=3000, faults=10, seconds=8))
    assert report.passed, str(report)
    assert report.statistics["partitioned jobs checked"] > 0


def test_soak_catches_a_build_without_fencing(postgres_url, tmp_path, monkeypatch):
    copy = shutil.copytree(Path(sendoff.__file__).parent, tmp_path / "broken" / "sendoff")
    fence = copy / "worker" / "current.py"
    assert "raise ClaimLost(" in fence.read_text()
    fence.write_text(fence.read_text().replace("raise ClaimLost(", "ClaimLost("))
    monkeypatch.setenv("PYTHONPATH", str(copy.parent))

    @contextmanager
    def freeze_mid_effect(rng):
        # This worker's handlers run on after it resumes, so only fencing can stop them.
        embedded = [worker for worker in soak.process_group.workers if worker.name == "embedded"]
        job = wait_until(lambda: find_started_effect(tmp_path, "embedded"), timeout=90)
        with freeze_processes(soak.record, embedded, "all", rng) as target:
            lock_connection.commit()
            wait_until(lambda: count_effects(lock_connection, job) == 1, timeout=90)
        # The run kills the workers as soon as the queues are empty, which they may already be.
        wait_until(lambda: count_effects(lock_connection, job) == 2, timeout=90)
        yield target

    settings = Settings(tmp_path, SEED, jobs=1500, faults=1, seconds=1)
    with Soak(settings, postgres_url) as soak, psycopg.connect(postgres_url) as lock_connection:
        # The lock blocks effect handlers until every worker has claimed some.
        lock_connection.execute("LOCK TABLE effects")
        report = soak.run([Fault("freeze", 1, freeze_mid_effect)])

    assert "had 2 effects" in str(report.violations["effects happened exactly once"])


def find_started_effect(directory, worker):
    history = History([*read_events(directory, worker), *read_events(directory, "producer*")])
    started = (name for name, job in history.jobs.items() if job.task == "effect" and job.starts)
    return next(started, None)


def count_effects(connection, job):
    return connection.execute("SELECT count(*) FROM effects WHERE name = %s", [job]).fetchone()[0]
