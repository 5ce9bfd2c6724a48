import pytest
from asgiref.sync import async_to_sync
from django.db import transaction

from sendoff.testing import Sandbox
from tests.django_project.library import tasks


@pytest.mark.stores("sqlite", "postgres")
def test_schedule_changes_follow_the_atomic_block(app):
    for name, must_roll_back in ("rolled back", True), ("committed", False):
        with transaction.atomic():
            app.upsert_schedule(name, "@daily", app.job(tasks.succeed_on, 1))
            app.run_schedule(name)
            transaction.set_rollback(must_roll_back)
    app.pause_schedule("committed")
    assert [(status.name, status.paused) for status in app.list_schedules()] == [
        ("committed", True)
    ]
    assert len(app.jobs()) == 1


@pytest.mark.stores("sqlite")
def test_sandbox_runs_only_the_committed_schedule(app):
    with Sandbox(app) as sandbox:
        for name, must_roll_back in ("rolled back", True), ("committed", False):
            with transaction.atomic():
                app.upsert_schedule(name, "@every 1h", app.job(tasks.echo, name))
                transaction.set_rollback(must_roll_back)
        async_to_sync(app.aupsert_schedule)("async", "@every 2h", app.job(tasks.echo, "async"))
        sandbox.advance(2.5 * 3600)
    assert sorted(tasks.calls) == [("async",), ("committed",), ("committed",)]
