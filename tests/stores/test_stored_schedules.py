"""Schedules that are upserted, paused, deleted and run while the application runs."""

import asyncio
import random
from contextlib import closing
from datetime import timedelta, timezone, tzinfo

import pytest
from msgspec.structs import replace

import sendoff
from sendoff.app.client import get_state
from sendoff.core.recurrence import Interval
from sendoff.stores.schedules import NamedSchedules, ScheduleWrite
from sendoff.worker.declared_schedules import REFRESH_BATCH_SIZE
from sendoff.worker.scheduler import Scheduler
from tests.stores.database import execute
from tests.support.waiting import wait_until

MINUTE = 60
HOUR = 3600
DAY = 24 * HOUR


def create_scheduler(app):
    state = get_state(app)
    return Scheduler(state.get_checked_store(), state.build_worker_config(None, 0, drain=True))


@pytest.fixture
def run_for(app, clock, record_call):
    """Advance the clock in steps under one worker's scheduler. Returns the new jobs' arguments."""
    scheduler, seen_ids = create_scheduler(app), set()

    def run_for(step_count, step=HOUR):
        for _ in range(step_count):
            clock.advance(step)
            scheduler.enqueue_due_runs()
        jobs = [job for job in app.jobs(limit=10_000) if job.id not in seen_ids]
        seen_ids.update(job.id for job in jobs)
        return [job.payload.split('"')[3] for job in jobs]

    return run_for


def test_upserted_schedule_is_listed_runs_and_is_deleted(app, record_call, clock, run_for):
    app.upsert_schedule("report:acme", "0 8 * * *", record_call.job("acme"), tz="Europe/Berlin")
    [status] = app.list_schedules()
    assert (status.name, status.task, status.tz) == ("report:acme", "note", "Europe/Berlin")
    assert (status.payload, status.declared) == ('{"value":"acme"}', False)
    assert status.next_run_at == clock.now.timestamp() + 7 * HOUR
    assert (run_for(6), run_for(1), run_for(4, 6 * HOUR)) == ([], ["acme"], ["acme"])
    assert app.list_schedules()[0].last_job_id == app.jobs()[-1].id
    assert [app.delete_schedule("report:acme") for _ in range(2)] == [True, False]
    assert (run_for(2, DAY), app.list_schedules()) == ([], [])


def test_running_worker_notices_an_upsert(app, record_call, clock, calls):
    async def upsert_schedule():
        await app.aupsert_schedule("late", timedelta(minutes=5), record_call.job("run"))

    with app.worker():
        asyncio.run(upsert_schedule())
        clock.advance(5 * MINUTE)
        wait_until(lambda: calls)
    assert calls == ["run"]


def test_interval_counts_from_its_creation_through_repeated_upserts(app, record_call, run_for):
    run_for(1, 7.123456)
    for expected in [], [], ["a"], [], [], ["a"]:
        app.upsert_schedule("poll", timedelta(minutes=90), record_call.job("a"))
        assert run_for(1, 30 * MINUTE) == expected
    assert app.list_schedules()[0].expression == "@every 1h30m"


def test_interval_has_each_due_time_exactly_once():
    generator = random.Random(1)
    for _ in range(300):
        start = 1.9e9 + generator.uniform(0, DAY)
        duration = timedelta(milliseconds=generator.randrange(100, 10**8))
        interval = Interval(Interval(duration, "once").expression, "once").anchor_at(start)
        first = interval.get_next_run(start)
        second = interval.get_next_run(first)
        assert first - start == pytest.approx(duration.total_seconds(), abs=0.0011)
        assert second - first == pytest.approx(duration.total_seconds(), abs=1e-5)
        assert interval.get_latest_run(start, first) == first
        assert interval.get_latest_run(first, second - 1e-6) is None


@pytest.mark.parametrize(("missed", "expected"), [("once", ["new"]), ("skip", [])])
def test_edit_keeps_the_missed_run(app, record_call, clock, run_for, missed, expected):
    app.upsert_schedule("report", "0 1 * * *", record_call.job("old"), missed=missed)
    clock.advance(2 * HOUR)
    app.upsert_schedule("report", "0 4 * * *", record_call.job("new"), missed=missed)
    assert (run_for(2, 0), run_for(2)) == (expected, ["new"])
    assert len(app.list_schedules()) == 1


