"""Each task's counters and the percentiles of its wait and run times."""

import random
import statistics

import pytest

import sendoff
from sendoff.core.history import HistoryEntry
from sendoff.core.task_counters import Histogram, TaskCounters
from sendoff.monitoring import task_statistics
from sendoff.monitoring.task_statistics import read_task_counters, read_task_totals
from sendoff.worker.task_metrics import TaskMetrics


def test_worker_reports_outcomes_and_times_by_task(app, clock, record_call):
    @app.task(name="fail", retry=sendoff.Retry(attempts=2, base=0))
    def fail() -> None:
        raise ValueError

    app.enqueue_many([*map(record_call.job, range(100)), fail.job()])
    app.task(lambda: None, name="delayed").using(delay=3000).enqueue()
    clock.advance(3500)
    app.drain()

    totals = read_task_totals(app._get_store())
    note, failing = totals["note"], totals["fail"]
    assert (note.completions, note.failure_rate, note.wait.count, note.run.count) == (
        100,
        0,
        100,
        100,
    )
    assert (failing.failures, failing.dead, failing.failure_rate) == (2, 1, 1)
    # The delayed job has waited since its due time, not since its enqueue.
    assert 3000 < note.wait.get_quantile(0.5) <= 4000
    assert 400 < totals["delayed"].wait.get_quantile(0.5) <= 600
    assert read_task_counters(app._get_store(), 600)[0] == totals


@pytest.mark.stores("sqlite")
def test_periods_expire_and_totals_do_not(app, clock):
    store = app._get_store()
    for day_count in (0, 20, 20):
        clock.advance(day_count * 86400)
        task_statistics.submit_task_counters(store, {"send mail": TaskCounters(completions=5)})
        task_statistics.merge_task_reports(store)

    assert read_task_totals(store)["send mail"].completions == 15
    for duration, expected in ((3600, 5), (86400, 5), (30 * 86400, 10)):
        counters, seconds = read_task_counters(store, duration)
        assert (counters["send mail"].completions, seconds) == (expected, duration)
    # The first report's time, the total, two days, an hour and a minute.
    assert len(store.read_entries(task_statistics.SECTION).entries) == 6


def test_sampled_percentiles_are_close_to_the_exact_ones():
    rng, metrics = random.Random(1), TaskMetrics()
    durations = [rng.lognormvariate(-3, 1) for _ in range(50_000)]
    entries = [HistoryEntry(1, "task", "", 0, 0, int(value * 1e6), None) for value in durations]
    for start in range(0, len(entries), 250):
        metrics.record_successes(0, entries[start : start + 250])

    run, exact = metrics.pop_counters()["task"].run, statistics.quantiles(durations, n=100)
    assert run.count == len(durations)
    for percent in (50, 95, 99):
        assert run.get_quantile(percent / 100) == pytest.approx(exact[percent - 1], rel=0.15)


def test_cumulative_counts_include_each_bound_and_overflow():
    histogram = Histogram()
    assert histogram.get_quantile(0.5) is None
    for seconds in (0, 0.005, 0.006, 1e9):
        histogram.add_duration(seconds)
    counts = histogram.list_cumulative_counts()
    assert (counts[:2], counts[-2][1], counts[-1][1]) == ([(0.005, 2), (0.01, 3)], 3, 4)
