"""Stores claim and delete consecutive ids as a range, which must match no other job."""

from itertools import count

import pytest

from sendoff.core.claim import AckAndClaimRequest, AckBatch, ClaimRequest

WORKER_ID = 1
JOB_COUNT = 40


@pytest.fixture
def job_store(app, record_call):
    job_store = app._producer.store
    job_store.prepare()
    job_store.register_worker(WORKER_ID, "manual")
    return job_store


@pytest.fixture
def claim_jobs(job_store, record_call):
    tokens = count(1)

    def claim_jobs():
        request = ClaimRequest(next(tokens), "default", (record_call.name,), 100)
        response = job_store.ack_and_claim(
            AckAndClaimRequest(WORKER_ID, [], [request], full_scan=True)
        )
        return request.claim_token, [job.id for job in response.claim_results[0].jobs]

    return claim_jobs


def finish_jobs(job_store, claim_token, ids):
    batch = AckBatch(claim_token, "default", ids)
    job_store.ack_and_claim(AckAndClaimRequest(WORKER_ID, [batch], []))


def test_ack_keeps_a_running_job_between_its_first_and_last_id(
    app, job_store, record_call, claim_jobs
):
    app.enqueue_many(record_call.job(number) for number in range(JOB_COUNT))
    claim_token, ids = claim_jobs()
    # The first id, last id and length are those of a range.
    finish_jobs(job_store, claim_token, [*ids[:5], ids[-1], *ids[6:-1]])
    assert [job.id for job in app.jobs()] == [ids[5]]


def test_ack_of_a_range_requires_the_claim_token(app, job_store, record_call, claim_jobs):
    app.enqueue_many(record_call.job(number) for number in range(JOB_COUNT))
    claim_token, ids = claim_jobs()
    finish_jobs(job_store, claim_token + 1, ids)
    assert [job.id for job in app.jobs()] == ids


def test_ack_of_a_range_releases_its_order_keys_and_capacity(
    app, job_store, record_call, claim_jobs
):
    app.queue("default", capacity=JOB_COUNT + 1, overflow="shed")
    keyed = record_call.using(order_key="key")
    app.enqueue_many(record_call.job(number) for number in range(JOB_COUNT - 1))
    keyed.enqueue("first")
    claim_token, ids = claim_jobs()
    second = keyed.enqueue("second")
    assert len(ids) == JOB_COUNT
    finish_jobs(job_store, claim_token, ids)
    assert claim_jobs()[1] == [second.id]
    handles = app.enqueue_many(record_call.job(number) for number in range(JOB_COUNT + 1))
    assert [handle.admission for handle in handles] == ["accepted"] * JOB_COUNT + ["shed"]
