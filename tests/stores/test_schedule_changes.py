"""Each due time runs once through deploys and clock steps. The clock starts at midnight."""

from contextlib import ExitStack, closing

import pytest

import sendoff
from sendoff.monitoring.snapshot import StoreSnapshot
from sendoff.worker.scheduler import Scheduler
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("sqlite", "postgres")

MINUTE = 60
HOUR = 3600
DAY = 24 * HOUR


@pytest.fixture
def deploy(app, url, clock):
    """Start a worker's scheduler for an App with the given (expression, argument) schedules."""
    clock.set(clock.now.replace(hour=0, minute=0, second=0))
    with ExitStack() as cleanup:

        def deploy(*schedules, name=None, task="report", schedule_name=None):
            release = cleanup.enter_context(closing(sendoff.App(url, name=name)))
            store = release._producer.store
            store.clock = lambda: clock.now.timestamp()
            store.prepare()
            report = release.task(name=task)(lambda label: None)
            for expression, label in schedules:
                release.cron(expression, report.job(label), name=schedule_name)
            scheduler = Scheduler(store, release._state.build_worker_config(None, 0, drain=True))
            scheduler.enqueue_due_runs()
            return scheduler

        yield deploy


@pytest.fixture
def run_schedulers(clock):
    def run_schedulers(step_count, step, *schedulers):
        for _ in range(step_count):
            clock.advance(step)
            for scheduler in schedulers:
                scheduler.enqueue_due_runs()

    return run_schedulers


@pytest.fixture
def list_runs(app, clock, deploy):
    """Return each job's argument, and the hours from the start to its enqueue."""
    start = clock.now.timestamp()
    return lambda: [
        (job.payload.split('"')[3], round((job.created_at - start) / HOUR, 2)) for job in app.jobs()
    ]


@pytest.mark.parametrize(
    ("edited", "expected"),
    [
        (("0 1 * * *", "new"), [("new", 2)]),
        (("0 4 * * *", "old"), [("old", 2), ("old", 4)]),
        (("0 4 * * *", "new"), [("new", 2), ("new", 4)]),
    ],
)
def test_edit_keeps_the_missed_run(deploy, clock, run_schedulers, list_runs, edited, expected):
    deploy(("0 1 * * *", "old"))
    clock.advance(2 * HOUR)
    run_schedulers(3, HOUR, deploy(edited), deploy(edited))
    assert list_runs() == expected


def test_edit_and_rollback_run_no_past_time(app, deploy, run_schedulers, list_runs):
    deploy(("0 2 * * *", "a"))
    run_schedulers(3, HOUR, deploy(("0 9 * * *", "a")))
    run_schedulers(23, HOUR, deploy(("0 2 * * *", "a")))
    assert list_runs() == [("a", 26)]
    assert len(StoreSnapshot(app._producer.store).schedules) == 1


def test_overlapping_releases_enqueue_each_due_time_once(deploy, run_schedulers, list_runs):
    old = deploy(("@hourly", "kept"), ("@hourly", "old"))
    new = deploy(("@hourly", "new"), ("@hourly", "kept"))
    run_schedulers(1, HOUR, old, new)
    run_schedulers(1, HOUR, new, old)
    assert list_runs() == [("kept", 1), ("old", 1), ("new", 2), ("kept", 2)]


def test_restored_schedule_skips_the_time_of_its_removal(app, deploy, run_schedulers, list_runs):
    deploy(("0 2 * * *", "a"))
    run_schedulers(1, 3 * HOUR, deploy())
    assert StoreSnapshot(app._producer.store).schedules == []
    run_schedulers(23, HOUR, deploy(("0 2 * * *", "a")))
    assert list_runs() == [("a", 26)]


def test_worker_without_a_schedule_does_not_stop_it_elsewhere(
    deploy, clock, run_schedulers, list_runs
):
    scheduler = deploy(("@hourly", "a"))
    run_schedulers(1, HOUR, scheduler, deploy())
    clock.advance(1.5 * HOUR)
    deploy(("@hourly", "a"))
    assert list_runs() == [("a", 1), ("a", 2.5)]


@pytest.mark.parametrize("option", ["name", "task"])
def test_other_apps_schedules_are_separate(deploy, clock, list_runs, option):
    for _ in range(2):
        for value in "shop", "depot":
            deploy(("@hourly", "a"), **{option: value})
        deploy(**{option: "third"})
        clock.advance(1.5 * HOUR)
    assert list_runs() == [("a", 1.5)] * 2


def test_schedule_continues_after_the_clock_steps_forward_and_back(
    deploy, run_schedulers, list_runs
):
    scheduler = deploy(("@hourly", "a"))
    for step in HOUR, 4 * HOUR, -4 * HOUR:
        run_schedulers(1, step, scheduler)
    run_schedulers(5, HOUR, scheduler)
    assert [hour for _, hour in list_runs()] == [1, 5, 2, 3, 4, 6]


def test_clock_step_back_repeats_no_run(deploy, run_schedulers, list_runs):
    scheduler = deploy(("@hourly", "a"))
    for step in 10 * HOUR, -MINUTE, MINUTE, -30 * DAY, HOUR, 30 * DAY - HOUR, HOUR:
        run_schedulers(1, step, scheduler)
    assert [hour for _, hour in list_runs()] == [10, 11 - 30 * 24, 11]


def test_running_worker_notices_a_new_task_and_its_schedule(app, clock, calls):
    with app.worker():
        record = app.task(name="record")(lambda: calls.append("run"))
        app.cron("@hourly", record.job())
        wait_until(lambda: StoreSnapshot(app._producer.store).schedules)
        clock.advance(HOUR)
        wait_until(lambda: calls)
    assert calls == ["run"]


def test_naming_a_schedule_continues_it_and_stops_the_old_release(
    app, deploy, clock, run_schedulers, list_runs
):
    old = deploy(("@hourly", "a"))
    clock.advance(1.5 * HOUR)
    run_schedulers(1, HOUR / 2, old, deploy(("@hourly", "a"), schedule_name="hourly"))
    assert list_runs() == [("a", 1.5), ("a", 2)]
    assert [status.name for status in app.list_schedules()] == ["hourly"]
