from concurrent.futures import ThreadPoolExecutor

import pytest

from sendoff.core.admission import CapacityExceeded
from sendoff.core.job import InsertBatch, JobAttributes, JobFilter
from sendoff.core.message import OUTBOX, get_overflow_queue, get_publish_task
from sendoff.core.message_move import (
    DeadLetter,
    DedupKeys,
    DuplicateKeys,
    FinalState,
    InsertMessagesRequest,
    LeaseRequest,
    MoveMessagesRequest,
    PeekRequest,
    RejectedMessage,
    StaleRequest,
)

TASK = get_publish_task("orders")
CURRENT_REVISION, OUTDATED_REVISION = ("section", 0), ("section", 1)
DEDUP_KEYS = DedupKeys("scope", {"key": 1}, 0, 0)


@pytest.fixture
def peek_payloads(backend):
    def peek_payloads(limit=10, skip_ids=()):
        batch = backend.peek_messages(PeekRequest(OUTBOX, limit, list(skip_ids)))
        return [job.payload for job in batch.jobs]

    return peek_payloads


@pytest.fixture
def lease_payloads(backend):
    def lease_payloads(holder_id, skip_ids=()):
        batch = backend.lease_messages(LeaseRequest(OUTBOX, 10, holder_id, 10, list(skip_ids)))
        return [job.payload for job in batch.jobs]

    return lease_payloads


def build_deliveries(*payloads):
    return [InsertBatch(JobAttributes("ship", "ship"), list(payloads))]


def summarize_jobs(app):
    return {
        job.payload: (job.task, job.state, [failure.error for failure in job.failures])
        for job in app.jobs()
    }


def test_peek_returns_due_messages_in_order_and_removes_none(
    app, backend, clock, append_messages, peek_payloads
):
    append_messages("4", delay=60)
    first_id, _ = append_messages("1", "2")
    append_messages("3", priority=9, expires_in=500)
    assert peek_payloads() == ["1", "2", "3"]
    assert peek_payloads(2) == ["1", "2"]
    assert peek_payloads(2, [first_id]) == ["2", "3"]
    batch, now = backend.peek_messages(PeekRequest(OUTBOX, 10)), clock.now.timestamp()
    assert (batch.now, batch.due_in) == (now, 60)
    assert (batch.jobs[2].created_at, batch.jobs[2].expires_at) == (now, now + 500)
    clock.advance(60)
    assert peek_payloads() == ["1", "2", "3", "4"]
    app.pause(OUTBOX)
    assert peek_payloads() == []


def test_peek_lists_the_overflow_queues_that_have_messages(backend, append_messages):
    occupied, emptied = get_overflow_queue("a"), get_overflow_queue("b")
    append_messages("1", queue=occupied)
    backend.ack_messages(emptied, append_messages("2", queue=emptied))
    assert backend.peek_messages(PeekRequest(OUTBOX, 1)).overflow_queues == [occupied]


def test_peek_neither_needs_nor_changes_the_lease(append_messages, peek_payloads, lease_payloads):
    append_messages("1")
    assert peek_payloads() == lease_payloads(1) == peek_payloads() == ["1"]
    assert lease_payloads(2) == []


def test_leased_messages_go_to_one_holder_until_expiry_or_release(
    backend, clock, append_messages, lease_payloads
):
    job_ids = append_messages("1")
    assert (lease_payloads(1), lease_payloads(2), lease_payloads(1)) == (["1"], [], ["1"])
    assert backend.lease_messages(LeaseRequest(OUTBOX, 1, 2, 10)).is_leased_by_other
    clock.advance(11)
    assert (lease_payloads(2), lease_payloads(1)) == (["1"], [])
    assert (lease_payloads(2, job_ids), lease_payloads(1)) == ([], [])
    backend.release_lease(OUTBOX, 2)
    assert lease_payloads(1) == ["1"]


def test_empty_queue_is_not_leased(append_messages, lease_payloads):
    assert lease_payloads(1) == []
    append_messages("1")
    assert lease_payloads(2) == ["1"]


def test_leased_messages_cannot_be_deleted(backend, append_messages, lease_payloads):
    job_ids, job_filter = append_messages("1"), JobFilter(queue=OUTBOX, states=("waiting",))
    lease_payloads(1)
    assert backend.delete_jobs(job_filter) == []
    backend.release_lease(OUTBOX, 1)
    assert backend.delete_jobs(job_filter) == job_ids


def test_delivery_attempts_are_counted_for_each_message(backend, append_messages):
    first_id, second_id = append_messages("1", "2")
    job_ids = [first_id, first_id, second_id, first_id, 999]
    assert list(map(backend.count_delivery_attempt, job_ids)) == [0, 1, 0, 2, 0]


def test_ack_deletes_or_finishes_messages(app, backend, clock, append_messages):
    deleted_id, dead_id, done_id, _ = append_messages("1", "2", "3", "4")
    final_states = [
        FinalState(dead_id, "dead", "renamed", "reason"),
        FinalState(done_id, "done", TASK, None, 60, "0"),
    ]
    backend.ack_messages(OUTBOX, [deleted_id], final_states)
    assert summarize_jobs(app) == {
        "2": ("renamed", "dead", ["reason"]),
        "0": (TASK, "done", []),
        "4": (TASK, "waiting", []),
    }
    clock.advance(61)
    backend.run_maintenance(full_scan=True)
    assert app.jobs(done_id) == []


