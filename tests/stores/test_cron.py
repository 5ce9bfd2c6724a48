import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest
import pytz
from dateutil.tz import gettz

import sendoff
from sendoff.core.cron import CronExpression
from tests.stores.database import execute
from tests.support.waiting import get_queue_status, wait_until

HOUR = 3600
DAY = 24 * HOUR
# Days on which clocks change: by an hour, at midnight, by half an hour and by two hours.
DST_TRANSITIONS = [
    ("Europe/Berlin", "2030-03-31"),
    ("Europe/Berlin", "2030-10-27"),
    ("America/New_York", "2030-03-10"),
    ("America/New_York", "2030-11-03"),
    ("America/Santiago", "2030-04-07"),
    ("America/Santiago", "2030-09-08"),
    ("America/Havana", "2030-11-03"),
    ("Australia/Lord_Howe", "2030-04-07"),
    ("Australia/Lord_Howe", "2030-10-06"),
    ("Antarctica/Troll", "2030-03-31"),
    ("Antarctica/Troll", "2030-10-27"),
]


def list_runs_around(expression, zone, day, load_zone=str):
    """Return the run times of the three days around `day`, polling every half hour."""
    cron = CronExpression(expression, load_zone(zone), "once")
    midnight = datetime.fromisoformat(day).replace(tzinfo=ZoneInfo(zone))
    start, end = (int((midnight + timedelta(days=days)).timestamp()) for days in (-1, 2))
    run_times = [start - 1]
    for now in range(start, end, HOUR // 2):
        if run_at := cron.get_latest_run(run_times[-1], now):
            assert run_at == now == cron.get_next_run(run_times[-1])
            run_times.append(run_at)
    return run_times[1:]


@pytest.mark.parametrize(("zone", "day"), DST_TRANSITIONS)
def test_clock_change_leaves_a_run_each_day_and_each_real_interval(zone, day):
    for time in ("0 0", "30 1", "0 2", "30 2", "30 23"):
        run_times = list_runs_around(f"{time} * * *", zone, day)
        days = {datetime.fromtimestamp(run_at, ZoneInfo(zone)).date() for run_at in run_times}
        assert len(run_times) == len(days) == 3
    run_times = list_runs_around("*/30 * * * *", zone, day)
    assert {later - earlier for earlier, later in pairwise(run_times)} == {HOUR / 2}


@pytest.mark.parametrize(
    ("zone", "day"), [transition for transition in DST_TRANSITIONS if "Howe" not in transition[0]]
)
@pytest.mark.parametrize("expression", ["@hourly", "30 * * * *", "0 30 * * * *"])
def test_hourly_schedule_runs_each_real_hour(zone, day, expression):
    run_times = list_runs_around(expression, zone, day)
    assert {later - earlier for earlier, later in pairwise(run_times)} == {HOUR}


@pytest.mark.parametrize("load_zone", [pytz.timezone, gettz])
def test_zones_of_other_libraries_behave_like_zoneinfo(load_zone):
    for zone, day in DST_TRANSITIONS:
        for expression in "0 12 * * *", "30 1 * * *", "30 2 * * *", "@hourly":
            expected = list_runs_around(expression, zone, day)
            assert list_runs_around(expression, zone, day, load_zone) == expected


@pytest.mark.parametrize(
    ("weekdays", "expected"),
    [
        ("SAT-SUN", "Sat Sun"),
        ("fri-0", "Fri Sat Sun"),
        ("5-7", "Fri Sat Sun"),
        ("mon-sun/3", "Mon Thu Sun"),
        ("wed,sat-mon", "Mon Wed Sat Sun"),
        ("7-1", "Mon Sun"),
        ("sun-sun", "Sun"),
    ],
)
def test_weekday_range_can_reach_or_pass_sunday(weekdays, expected):
    cron = CronExpression(f"0 9 * * {weekdays}", UTC, "once")
    monday = datetime(2030, 1, 7, tzinfo=UTC).timestamp()
    run_times = [
        cron.get_latest_run(monday + day * DAY, monday + (day + 1) * DAY) for day in range(7)
    ]
    assert [
        f"{datetime.fromtimestamp(run_at, UTC):%a}" for run_at in run_times if run_at
    ] == expected.split()


@pytest.mark.parametrize(
    ("expression", "expected_run"),
    [
        ("@hourly", "2030-01-02 12:00"),
        ("@daily", "2030-01-03"),
        ("@midnight", "2030-01-03"),
        ("@weekly", "2030-01-06"),
        ("@monthly", "2030-02-01"),
        ("@yearly", "2031-01-01"),
        ("@annually", "2031-01-01"),
        ("0 9 * * MON-FRI", "2030-01-03 09:00"),
        ("0 0 29 2 *", "2032-02-29"),
        ("*/20 * * * * *", "2030-01-02 11:30:20"),
    ],
)
def test_expression_returns_its_next_run(expression, expected_run):
    now = datetime(2030, 1, 2, 11, 30, tzinfo=UTC).timestamp()
    run_at = CronExpression(expression, UTC, "once").get_next_run(now)
    assert run_at == datetime.fromisoformat(expected_run).replace(tzinfo=UTC).timestamp()


@pytest.mark.stores("memory")
@pytest.mark.parametrize(
    ("expression", "options", "expected_error"),
    [
        ("* * *", {}, "not valid"),
        ("61 * * * *", {}, "not valid"),
        ("0 0 31 2 *", {}, "not valid"),
        ("@dialy", {}, "@daily"),
        ("@daily", {"tz": "Europe/Berlim"}, "time zone"),
        ("@daily", {"tz": None}, "time zone"),
        ("@daily", {"missed": "all"}, "skip"),
    ],
)
def test_invalid_schedule_is_rejected_where_it_is_declared(
    app, record_call, expression, options, expected_error
):
    with pytest.raises(sendoff.ConfigurationError, match=expected_error):
        app.cron(expression, record_call.job(1), **options)


def test_run_is_enqueued_once_though_its_job_finishes_and_workers_restart(
    app, record_call, clock, calls
):
    app.cron("@hourly", record_call.job("run"))
    counts = []
    # The clock is then set back, and passes the same run time again.
    for seconds in (0, HOUR - 1, 1, 0, 1, -60, 120, HOUR):
        clock.advance(seconds)
        app.drain()
        counts.append(len(calls))
    assert counts == [0, 0, 1, 1, 1, 1, 1, 2]


def test_workers_that_start_together_enqueue_a_run_once(app, record_call, clock, calls):
    app.cron("@hourly", record_call.job("run"))
    app.drain()
    barrier = threading.Barrier(4, lambda: clock.advance(HOUR), timeout=60)

    def run_worker():
        for _ in range(4):
            barrier.wait()
            app.drain()

    with ThreadPoolExecutor(4) as pool:
        for worker in [pool.submit(run_worker) for _ in range(4)]:
            worker.result()
    assert len(calls) == 4


def test_running_worker_enqueues_a_run(app, record_call, clock, calls):
    app.cron("* * * * *", record_call.job("run"))
    clock.advance(59.9)
    with app.worker():
        clock.advance(1)
        wait_until(lambda: calls)
    assert calls == ["run"]


@pytest.mark.parametrize(("day", "hours"), [("2030-03-31", 23), ("2030-10-27", 25)])
def test_schedules_follow_their_zone_through_a_clock_change(
    app, record_call, clock, calls, day, hours
):
    berlin = ZoneInfo("Europe/Berlin")
    app.cron("@hourly", record_call.job("hourly"), tz="Europe/Berlin")
    app.cron("30 2 * * *", record_call.job("night"), tz=berlin)
    app.cron("@daily", record_call.job("midnight"), tz=berlin)
    clock.set(datetime.fromisoformat(day).replace(tzinfo=berlin))
    app.drain()
    for _ in range(hours):
        assert "midnight" not in calls
        clock.advance(HOUR)
        app.drain()
    assert [calls.count(name) for name in ("hourly", "night", "midnight")] == [hours, 1, 1]


def test_runs_missed_in_downtime_run_once_or_are_skipped(app, record_call, clock, calls, caplog):
    app.cron("@hourly", record_call.job("once"))
    app.cron("@hourly", record_call.job("skip"), missed="skip")
    app.drain()
    clock.advance(400 * DAY + HOUR / 2)
    app.drain()
    assert calls == ["once"]
    assert "skips the run" in caplog.text
    clock.advance(HOUR / 2 + 5)
    app.drain()
    assert sorted(calls) == ["once", "once", "skip"]


def test_schedules_that_differ_only_in_their_options_both_run(app, record_call, clock, calls):
    for tenant in ("north", "south"):
        app.cron("@hourly", record_call.using(headers={"tenant": tenant}).job("run"))
    app.drain()
    clock.advance(HOUR)
    app.drain()
    assert calls == ["run", "run"]


def test_scheduled_run_waits_for_capacity_in_a_full_queue(app, record_call, clock, calls, caplog):
    app.queue("default", capacity=1, overflow="reject")
    app.cron("@hourly", record_call.job("run"))
    filler = record_call.using(delay=DAY).enqueue("filler")
    app.drain()
    clock.advance(HOUR)
    app.drain()
    assert (calls, get_queue_status(app).scheduled) == ([], 1)
    assert "waits for capacity" in caplog.text
    filler.cancel()
    app.drain()
    assert calls == ["run"]


@pytest.mark.stores("sqlite")
def test_processes_agree_on_a_schedule_whose_argument_is_a_set(url, project):
    project.use_store(url)
    project.write_file(
        "shop.py",
        """
        import sendoff

        app = sendoff.App()

        @app.task
        def report(regions: set[str]) -> None: ...

        app.cron("@yearly", report.job({"north", "east", "south", "west"}))
        app.drain()
        """,
    )
    for seed in "123":
        project.environment["PYTHONHASHSEED"] = seed
        assert project.run_python("shop.py").returncode == 0
    assert execute(url, "SELECT count(*) FROM sendoff_schedules") == [1]
