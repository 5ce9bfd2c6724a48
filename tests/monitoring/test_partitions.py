"""Partitions in `status`, `why`, `doctor`, the metrics and job listings."""

import shlex

import pytest
from prometheus_client.parser import text_string_to_metric_families

import sendoff
from sendoff.monitoring.doctor import diagnose
from sendoff.monitoring.prometheus import MAX_EXPORTED_PARTITIONS
from tests.monitoring.helpers import (
    list_checks,
    running_worker,
    take_snapshot,
    wait_for_explanation,
    wait_for_finding,
)
from tests.monitoring.simulated_worker import SimulatedWorker
from tests.monitoring.test_prometheus import get_sample_value, scrape_metrics
from tests.support.waiting import wait_until

UNUSUAL_KEY = '-a "b" [red]\\ \x1b[2J\n$(c)'


def enqueue_jobs(app, task, key, job_count, *arguments):
    jobs = [task.using(partition_key=key).job(*arguments)] * job_count
    app.enqueue_many(jobs)
    return app.jobs(partition_key=key)


def test_jobs_are_listed_by_partition_in_every_state(app, failing_task, record_call):
    failing_task.using(partition_key="a").enqueue()
    app.drain()
    record_call.enqueue(0)
    for key in ("a", "b"):
        for options in ({}, {"delay": 60}, {"order_key": key}, {"order_key": key}):
            record_call.using(partition_key=key, **options).enqueue(0)
    assert [job.id for job in app.jobs(partition_key="a")] == [1, 3, 4, 5, 6]
    assert [job.id for job in app.jobs(partition_key="a", state="dead")] == [1]
    assert [job.id for job in app.jobs(queue="default", partition_key="b", after=7, limit=2)] == [
        8,
        9,
    ]
    assert app.jobs(partition_key="c") == app.jobs(2, partition_key="a") == []
    with pytest.raises(sendoff.ConfigurationError, match="partition_key=''"):
        app.jobs(partition_key="")


def test_paused_partition_is_not_a_missing_worker(app, record_call):
    [job] = enqueue_jobs(app, record_call, "acme", 1, 0)
    scheduled = record_call.using(partition_key="acme", delay=60).enqueue(0)
    app.configure_partition("default", "acme", paused=True)
    command = "`sendoff resume default --partition=acme`"
    assert command in wait_for_explanation(app, job, "partition-paused")
    assert command in wait_for_explanation(app, scheduled, "scheduled")
    assert command in wait_for_finding(app, "paused-partition").remedy
    assert list_checks(app) == ["paused-partition"]
    record_call.enqueue(0)
    assert list_checks(app) == ["unserved-queue", "paused-partition"]


def test_job_waits_for_the_concurrency_of_its_partition(app, blocking_task, latch):
    app.queue("default", partition_concurrency=2)
    jobs = enqueue_jobs(app, blocking_task, "acme", 30)
    with running_worker(app, latch):
        sentence = wait_for_explanation(app, jobs[-1], "partition-concurrency-limited")
        assert 'partition "acme" of queue "default" is at its concurrency of 2, with 28' in sentence
        text = scrape_metrics(app)
        labels = {"queue": "default", "partition": "acme"}
        assert get_sample_value(text, "sendoff_partition_throttled", **labels) == 1
        assert get_sample_value(text, "sendoff_partition_jobs", **labels, state="running") == 2
        assert get_sample_value(text, "sendoff_partition_jobs", **labels, state="ready") == 28


def test_job_waits_for_the_rate_of_its_partition(app, record_call, calls):
    app.queue("default", partition_rate="1/h")
    jobs = enqueue_jobs(app, record_call, "acme", 3, 0)
    with running_worker(app):
        wait_until(lambda: calls)
        assert "rate of 1/h" in wait_for_explanation(app, jobs[-1], "partition-rate-limited")


