"""Each load is a list of steps: how many jobs arrive, and how many end, between two reports."""

import pytest
from pytest import approx

from sendoff.monitoring.backend_advice import DAY
from sendoff.monitoring.doctor import diagnose
from tests.monitoring.helpers import list_checks, take_snapshot, wait_for_finding
from tests.monitoring.simulated_worker import SimulatedWorker

pytestmark = pytest.mark.stores("memory")


@pytest.fixture
def simulate_load(app, clock, record_call):
    def simulate_load(
        steps,
        *,
        backlog=1,
        concurrency=10,
        interval=2,
        run_time=1.0,
        task=record_call,
        **extra_counters,
    ):
        worker = SimulatedWorker(app, concurrency)
        app.enqueue_many([task.job(1)] * backlog)
        worker.submit_report()
        for arrival_count, completion_count in steps:
            clock.advance(interval)
            app.enqueue_many([task.job(1)] * arrival_count)
            worker.submit_report(worker.complete_jobs(completion_count), run_time, **extra_counters)
        return next(iter(diagnose(take_snapshot(app)).capacity), None)

    return simulate_load


def test_backlog_clears_at_the_service_rate_minus_the_arrival_rate(app, simulate_load):
    estimate = simulate_load([(12, 20)] * 10, backlog=480)
    assert (estimate.arrival_rate, estimate.service_rate, estimate.backlog) == (6, 10, 400)
    assert (estimate.catch_up, estimate.concurrency_needed) == (100, 8)
    assert wait_for_finding(app, "capacity").severity == "warning"


def test_overload_never_clears_and_reports_the_needed_concurrency(app, simulate_load):
    assert simulate_load([(32, 20)] * 10).catch_up is None
    finding = wait_for_finding(app, "capacity")
    assert finding.severity == "critical"
    assert finding.remedy == "Add workers or raise the queue's concurrency, to at least 20"


def test_backlog_that_soon_clears_is_no_finding(app, simulate_load):
    assert simulate_load([(0, 20)] * 3, backlog=260).catch_up == 20
    assert list_checks(app) == []


@pytest.mark.parametrize(
    ("arrivals", "rate"),
    [
        ([0, 0, 2000, 0, 0], 0),
        ([4, 4, 4, 2000], 2),
        ([2000, 4, 4], 2),
        ([4, 4, 100, 1900, 4, 4], 2),
        ([0, 0, 500, 500, 500, 500, 0], 0),
        # These are not single bursts: one recurs, and one continues.
        ([0, 400, 0, 0, 400, 0, 0, 400], 75),
        ([0, 0, 0, 0, 100, 100, 100], 50),
    ],
)
def test_single_burst_is_excluded_from_the_arrival_rate(simulate_load, arrivals, rate):
    assert simulate_load([(count, 20) for count in arrivals]).arrival_rate == rate


def test_single_sample_gives_no_estimate(simulate_load):
    assert simulate_load([(2000, 20)]) is None


def test_jobs_slower_than_a_minute_are_measured_over_a_longer_time(simulate_load):
    # Two slots end a job each every five minutes, and none has ended in the last four.
    steps = ([(1, 0)] + [(0, 0)] * 13 + [(0, 2)]) * 6 + [(1, 0)] + [(0, 0)] * 11
    estimate = simulate_load(steps, backlog=35, concurrency=2, interval=20, run_time=300)
    assert (estimate.run_time, estimate.backlog) == (300, 30)
    assert estimate.catch_up == approx(30 * 300, rel=0.05)


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [({"rate": "2/s"}, "Raise the queue's rate of 2/s"), ({"global_concurrency": 2}, "global_")],
)
def test_queue_limit_sets_the_service_rate_and_the_remedy(app, simulate_load, settings, remedy):
    app.queue("default", **settings)
    assert simulate_load([(20, 4)] * 5).service_rate == approx(2, rel=0.05)
    assert remedy in wait_for_finding(app, "capacity").remedy


def test_single_key_service_rate_is_measured_since_its_backlog_began(
    app, record_call, simulate_load
):
    steps = [(1, 1)] * 10 + [(500, 1)] + [(0, 2)] * 3
    estimate = simulate_load(steps, backlog=0, task=record_call.using(order_key="doc:7"))
    assert estimate.service_rate == 1
    assert "use more keys" in wait_for_finding(app, "capacity").remedy


def test_worker_whose_slots_are_mostly_idle_needs_more_processes(app, simulate_load):
    load = {"run_time": 0.001, "saturated_slot_seconds": 20, "ended_while_saturated": 20}
    assert simulate_load([(0, 20)] * 3, backlog=2000, **load).service_rate == 10
    assert "add worker processes" in wait_for_finding(app, "capacity").remedy


def test_jobs_that_a_full_queue_sheds_count_as_demand(app, simulate_load):
    app.queue("default", capacity=100, overflow="shed")
    assert simulate_load([(60, 20)] * 5, backlog=100).arrival_rate == approx(30, rel=0.1)


def test_thousand_jobs_a_day_need_no_broker(app, simulate_load):
    simulate_load([(10, 10)] * 100, backlog=0, interval=DAY / 101)
    summary = diagnose(take_snapshot(app)).backend.summary
    assert summary.startswith("Stay in memory: no broker is needed for 1,000 jobs in the last day")


def test_peak_rate_includes_a_burst(app, simulate_load):
    simulate_load([(2, 2)] * 5 + [(1000, 1000)] + [(2, 2)] * 5, backlog=0, interval=2)
    assert diagnose(take_snapshot(app)).backend.peak_rate == 500


def test_peak_rate_includes_a_burst_that_preceded_the_workers(app, simulate_load):
    simulate_load([(0, 600), (0, 400)], backlog=1000, interval=2)
    assert diagnose(take_snapshot(app)).backend.peak_rate == 300


@pytest.mark.stores("sqlite", "postgres")
@pytest.mark.parametrize(
    ("counters", "expected_text"),
    [
        ({"claims": 1000, "collisions": 700}, "lose 70% of their time or their claims"),
        ({"served_seconds": 1000, "store_time": 600}, "lose 60%"),
    ],
)
def test_contention_under_load_advises_the_next_backend(app, store, counters, expected_text):
    rate, advice = (100, "postgresql") if store == "sqlite" else (1000, "broker")
    app.queue("default", capacity=1)
    SimulatedWorker(app).submit_report(arrivals=rate * 600, **counters)
    assert diagnose(take_snapshot(app)).backend.advice == advice
    assert expected_text in wait_for_finding(app, "backend").evidence


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize(
    "counters", [{"arrivals": 5000 * 600}, {"arrivals": 600, "claims": 1000, "collisions": 700}]
)
def test_load_or_contention_alone_gives_no_advice(app, counters):
    app.queue("default", capacity=1)
    SimulatedWorker(app).submit_report(**counters)
    assert diagnose(take_snapshot(app)).backend.advice == "stay"
    assert "backend" not in list_checks(app)