@pytest.mark.parametrize("is_declared", [False, True])
def test_pause_outlasts_edits_and_restarts_and_skips_its_due_times(
    app, record_call, run_for, is_declared
):
    def store_schedule():
        if is_declared:
            app.cron("@hourly", record_call.job("a"), name="report")
        else:
            app.upsert_schedule("report", "@hourly", record_call.job("a"))

    store_schedule()
    app.pause_schedule("report")
    store_schedule()
    create_scheduler(app).enqueue_due_runs()
    assert run_for(3, 50 * MINUTE) == []
    assert [(status.paused, status.next_run_at) for status in app.list_schedules()] == [
        (True, None)
    ]
    app.resume_schedule("report")
    assert (run_for(1, MINUTE), run_for(1, 29 * MINUTE)) == ([], ["a"])


@pytest.mark.parametrize("is_declared", [False, True])
def test_overlap_skip_waits_until_the_previous_job_has_ended(
    app, record_call, run_for, is_declared
):
    if is_declared:
        app.cron("@hourly", record_call.job("a"), name="report", overlap="skip")
    else:
        app.upsert_schedule("report", "@hourly", record_call.job("a"), overlap="skip")
    manual = app.run_schedule("report")
    repeated = app.run_schedule("report")
    assert (manual.admission, repeated.admission, repeated.id) == (
        "accepted",
        "duplicate",
        manual.id,
    )
    assert run_for(2) == ["a"]
    assert manual.cancel()
    assert (run_for(1, 0), run_for(3)) == ([], ["a"])


def test_full_queue_delays_only_its_own_schedules(app, record_call, run_for):
    app.queue("small", capacity=3, overflow="reject")
    for index in range(5):
        app.upsert_schedule(f"a{index}", "@daily", record_call.using(queue="small").job("small"))
    app.upsert_schedule("b", "@daily", record_call.job("other"))
    assert sorted(run_for(1, DAY)) == ["other", "small", "small", "small"]
    with pytest.raises(sendoff.QueueFull):
        app.run_schedule("a0")
    app.cancel(queue="small")
    assert run_for(2, 1) == ["small", "small"]


def test_upserted_schedule_continues_after_the_clock_steps_forward_and_back(
    app, record_call, run_for
):
    app.upsert_schedule("report", "@hourly", record_call.job("a"))
    steps = HOUR, 365 * DAY, -365 * DAY, HOUR, -MINUTE, MINUTE
    assert [len(run_for(1, step)) for step in steps] == [1, 1, 0, 1, 0, 0]


def test_write_from_before_a_delete_does_not_replace_the_new_row(app, record_call):
    store = get_state(app).store
    app.upsert_schedule("report", "@hourly", record_call.job("old"))
    [stale] = store.read_schedules(NamedSchedules("", ["report"])).records
    write = ScheduleWrite(stale, stale.decode_job())
    app.delete_schedule("report")
    assert store.write_schedules([write]).indexes == []
    app.upsert_schedule("report", "@daily", record_call.job("new"))
    assert store.write_schedules([write]).indexes == []
    assert (app.list_schedules()[0].expression, app.jobs()) == ("0 0 * * *", [])


def test_deleted_declaration_stops_until_a_worker_starts(app, record_call, run_for):
    app.cron("@hourly", record_call.job("a"))
    run_for(1, 0)
    assert app.delete_schedule("note")
    assert (run_for(2), app.list_schedules()) == ([], [])
    create_scheduler(app).enqueue_due_runs()
    assert run_for(1) == ["a"]


@pytest.mark.stores("sqlite", "postgres")
def test_upsert_overrides_a_declaration_until_the_code_changes(app, url, record_call, run_for):
    app.cron("@hourly", record_call.job("code"), name="report")
    run_for(1, 0)
    app.upsert_schedule("report", "30 * * * *", record_call.job("edited"))
    create_scheduler(app).enqueue_due_runs()
    assert run_for(2, 30 * MINUTE) == ["edited"]
    with closing(sendoff.App(url)) as release:
        release.cron("@daily", release.task(name="note")(lambda: None).job(), name="report")
        create_scheduler(release).store_declarations()
    assert [status.expression for status in app.list_schedules()] == ["0 0 * * *"]


