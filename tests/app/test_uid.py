"""`current().uid` as an idempotency key for outside services."""

import shutil
from datetime import UTC, datetime

import pytest

import sendoff
from sendoff.testing import Sandbox


def define_task(app, calls):
    @app.task(name="charge_card", retry=sendoff.Retry(base=0))
    def charge_card(failure_count: int = 0):
        job = sendoff.current()
        calls.append((job.id, job.uid))
        if job.attempt <= failure_count:
            raise ConnectionError

    return charge_card


def test_uid_is_stable_across_attempts_and_differs_between_jobs(app, calls):
    charge_card = define_task(app, calls)
    app.enqueue_many([charge_card.job(2), charge_card.job(2)])
    app.drain()
    assert (len(calls), len(set(calls)), len({uid for _, uid in calls})) == (6, 2, 2)


def test_restore_keeps_the_uids_of_stored_jobs_and_reuses_no_other(tmp_path, calls):
    path, backup_path = tmp_path / "jobs.db", tmp_path / "backup.db"
    app = sendoff.App(f"sqlite:///{path}")
    define_task(app, calls).enqueue()
    app.close()
    shutil.copy(path, backup_path)
    for restored_path in (path, backup_path):
        app = sendoff.App(f"sqlite:///{restored_path}")
        define_task(app, calls).enqueue()
        app.drain()
        app.close()
    assert sorted(job_id for job_id, _ in calls) == [1, 1, 2, 2]
    assert sorted(job_id for job_id, _ in set(calls)) == [1, 2, 2]


@pytest.mark.stores("memory", "sqlite")
def test_sandboxes_with_the_same_frozen_time_have_different_uids(app, url, calls):
    charge_card = define_task(app, calls)
    for _ in range(2):
        with Sandbox(app, url, start=datetime(2030, 1, 1, tzinfo=UTC)) as sandbox:
            charge_card.enqueue()
            sandbox.run()
    assert len({uid for _, uid in calls}) == 2
