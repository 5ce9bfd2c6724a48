"""One bulk enqueue stores each job with its own options, as separate enqueues would."""

import random
from datetime import UTC, datetime, timedelta

from msgspec.structs import replace

from tests.stores.manual_worker import ManualWorker


def test_each_job_keeps_its_own_options(app, clock, record_call):
    future = datetime.now(UTC) + timedelta(days=30)
    option_choices = [
        [{}, {"priority": 3}, {"priority": -1}],
        [{}, {"order_key": "a"}, {"order_key": 'b",{\\}\x1e'}],
        [{}, {"partition_key": "NULL"}, {"partition_key": "é"}],
        [{}, {"delay": 600}, {"at": future}],
        [{}, {"expires": 100 * 86400}, {"expires": future + timedelta(days=1)}],
        [{}, {"headers": {"tenant": "x"}}],
    ]
    choose = random.Random(1).choice
    jobs = []
    for number in range(60):
        options = {name: value for each in option_choices for name, value in choose(each).items()}
        jobs += [record_call.using(**options).job(number)] * choose([1, 1, 1, 2, 9])
    for job in jobs:
        app.enqueue_many([job])
    handles = app.enqueue_many(jobs)

    records = app.jobs(limit=1000)
    assert [record.id for record in records[len(jobs) :]] == [handle.id for handle in handles]
    for expected, actual in zip(records[: len(jobs)], records[len(jobs) :], strict=True):
        ignored = {"id": 0, "created_at": 0, "due_at": 0, "expires_at": 0}
        assert replace(actual, **ignored) == replace(expected, **ignored)
        assert abs(actual.due_at - expected.due_at) < 300
        assert abs((actual.expires_at or 0) - (expected.expires_at or 0)) < 300


def test_jobs_beyond_the_capacity_are_shed_in_order(app, record_call):
    app.queue("default", capacity=3, overflow="shed")
    handles = app.enqueue_many(record_call.using(order_key=key).job(0) for key in "abbbc")
    assert [handle.admission for handle in handles] == ["accepted"] * 3 + ["shed"] * 2
    assert [job.order_key for job in app.jobs()] == [*"abb"]


def test_keys_keep_their_order_after_the_clock_is_set_back(app, clock, record_call):
    first_ids = [record_call.using(order_key=key).enqueue(0).id for key in "ab"]
    clock.advance(-60)
    app.enqueue_many(record_call.using(order_key=key).job(1) for key in "ab")
    assert sorted(ManualWorker(app).claim()) == first_ids


def test_every_key_of_a_large_call_gets_a_head(app, record_call):
    handles = app.enqueue_many(record_call.using(order_key=str(key)).job(0) for key in range(5301))
    worker = ManualWorker(app)
    job_ids = [job_id for claim in iter(lambda: worker.claim(2000), []) for job_id in claim]
    assert sorted(job_ids) == [handle.id for handle in handles]
