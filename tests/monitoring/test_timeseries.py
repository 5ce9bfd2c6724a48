import json
import signal
import threading
from contextlib import ExitStack, suppress

import pytest

import sendoff
from sendoff.monitoring import timeseries
from tests.monitoring.helpers import run_rollup, running_worker, take_snapshot
from tests.monitoring.simulated_worker import SimulatedWorker
from tests.support.waiting import wait_until

COUNTER_FIELDS = ("arrivals", "completions", "failures", "dead", "shed", "refused")


def get_totals(app, queue="default"):
    counters = take_snapshot(app).total_counters[queue]
    return {name: count for name in COUNTER_FIELDS if (count := getattr(counters, name))}


def test_drain_leaves_every_outcome_counted_by_queue(app, clock, record_call, failing_task):
    @app.task(queue="mail", retry=sendoff.Retry(attempts=2))
    def flaky():
        if sendoff.current().attempt == 1:
            raise sendoff.RetryIn(0)

    app.enqueue_many([record_call.job(1)] * 5 + [failing_task.job()] * 2 + [flaky.job()] * 3)
    record_call.using(expires=5).enqueue(1)
    clock.advance(8)
    app.drain()
    assert get_totals(app) == {"arrivals": 8, "completions": 5, "failures": 2, "dead": 3}
    assert get_totals(app, "mail") == {"arrivals": 3, "completions": 3, "failures": 3}
    recent = take_snapshot(app).recent_counters["default"]
    assert (recent.mean_wait, recent.runs) == (pytest.approx(8), 7)


def test_workers_that_stop_together_count_each_job_once(app, record_call, calls):
    with ExitStack() as workers:
        for _ in range(3):
            workers.enter_context(app.worker())
        for _ in range(20):
            app.enqueue_many([record_call.job(1)] * 50)
        drains = [threading.Thread(target=app.drain) for _ in range(2)]
        for drain in drains:
            drain.start()
        for drain in drains:
            drain.join()
        wait_until(lambda: len(calls) == 1000)
    # A stop does not wait long for its last report.
    wait_until(lambda: get_totals(app)["completions"] >= 1000)
    assert get_totals(app) == {"arrivals": 1000, "completions": 1000}


def test_late_outcome_reports_are_not_counted_as_arrivals(app, clock, record_call):
    worker, unreported = SimulatedWorker(app), 0
    app.enqueue_many([record_call.job(1)] * 100)
    for _ in range(12):
        worker.submit_report(unreported)
        clock.advance(2)
        unreported = worker.complete_jobs(10)
    assert get_totals(app) == {"arrivals": 100, "completions": 100}


def test_cancelled_jobs_neither_end_nor_hide_later_arrivals(app, clock, record_call):
    app.enqueue_many([record_call.job(1)] * 10)
    run_rollup(app)
    app.cancel(queue="default")
    for _ in range(3):
        clock.advance(2)
        run_rollup(app)
    app.enqueue_many([record_call.job(1)] * 4)
    app.drain()
    assert get_totals(app) == {"arrivals": 14, "completions": 4}


def test_shed_jobs_are_counted_without_a_producer_report(app, record_call):
    app.queue("default", capacity=2, overflow="shed")
    app.enqueue_many([record_call.job(1)] * 5)
    app.drain()
    assert get_totals(app) == {"arrivals": 2, "completions": 2, "shed": 3}


def test_refusals_are_counted_when_the_producer_closes(app, record_call):
    app.queue("default", capacity=1, overflow="reject")
    for _ in range(4):
        with suppress(sendoff.QueueFull):
            record_call.enqueue(1)
    app.close()
    wait_until(lambda: take_snapshot(app).total_counters)
    assert get_totals(app) == {"arrivals": 1, "refused": 3}


def test_depth_and_lag_are_kept_for_each_period(app, clock, record_call):
    for _ in range(3):
        record_call.enqueue(1)
        run_rollup(app)
        clock.advance(10)
    resolution, periods = timeseries.get_resolution(60), take_snapshot(app).read_periods(60)
    points = [period.queues["default"] for period in periods]
    assert resolution == 10
    assert [(item.depth, item.lag, item.counters.arrivals) for item in points] == [
        (1, 0, 1),
        (2, 10, 1),
        (3, 20, 1),
    ]


def test_expired_periods_are_deleted(app, clock, record_call, monkeypatch):
    monkeypatch.setattr(timeseries, "RESOLUTIONS", {10: 4, 60: 3})
    worker, sizes = SimulatedWorker(app), []
    record_call.enqueue(1)
    for _ in range(40):
        clock.advance(10)
        worker.submit_report()
        sizes.append(len(app._get_store().read_entries(timeseries.SECTION).entries))
    assert max(sizes) == sizes[-1] == 4 + 3 + 1
    assert get_totals(app) == {"arrivals": 1}


@pytest.mark.stores("sqlite", "postgres")
def test_arrivals_go_to_the_right_queue_when_depths_are_estimates(
    app, clock, record_call, monkeypatch
):
    monkeypatch.setattr(timeseries, "ROLLUP_EXACT_COUNT_LIMIT", 100)
    for queue in "default", "still":
        app.enqueue_many([record_call.using(queue=queue).job(1)] * 3000)
    run_rollup(app)
    before = take_snapshot(app).total_counters
    app.enqueue_many([record_call.job(1)] * 500)
    clock.advance(2)
    run_rollup(app)
    growth = {
        name: item.arrivals - before[name].arrivals
        for name, item in take_snapshot(app).total_counters.items()
    }
    assert growth == {"default": 500, "still": 0}


@pytest.mark.stores("sqlite")
def test_status_gives_the_history_as_json(shop, run_cli, record_call):
    record_call.enqueue(1)
    shop.drain()
    history = run_cli("status --json").json["history"]["default"]
    assert history["total"] == history["last_minute"]
    assert history["total"]["completions"] == 1


@pytest.mark.stores("sqlite")
def test_watch_follows_the_store_until_it_is_interrupted(app, url, project, record_call):
    record_call.enqueue(1)
    project.use_store(url)
    table_watcher = project.start_sendoff("status", "--watch")
    json_watcher = project.start_sendoff("status", "--watch", "--json")
    wait_until(lambda: "done/s" in table_watcher.output and "\n" in json_watcher.output)
    with running_worker(app):
        wait_until(lambda: '"completions": 1' in json_watcher.output)
    for watcher in table_watcher, json_watcher:
        watcher.send_signal(signal.SIGINT)
        assert watcher.wait(30) == 0
    frames = [json.loads(line) for line in json_watcher.output.splitlines()]
    assert [frame["queues"][0]["ready"] for frame in (frames[0], frames[-1])] == [1, 0]


def test_schedule_has_no_last_run_before_its_first_run(app, clock):
    app.cron("0 9 1 1 *", app.task(lambda: None, name="greet").job())
    app.drain()
    [new] = take_snapshot(app).schedules
    assert new.record.last_run_at is None
    clock.advance(new.next_run_at - take_snapshot(app).now + 60)
    app.drain()
    assert take_snapshot(app).schedules[0].record.last_run_at == new.next_run_at