@pytest.mark.stores("memory")
@pytest.mark.parametrize("partition_count", [1, 40])
@pytest.mark.parametrize(
    ("settings", "check"),
    [
        ({"paused": True}, "paused-partition"),
        ({"rate": "1/h"}, "throttled-partition"),
        # This bucket is full again at every snapshot.
        ({"rate": "1000/s"}, "throttled-partition"),
    ],
)
def test_blocked_backlog_needs_no_more_workers(
    app, clock, record_call, partition_count, settings, check
):
    keys = [f"tenant{number}" for number in range(partition_count)]
    for key in keys:
        app.configure_partition("default", key, **settings)
    with app.worker():
        # This takes the only token of each partition that has a rate.
        app.enqueue_many(record_call.using(partition_key=key).job(0) for key in keys)
        wait_until(lambda: "paused" in settings or not app.jobs())
    worker = SimulatedWorker(app)
    worker.submit_report()
    for _ in range(10):
        clock.advance(4)
        jobs = [record_call.using(partition_key=key).job(0) for key in keys]
        app.enqueue_many(jobs * (80 // partition_count))
        worker.submit_report(4)
    assert list_checks(app) == [check]
    [estimate] = diagnose(take_snapshot(app)).capacity
    assert (estimate.backlog, estimate.partition_backlog) == (0, app.status()[0].ready)
    assert "not for workers" in estimate.summary
    wait_for_explanation(app, record_call.using(partition_key="new").enqueue(0), "ready")


@pytest.mark.stores("memory")
def test_paused_partition_does_not_hide_a_shortage_of_workers(app, clock, record_call):
    enqueue_jobs(app, record_call, "acme", 5, 0)
    app.configure_partition("default", "acme", paused=True)
    worker = SimulatedWorker(app)
    worker.submit_report()
    for _ in range(10):
        clock.advance(2)
        enqueue_jobs(app, record_call, "other", 40, 0)
        worker.submit_report(20)
    assert list_checks(app) == ["capacity", "paused-partition"]


@pytest.mark.stores("memory")
def test_partition_labels_are_bounded_and_keep_the_paused_ones(app, record_call):
    app.enqueue_many(
        record_call.using(queue=f"queue{number % 15}", partition_key=f"tenant{number}").job(0)
        for number in [*range(600)] * 2
    )
    record_call.using(partition_key=UNUSUAL_KEY).enqueue(0)
    app.configure_partition("default", UNUSUAL_KEY, paused=True)
    text = scrape_metrics(app)
    keys = {
        sample.labels["partition"]
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if "partition" in sample.labels
    }
    assert len(keys) == MAX_EXPORTED_PARTITIONS
    labels = {"queue": "default", "partition": UNUSUAL_KEY}
    assert get_sample_value(text, "sendoff_partition_paused", **labels) == 1


@pytest.mark.stores("sqlite", "postgres")
def test_commands_pause_show_and_resume_a_partition(
    app, url, run_cli, record_call, calls, monkeypatch
):
    monkeypatch.setenv("SENDOFF_URL", url)
    [job] = enqueue_jobs(app, record_call, UNUSUAL_KEY, 1, "unusual")
    app.configure_partition("default", UNUSUAL_KEY, rate="5/s")
    enqueue_jobs(app, record_call, "acme", 2, "acme")
    option = f"--partition={UNUSUAL_KEY}"
    outputs = [run_cli("pause default", option).text]
    assert [
        (partition["key"], partition["ready"], partition["paused"], partition["rate"])
        for partition in run_cli("status --json").json["partitions"]
    ] == [("acme", 2, False, None), (UNUSUAL_KEY, 1, True, "5/s")]
    assert [job["id"] for job in run_cli("jobs --json", option).json["jobs"]] == [job.id]
    outputs += [
        run_cli(line).out for line in ("status", "doctor", f"why {job.id}", f"jobs {job.id}")
    ]
    for output in outputs:
        assert r'-a "b" [red]\ \x1b[2J\n$(c)' in output
        assert "\x1b" not in output
    app.drain()
    assert calls == ["acme", "acme"]
    command = run_cli(f"why {job.id} --json").json["explanation"].split("`")[1]
    assert "Resumed partition" in run_cli("", *shlex.split(command)[1:]).text
    app.drain()
    assert calls[-1] == "unusual"


@pytest.mark.stores("sqlite")
def test_invalid_partition_pauses_nothing(app, url, run_cli, record_call):
    record_call.enqueue(0)
    assert "not empty" in run_cli("pause default --partition '' --url", url).error_line
    assert "no queue" in run_cli("pause defualt --partition acme --url", url).error_line
    assert not app.status()[0].paused
    assert app.list_partitions("default") == []
