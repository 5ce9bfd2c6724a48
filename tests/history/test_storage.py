"""The history has one record for each job that a commit ended, in a bounded number of rows."""

import pytest

from sendoff.core import history
from sendoff.core.claim import AckAndClaimRequest, AckBatch, ClaimRequest, Deregistration, Outcome
from sendoff.core.history import DEFAULT_POLICY, HistoryChunk, HistoryEntry, build_row
from sendoff.core.job import JobFilter
from sendoff.monitoring import search
from tests.history.rows import list_recorded_ids
from tests.support.waiting import wait_until


def claim_jobs(store, worker_id, limit):
    store.register_worker(worker_id, "manual")
    request = AckAndClaimRequest(
        worker_id, [], [ClaimRequest(1, "default", ("note",), limit)], full_scan=True
    )
    return [job.id for job in store.ack_and_claim(request).claim_results[0].jobs]


def ack_jobs(store, worker_id, job_ids, kept_ids=()):
    entries = [HistoryEntry(id, "note", "{}", 0, 0, 0, None) for id in (*job_ids, *kept_ids)]
    chunk = HistoryChunk("default", "done", store.get_time(), 3600, entries)
    outcomes = [Outcome(id, "done", 1, 60, result="null") for id in kept_ids]
    row = build_row(chunk, {"note": DEFAULT_POLICY})
    batch = AckBatch(1, "default", job_ids, outcomes=outcomes, history=row)
    store.ack_and_claim(AckAndClaimRequest(worker_id, [batch], []))


def list_rows(app):
    return app._get_store().list_history_rows().rows


# A batch of 20 or more consecutive ids takes another path than a smaller one.
@pytest.mark.parametrize("job_count", [4, 40])
def test_repeated_or_stale_acknowledgement_adds_no_record(app, record_call, job_count):
    store = app._get_store()
    app.enqueue_many(map(record_call.job, range(job_count)))
    *job_ids, kept_id = claim_jobs(store, 1, job_count)
    store.deregister_worker(Deregistration(1, crashed=True))
    claim_jobs(store, 2, job_count)
    ack_jobs(store, 1, job_ids, [kept_id])
    assert list_rows(app) == []

    ack_jobs(store, 2, job_ids[1:2])
    # This batch repeats one job, so only its other records are new.
    ack_jobs(store, 2, job_ids, [kept_id])
    ack_jobs(store, 2, job_ids, [kept_id])
    assert list_recorded_ids(app) == [*job_ids, kept_id]
    assert sum(row.record_count for row in list_rows(app)) == job_count


def test_size_stays_flat_when_each_commit_ends_one_job(app, record_call, monkeypatch):
    monkeypatch.setattr(history, "MAX_RECORD_COUNT", 40)
    monkeypatch.setattr(history, "MERGED_RECORD_COUNT", 10)
    store, job_ids = app._get_store(), []
    for worker_id in range(1, 5):
        app.enqueue_many(map(record_call.job, range(25)))
        for job_id in claim_jobs(store, worker_id, 25):
            ack_jobs(store, worker_id, [job_id])
            job_ids.append(job_id)
        store.compact_history()
        recorded_ids = list_recorded_ids(app)
        assert recorded_ids == job_ids[-len(recorded_ids) :]
        assert min(len(job_ids), 40) <= len(recorded_ids) < 50
        assert len(list_rows(app)) < 15


def test_worker_deletes_expired_rows(app, clock, record_call):
    record_call.enqueue("old").cancel()
    clock.advance(86000)
    recent = record_call.enqueue("recent")
    recent.cancel()
    clock.advance(1000)
    with app.worker():
        wait_until(lambda: list_recorded_ids(app) == [recent.id])


def test_search_finds_records_that_are_merged_while_it_runs(app, record_call, monkeypatch):
    monkeypatch.setattr(history, "MERGED_RECORD_COUNT", 4)
    monkeypatch.setattr(search, "MIN_SCAN_SIZE", 1)
    store = app._get_store()
    handles = app.enqueue_many(map(record_call.job, range(8)))
    for handle in handles:
        store.delete_jobs(JobFilter(handle.id))
    read_rows = store.read_history_rows

    def read_and_compact(*arguments):
        text = read_rows(*arguments)
        store.compact_history()
        return text

    monkeypatch.setattr(store, "read_history_rows", read_and_compact)
    assert [job.id for job in app.search_jobs()] == [handle.id for handle in reversed(handles)]
    assert len(list_rows(app)) < len(handles)