def test_ack_skips_messages_that_are_not_in_the_queue(app, backend, append_messages):
    [job_id], [other_id] = append_messages("1"), append_messages("2", queue=get_overflow_queue("a"))
    backend.ack_messages(OUTBOX, [job_id, other_id, 999])
    assert [job.id for job in app.jobs()] == [other_id]


def test_move_removes_messages_and_inserts_deliveries(app, backend, append_messages, peek_payloads):
    routed_id, dead_id, _ = append_messages("1", "2", "3")
    final_states = [FinalState(dead_id, "dead", "renamed", "reason")]
    [result] = backend.move_messages(
        MoveMessagesRequest(OUTBOX, [routed_id], final_states, build_deliveries("4"))
    )
    assert summarize_jobs(app) == {
        "2": ("renamed", "dead", ["reason"]),
        "3": (TASK, "waiting", []),
        "4": ("ship", "ready", []),
    }
    assert list(result.ids) == [job.id for job in app.jobs(queue="ship")]
    assert peek_payloads() == ["3"]


def test_failed_move_changes_nothing(app, backend, append_messages):
    def move_messages(job_ids, revision, *payloads):
        request = MoveMessagesRequest(OUTBOX, job_ids, [], build_deliveries(*payloads), revision)
        return backend.move_messages(request)

    backend.upsert_queue("ship", {"capacity": 1})
    job_ids = append_messages("1", "2")
    original_jobs = app.jobs()
    assert move_messages(job_ids, OUTDATED_REVISION, "3") == StaleRequest(True)
    assert move_messages([*job_ids, 999], CURRENT_REVISION, "3") == StaleRequest(False)
    assert isinstance(move_messages(job_ids, CURRENT_REVISION, "3", "4"), CapacityExceeded)
    assert app.jobs() == original_jobs
    assert isinstance(move_messages(job_ids, CURRENT_REVISION, "3"), list)


def test_insert_stores_everything_or_nothing(app, backend):
    def insert_messages(revision, *payloads):
        rejected = [RejectedMessage("rejected", "0", "reason")]
        batches = build_deliveries(*payloads)
        return backend.insert_messages(
            InsertMessagesRequest(OUTBOX, batches, rejected, DEDUP_KEYS, revision)
        )

    backend.upsert_queue("ship", {"capacity": 1})
    assert insert_messages(OUTDATED_REVISION, "1") == StaleRequest(True)
    assert isinstance(insert_messages(CURRENT_REVISION, "1", "2"), CapacityExceeded)
    assert (app.jobs(), backend.find_dedup_keys("scope", ["key"])) == ([], set())
    assert isinstance(insert_messages(CURRENT_REVISION, "1"), list)
    assert summarize_jobs(app) == {
        "0": ("rejected", "dead", ["reason"]),
        "1": ("ship", "ready", []),
    }
    assert backend.find_dedup_keys("scope", ["key", "other"]) == {"key"}


def count_concurrent_successes(write, request):
    with ThreadPoolExecutor(6) as executor:
        return sum(isinstance(result, list) for result in executor.map(write, [request] * 6))


def test_one_of_several_concurrent_moves_succeeds(app, backend, append_messages):
    request = MoveMessagesRequest(
        OUTBOX, append_messages("1"), [], build_deliveries("2"), CURRENT_REVISION
    )
    assert count_concurrent_successes(backend.move_messages, request) == 1
    assert [job.payload for job in app.jobs()] == ["2"]


def test_one_of_several_concurrent_inserts_succeeds(app, backend):
    request = InsertMessagesRequest(OUTBOX, build_deliveries("2"), dedup_keys=DEDUP_KEYS)
    assert count_concurrent_successes(backend.insert_messages, request) == 1
    assert [job.payload for job in app.jobs()] == ["2"]


def test_dedup_keys_stay_in_their_scope_until_pruned(backend):
    def insert_keys(scope, keys, stored_at, prune_before=0):
        dedup_keys = DedupKeys(scope, dict.fromkeys(keys, 2**62), stored_at, prune_before)
        return backend.insert_messages(InsertMessagesRequest(OUTBOX, dedup_keys=dedup_keys))

    assert insert_keys("one", ["a"], 10) == insert_keys("one", ["b"], 20) == []
    assert insert_keys("one", ["c", "a"], 30) == DuplicateKeys({"a": 2**62})
    assert insert_keys("other", ["a"], 10) == insert_keys("one", ["c"], 30, prune_before=15) == []
    assert insert_keys("one", ["a", "b"], 40) == DuplicateKeys({"b": 2**62})
    assert insert_keys("other", ["a"], 40) == DuplicateKeys({"a": 2**62})


def test_deferred_messages_return_in_order_when_the_dead_one_is_retried(
    backend, append_messages, peek_payloads
):
    dead_id, deferred_id, other_id = append_messages("1", "2", "3")
    backend.dead_letter_message(DeadLetter(OUTBOX, dead_id, "held", 1, "reason"))
    assert backend.peek_messages(PeekRequest(OUTBOX, 1)).held_keys == ["held"]
    backend.defer_messages(OUTBOX, {deferred_id: "held", other_id: "not held"})
    assert peek_payloads() == ["3"]
    backend.retry_jobs(JobFilter(ids=[dead_id], states=("dead",)))
    assert peek_payloads() == ["1", "2", "3"]
