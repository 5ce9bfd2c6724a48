"""Every action, performed in Chromium on each durable store."""

import pytest
from playwright.sync_api import expect

import sendoff
from tests.dashboard.browser import MARKUP, assert_page_fits, perform_action, refresh_until
from tests.dashboard.fixtures import create_failing_task, list_job_ids
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("sqlite", "postgres")


def test_dead_jobs_are_rerun_and_purged_individually_by_group_and_all_at_once(page, app):
    fail = create_failing_task(app)
    app.enqueue_many(fail.job(reason) for reason in ("a", "b", "c", "c", "d", "d", "e", "f"))
    app.drain()
    page.goto("job?id=1")
    perform_action(page, "Re-run", "Retried job 1.")
    page.goto("job?id=2")
    perform_action(page, "Purge…", "Purged job 2.")
    perform_action(page, "Re-run…", "Retried 2 dead jobs", page.locator("article", has_text=": c"))
    page.get_by_role("link", name="ValueError: d").click()
    expect(page.locator("tbody th")).to_have_text(["#6", "#5"])
    perform_action(page, "Purge…", "Purged 2 dead jobs")
    assert (list_job_ids(app, "ready"), list_job_ids(app, "dead")) == ([1, 3, 4], [7, 8])
    perform_action(page, "Re-run all…", "Retried 2 dead jobs.")
    app.drain()
    page.reload()
    perform_action(page, "Purge all…", "Purged 5 dead jobs.")
    assert app.jobs() == []


def test_queue_and_partition_are_paused_and_resumed(page, app, record_call):
    record_call.using(partition_key="acme").enqueue(1)
    page.goto("queue?name=default")
    for verb, is_paused in (("Pause", True), ("Resume", False)):
        perform_action(page, verb, f'{verb}d queue "default"')
        perform_action(page, f"{verb} partition…", f'{verb}d partition "acme"')
        assert (app.status()[0].paused, app.list_partitions("default")[0].paused) == (
            is_paused,
        ) * 2


def test_job_is_run_now_shows_live_progress_and_is_stopped(page, app, latch):
    @app.task(name="import")
    def import_rows():
        job = sendoff.current()
        job.set_progress(10, total=200, message=MARKUP)
        latch.hold()
        job.set_progress(150, total=200, message="rows")
        wait_until(lambda: job.is_cancelled)

    for _ in range(2):
        import_rows.using(delay=3600).enqueue()
    page.goto("job?id=2")
    perform_action(page, "Cancel job…", "Cancelled job 2.")
    page.goto("job?id=1")
    progress = page.locator("#job-progress")
    with app.worker():
        perform_action(page, "Run now", "Job 1 is due now.")
        refresh_until(page, progress.is_visible)
        expect(progress).to_contain_text(f"5% · 10 of 200 · {MARKUP}")
        assert_page_fits(page)
        latch.open()
        refresh_until(page, lambda: progress.locator("progress").get_attribute("value") == "150")
        perform_action(page, "Stop…", "Stopping job 1.")
        refresh_until(page, page.get_by_role("heading", name="Job 1 cancelled").is_visible)


def test_schedule_is_paused_resumed_run_and_deleted(page, app, record_call):
    for name in (MARKUP, "other"):
        app.upsert_schedule(name, "0 8 1 1 *", record_call.job(1), overlap="skip")
    page.goto("schedules")
    page.get_by_label("Name or task").fill("img")
    page.get_by_role("button", name="Filter").click()
    expect(page.locator("tbody tr")).to_have_count(1)
    for verb, is_paused in (("Pause", True), ("Resume", False)):
        perform_action(page, verb, f'{verb}d schedule "{MARKUP}".')
        assert [item.paused for item in app.list_schedules()] == [is_paused, False]
    perform_action(page, "Run…", "Enqueued job 1")
    perform_action(page, "Run…", "already has job 1")
    assert_page_fits(page)
    perform_action(page, "Delete…", "Deleted schedule")
    assert [item.name for item in app.list_schedules()] == ["other"]
    assert list_job_ids(app, "ready") == [1]
