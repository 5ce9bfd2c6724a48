from datetime import timedelta

import pytest

import sendoff
from sendoff.testing import Sandbox

pytestmark = pytest.mark.stores("memory")


def test_schedule_that_a_handler_upserts_runs_at_each_due_time(app, record_call, calls):
    @app.task
    def subscribe() -> None:
        app.upsert_schedule("digest", timedelta(minutes=20), record_call.job("digest"))

    app.cron("@every 1m", record_call.job("deleted"), name="deleted")
    with Sandbox(app) as sandbox:
        assert app.delete_schedule("deleted")
        subscribe.enqueue()
        sandbox.advance(timedelta(hours=1))
    assert (calls, app.list_schedules()) == (["digest"] * 3, [])


def test_schedules_can_be_left_off(app, record_call, calls):
    app.cron("@hourly", record_call.job("declared"), name="report")
    with Sandbox(app, schedules=False) as sandbox:
        app.upsert_schedule("digest", "@hourly", record_call.job("upserted"))
        assert sandbox.advance(timedelta(days=30)) == 0
        app.run_schedule("report")
        sandbox.run()
    assert calls == ["declared"]


def test_overlap_skip_waits_for_a_suspended_workflow(app, calls):
    @app.workflow
    def sync_stock(workflow: sendoff.Workflow) -> None:
        workflow.sleep_for("supplier", timedelta(minutes=90))
        calls.append("synced")

    with Sandbox(app) as sandbox:
        app.upsert_schedule("stock", timedelta(hours=1), sync_stock.job(), overlap="skip")
        sandbox.advance(timedelta(hours=5))
        assert len(calls) == 2
        assert len(sandbox.enqueued(sync_stock)) == 3