def test_unnamed_declaration_leaves_an_upserted_name_alone(app, record_call, run_for):
    app.upsert_schedule("note", "@hourly", record_call.job("upserted"))
    app.cron("@hourly", record_call.job("declared"))
    run_for(1, 0)
    assert sorted(run_for(1)) == ["declared", "upserted"]
    assert [status.name for status in app.list_schedules()] == ["note", "note#2"]


@pytest.mark.stores("sqlite", "postgres")
def test_apps_have_separate_schedules(url):
    with (
        closing(sendoff.App(url, name="shop")) as shop,
        closing(sendoff.App(url, name="z")) as other,
    ):
        for app, expression in (shop, "@daily"), (other, "@hourly"):
            app.upsert_schedule("report", expression, app.task(name="a")(lambda: None).job())
        assert [status.expression for status in shop.list_schedules()] == ["0 0 * * *"]
        shop.delete_schedule("report")
        assert [status.app for status in other.list_schedules()] == ["z"]


def test_many_schedules_are_read_only_when_due(app, record_call, run_for, monkeypatch):
    store = get_state(app).store
    app.upsert_schedule("template", "@daily", record_call.job("a"))
    [template] = store.read_schedules(NamedSchedules("", ["template"])).records
    copies = [replace(template, name=f"tenant:{index:04}", revision=0) for index in range(1100)]
    store.write_schedules([*map(ScheduleWrite, copies)])
    for index in range(100):
        app.cron("@daily", record_call.job("a"), name=f"declared:{index}")
    run_for(1, 0)
    read_schedules, row_counts = store.read_schedules, []

    def count_rows(query):
        page = read_schedules(query)
        row_counts.append(len(page.records))
        return page

    monkeypatch.setattr(store, "read_schedules", count_rows)
    assert (run_for(1), row_counts) == ([], [0, REFRESH_BATCH_SIZE])
    assert len(run_for(2, 12 * HOUR)) == len(app.list_schedules()) == 1201
    page = app.list_schedules("tenant:", after="tenant:0499", limit=2)
    assert [status.name for status in page] == ["tenant:0500", "tenant:0501"]


@pytest.mark.stores("sqlite")
def test_unknown_zone_stops_only_its_schedule(app, url, record_call, run_for, caplog):
    for name in "broken", "valid":
        app.upsert_schedule(
            name, "@hourly", record_call.job(name), tz=timezone(timedelta(hours=-3))
        )
    execute(url, "UPDATE sendoff_schedules SET zone = 'Mars/Olympus' WHERE name = 'broken'")
    assert run_for(1) == ["valid"]
    assert "schedule 'broken' cannot run: tz='Mars/Olympus'" in caplog.text


class UnnamedZone(tzinfo):
    def utcoffset(self, _):
        return timedelta(hours=1)

    def dst(self, _):
        return timedelta(0)


@pytest.mark.stores("memory")
@pytest.mark.parametrize(
    ("name", "expression", "options", "expected_error"),
    [
        (None, "@daily", {}, "name=None"),
        ("a\n", "@daily", {}, "printable"),
        ("a", timedelta(0), {}, "100 ms"),
        ("a", timedelta.max, {}, "100 years"),
        ("a", "@every soon", {}, "@every 1h30m"),
        ("a", 60, {}, "cron expression=60"),
        ("a", "@daily", {"overlap": "queue"}, "'allow', 'skip'"),
        ("a", "@daily", {"tz": UnnamedZone()}, "no name"),
    ],
)
def test_invalid_upsert_stores_nothing(app, record_call, name, expression, options, expected_error):
    with pytest.raises(sendoff.ConfigurationError, match=expected_error):
        app.upsert_schedule(name, expression, record_call.job(1), **options)
    assert app.list_schedules() == []


@pytest.mark.stores("memory")
def test_unknown_and_repeated_names_are_errors(app, record_call):
    for method in app.pause_schedule, app.resume_schedule, app.run_schedule:
        with pytest.raises(sendoff.ConfigurationError, match="no schedule 'report'"):
            method("report")
    app.cron("@daily", record_call.job(1), name="report")
    with pytest.raises(sendoff.ConfigurationError, match="two schedules are named 'report'"):
        app.cron("@daily", record_call.job(2), name="report")
