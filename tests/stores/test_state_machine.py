"""Random histories of one store, compared with the model after every step."""

import os
from collections import Counter
from contextlib import closing, nullcontext
from itertools import chain, count

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from sendoff.core.admission import CapacityExceeded
from sendoff.core.claim import AckAndClaimRequest, AckBatch, ClaimRequest, Deregistration, Outcome
from sendoff.core.job import JOB_STATES, UNSTARTED_STATES, InsertBatch, JobAttributes, JobFilter
from sendoff.runtime.operations import run_operation
from sendoff.stores.postgres.store import PostgresStore
from sendoff.stores.transactions import adapt_transaction
from tests.stores.database import connect
from tests.stores.model import Model

# For more examples and a random seed: SENDOFF_TEST_HISTORIES=1000 pytest <this file>
HISTORY_COUNT = os.environ.get("SENDOFF_TEST_HISTORIES")
WORKERS = (1, 2)

sampled_from = st.sampled_from
booleans = st.booleans()
workers = sampled_from(WORKERS)
queues = sampled_from([0, 0, 0, 1])
end_methods = sampled_from([None, "commit", "rollback"])
limits = st.fixed_dictionaries(
    {
        "capacity": sampled_from([None, 8, 4, 1]),
        "overflow": sampled_from(["shed", "reject", "block"]),
        "global_concurrency": sampled_from([None, None, 1, 3]),
        "partition_concurrency": sampled_from([None, 1, 2]),
    }
)
new_jobs = st.fixed_dictionaries(
    {
        "queue": queues,
        "task": sampled_from([0, 0, 1]),
        "count": st.integers(1, 3),
        "priority": sampled_from([0, 0, 1, -1]),
        "order_key": sampled_from([None, "a", "a", "b"]),
        "partition_key": sampled_from([None, "p", "p", "q"]),
        "idempotency_key": sampled_from([None, None, "x", "y"]),
        "delay": sampled_from([None, None, None, 1, 4]),
        "expires_in": sampled_from([None, None, None, 3]),
    }
)
# Each value is (state, delay, counts_attempt, holds_key).
OUTCOMES = {
    "retry": ("scheduled", 2, True, True),
    "snooze": ("scheduled", 0, False, True),
    "dead": ("dead", 0, True, True),
    "dead, continue": ("dead", 0, True, False),
    "keep": ("done", 3, True, False),
}
ack_kind_lists = st.lists(sampled_from(["finish", "release", *OUTCOMES]), min_size=1, max_size=3)
ages = sampled_from([0, 0, 1, 2, 3])
unique_ids = count(1)


def build_step(method, **arguments):
    return st.tuples(st.just(method), st.fixed_dictionaries(arguments))


claims = build_step(
    "claim",
    worker=workers,
    queue=queues,
    limit=sampled_from([4, 2, 1]),
    task_count=sampled_from([2, 2, 2, 1]),
    full_scan=sampled_from([True, True, False]),
)
enqueues = build_step(
    "enqueue",
    jobs=st.lists(new_jobs, min_size=1, max_size=2),
    end_method=end_methods,
    concurrent_claim=st.none() | claims,
)
ack_batches = build_step("acknowledge", age=ages, ack_kinds=ack_kind_lists)
# A worker's usual round trip. On PostgreSQL it leases the keys of the jobs that it finishes.
round_trips = build_step(
    "acknowledge_and_claim",
    age=sampled_from([0, 0, 0, 1]),
    ack_kinds=st.just(["finish"] * 4) | ack_kind_lists,
    limit=sampled_from([4, 4, 1]),
)
events = st.one_of(
    build_step(
        "advance_clock", seconds=sampled_from([1, 2, 5]), maintain=booleans, full_scan=booleans
    ),
    build_step(
        "lose_jobs", worker=workers, cause=sampled_from(["crash", "crash", "stop", "lost response"])
    ),
    build_step(
        "complete",
        age=ages,
        ack_kind=sampled_from(["finish", "keep"]),
        job_count=sampled_from([1, 2]),
        commit=booleans,
    ),
    build_step(
        "cancel_or_purge",
        index=st.integers(0, 5),
        states=sampled_from([UNSTARTED_STATES, ("dead",)]),
    ),
    build_step(
        "configure_partition",
        queue=queues,
        key=sampled_from(["p", "q"]),
        concurrency=sampled_from([None, 1, 3]),
        paused=sampled_from([None, None, True]),
    ),
    build_step("retry_job", limit=sampled_from([1, 1000])),
    build_step(
        "configure_queue", queue=queues, change=limits | sampled_from([{"paused": True}, {}, {}])
    ),
)


class StoreStateMachine(RuleBasedStateMachine):
    """Runs one history. Histories share a store, so each uses unique queue and task names."""

    def __init__(self, store, clock, connection):
        super().__init__()
        self.store, self.clock, self.connection = store, clock, connection
        self.model = Model(clock.now.timestamp())
        history = next(unique_ids)
        self.queues = [f"keyed {history}", f"ordered {history}"]
        self.tasks = (f"first {history}", f"second {history}")
        # Every job ever claimed, so that lost and finished claims are acknowledged too.
        self.claims = []
        self.partition_cursors = {}
        for worker in WORKERS:
            store.register_worker(worker, "worker")

    def teardown(self):
        for worker in WORKERS:
            self.store.deregister_worker(Deregistration(worker))
        self.store.delete_jobs(JobFilter())

    @initialize(initial_limits=limits, uses_partitions=booleans)
    def declare_queues(self, initial_limits, uses_partitions):
        # One partitioned job changes how its whole queue is claimed, so some histories have none.
        self.uses_partitions = uses_partitions
        for queue, ordered in zip(self.queues, (False, True), strict=True):
            self.model.settings[queue] = initial_limits | {"ordered": ordered}
            self.store.upsert_queue(queue, self.model.settings[queue])

    # A single rule, because Hypothesis disables rules at random, which keeps histories shallow.
    @rule(
        steps=st.tuples(
            *(enqueues, claims, round_trips, events, round_trips, events),
            *(claims, ack_batches, events),
        )
    )
    def run_steps(self, steps):
        for method, arguments in steps:
            getattr(self, method)(**arguments)
            self.compare_jobs()

    def configure_queue(self, queue, change):
        change = {"paused": False} | change
        self.model.settings[self.queues[queue]] |= change
        self.store.upsert_queue(self.queues[queue], change)

    def configure_partition(self, queue, key, **override):
        self.model.overrides[self.queues[queue], key] = override
        self.store.update_partition(self.queues[queue], key, override)

    def advance_clock(self, seconds, maintain, full_scan):
        self.clock.advance(seconds)
        self.model.now += seconds
        if maintain:
            assert sorted(
                self.store.run_maintenance(full_scan=full_scan).expired_ids
            ) == self.model.run_maintenance(full_scan)

    def enqueue(self, jobs, end_method, concurrent_claim):
        batches = [self._build_batch(**job) for job in jobs]
        if end_method and self.connection:
            enqueue_result = run_operation(
                self.store.insert_jobs_in_transaction(
                    adapt_transaction(self.connection), batches, lock_timeout=1
                )
            )
            # A slow producer. On SQLite its transaction would block the claim.
            if concurrent_claim and isinstance(self.store, PostgresStore):
                self.claim(**concurrent_claim[1])
            getattr(self.connection, end_method)()
        else:
            enqueue_result, end_method = self.store.insert_jobs(batches), None
        if isinstance(enqueue_result, CapacityExceeded):
            assert self.model.simulate_enqueue(batches, count(-1, -1))[1] is None
            return
        admissions = []
        for batch, insert_result in zip(batches, enqueue_result, strict=True):
            admissions += [
                (id, "duplicate" if insert_result.duplicate else "accepted")
                for id in insert_result.ids
            ]
            admissions += [(None, "shed")] * (len(batch.payloads) - len(insert_result.ids))
        ids = [id for id, admission in admissions if admission == "accepted"]
        model, expected = self.model.simulate_enqueue(batches, chain(ids, count(-1, -1)))
        assert admissions == expected
        if end_method != "rollback":
            self.model = model

    def claim(self, worker, queue, limit, task_count, full_scan):
        for isolated in (False, True):
            request = ClaimRequest(
                next(unique_ids), self.queues[queue], self.tasks[:task_count], limit, isolated
            )
            cursor = self.partition_cursors.get((worker, queue, isolated), "")
            request.partition_cursor = cursor
            [claim_result] = self.store.ack_and_claim(
                AckAndClaimRequest(worker, [], [request], None, full_scan)
            ).claim_results
            self.partition_cursors[worker, queue, isolated] = (
                claim_result.partition_cursor or cursor
            )
            claimable, max_count = self.model.list_claimable_jobs(request)
            claimed_ids, ids = [job.id for job in claim_result.jobs], [job.id for job in claimable]
            if full_scan:
                assert claimed_ids == ids[:max_count]
                assert claim_result.has_more or claimed_ids == ids
            else:
                # Without `full_scan`, a claim can skip recently released jobs.
                assert claimed_ids == [id for id in ids if id in claimed_ids][:max_count]
            self._record_claim(worker, request, claim_result.jobs)

    def acknowledge_and_claim(self, age, ack_kinds, limit):
        if not self.claims:
            return
        worker, ack_batch = self._build_ack_batch(age, ack_kinds)
        request = ClaimRequest(next(unique_ids), ack_batch.queue, self.tasks, limit)
        result = self.store.ack_and_claim(
            AckAndClaimRequest(worker, [ack_batch], [request], full_scan=True)
        )
        assert sorted(result.stored_ids) == sorted(self.model.acknowledge(worker, ack_batch))
        claimable, max_count = self.model.list_claimable_jobs(request)
        claimed_jobs = result.claim_results[0].jobs
        # If there are more successors than `limit`, a store may claim any of them.
        claimed_ids = {job.id for job in claimed_jobs} & {job.id for job in claimable}
        assert len(claimed_ids) == len(claimed_jobs) == min(max_count, len(claimable))
        self._record_claim(worker, request, claimed_jobs)

    def acknowledge(self, age, ack_kinds):
        if not self.claims:
            return
        worker, ack_batch = self._build_ack_batch(age, ack_kinds)
        result = self.store.ack_and_claim(AckAndClaimRequest(worker, [ack_batch], []))
        assert sorted(result.stored_ids) == sorted(self.model.acknowledge(worker, ack_batch))
        assert not result.locked_ids

    def complete(self, age, ack_kind, job_count, commit):
        if not (self.claims and self.connection):
            return
        worker, ack_batch = self._build_ack_batch(age, [ack_kind] * job_count)
        ack_batch.closes_claim = False
        ids = ack_batch.finished_ids + [outcome.id for outcome in ack_batch.outcomes]
        held = all(self.model.holds_job((worker, ack_batch.claim_token), id) for id in ids)
        assert (
            run_operation(
                self.store.complete_in_transaction(
                    adapt_transaction(self.connection), worker, ack_batch
                )
            )
            == held
        )
        self.connection.commit() if commit else self.connection.rollback()
        if held and commit:
            self.model.acknowledge(worker, ack_batch)

    def lose_jobs(self, worker, cause):
        if cause == "lost response":
            held_tokens = [request.claim_token for _, request, _ in self.claims[:-1]]
            self.store.ack_and_claim(AckAndClaimRequest(worker, [], [], held_tokens))
            self.model.release_jobs(worker, held_tokens=held_tokens)
        else:
            assert self.store.deregister_worker(Deregistration(worker, crashed=cause == "crash"))
            self.store.register_worker(worker, "worker")
            self.model.release_jobs(worker, crashed=cause == "crash")

    def cancel_or_purge(self, index, states):
        if not self.model.jobs:
            return
        job = list(self.model.jobs.values())[index % len(self.model.jobs)]
        expected = [job.id] if self.model.get_state(job) in states else []
        assert self.store.delete_jobs(JobFilter(job.id, states=states)) == expected
        if expected:
            del self.model.jobs[job.id]
            keys = self.model.keys
            self.model.keys = {key: entry for key, entry in keys.items() if entry[0] != job.id}

    def retry_job(self, limit):
        # With a frozen clock, a retried job would tie with the waiting jobs of its key.
        self.advance_clock(1, maintain=False, full_scan=False)
        dead = [job for job in self.model.jobs.values() if job.final_state == "dead"][:limit]
        assert self.store.retry_jobs(JobFilter(states=("dead",), limit=limit)) == [
            job.id for job in dead
        ]
        for job in dead:
            self.model.retry_job(job)

    def compare_jobs(self):
        state = self.model.get_state
        assert [
            (
                job.id,
                job.state,
                job.holds_key,
                job.attempts,
                job.crashes,
                len(job.failures),
                job.result,
            )
            for job in self.store.list_jobs(JobFilter())
        ] == [
            (job.id, state(job), job.holds_key, job.attempts, job.crashes, job.failures, job.result)
            for job in self.model.jobs.values()
        ]

    @invariant()
    def check_counts(self):
        for queue in self.store.list_queue_statuses():
            if queue.name in self.queues:
                jobs = self.model.filter_jobs(queue.name, *JOB_STATES)
                counts = Counter({state: getattr(queue, state) for state in JOB_STATES})
                assert counts == Counter(map(self.model.get_state, jobs))
                assert queue.shed == self.model.shed[queue.name]
                assert queue.held_keys == sum(
                    job.holds_key and job.final_state == "dead" for job in jobs
                )

    def _record_claim(self, worker, request, jobs):
        for job in jobs:
            model_job = self.model.jobs[job.id]
            assert (job.payload, job.attempts, job.crashes) == (
                model_job.payload,
                model_job.attempts,
                model_job.crashes,
            )
            model_job.claim = (worker, request.claim_token)
        if jobs:
            self.claims.append((worker, request, jobs))

    def _build_batch(self, task, queue, count, **options):
        if options["idempotency_key"]:
            count, options["idempotency_window"] = 1, 3
        if not self.uses_partitions:
            options["partition_key"] = None
        attributes = JobAttributes(self.tasks[task], self.queues[queue], **options)
        return InsertBatch(attributes, [f'{{"number":{next(unique_ids)}}}' for _ in range(count)])

    def _build_ack_batch(self, age, ack_kinds):
        worker, request, jobs = self.claims[-1 - age % len(self.claims)]
        claim = (worker, request.claim_token)
        jobs = [job for job in jobs if self.model.holds_job(claim, job.id)] or jobs
        ack_batch = AckBatch(
            request.claim_token, request.queue, closes_claim=len(ack_kinds) >= len(jobs)
        )
        for job, ack_kind in zip(jobs, ack_kinds, strict=False):
            if ack_kind in OUTCOMES:
                state, delay, counts_attempt, holds_key = OUTCOMES[ack_kind]
                error = "Boom" if counts_attempt and state != "done" else None
                result = "7" if state == "done" else None
                ack_batch.outcomes.append(
                    Outcome(
                        job.id,
                        state,
                        job.attempts + counts_attempt,
                        delay,
                        error,
                        holds_key,
                        result,
                    )
                )
            else:
                (ack_batch.finished_ids if ack_kind == "finish" else ack_batch.released_ids).append(
                    job.id
                )
        return worker, ack_batch


class KeyLeaseStateMachine(StoreStateMachine):
    """Runs histories of long order keys in queues with no limits, in which keys are leased."""

    @initialize()
    def declare_queues(self):
        no_limits = dict.fromkeys(("capacity", "global_concurrency", "partition_concurrency"))
        super().declare_queues(no_limits | {"overflow": "reject"}, uses_partitions=False)

    @rule(job=new_jobs, steps=st.tuples(*(round_trips, events) * 3), worker=workers)
    def run_steps(self, job, steps, worker):
        job |= {"count": 5, "priority": 0, "order_key": job["order_key"] or "a"}
        self.configure_queue(job["queue"], {"capacity": None, "global_concurrency": None})
        self.enqueue([job | {"idempotency_key": None}], None, None)
        self.claim(worker, job["queue"], limit=4, task_count=2, full_scan=True)
        self.acknowledge_and_claim(age=0, ack_kinds=["finish"] * 4, limit=4)
        super().run_steps(steps)


@pytest.mark.timeout(0 if HISTORY_COUNT else 900)  # Shrinking a failure takes up to five minutes.
@pytest.mark.parametrize(
    ("machine", "step_count"), [(StoreStateMachine, 20), (KeyLeaseStateMachine, 6)]
)
def test_store_agrees_with_the_model(app, url, clock, machine, step_count):
    store = app._get_store()
    with closing(connect(url)) if store.is_durable else nullcontext() as connection:
        run_state_machine_as_test(
            lambda: machine(store, clock, connection),
            settings=settings(
                max_examples=int(HISTORY_COUNT or (12 if store.is_durable else 30)),
                stateful_step_count=step_count,
                derandomize=not HISTORY_COUNT,
                database=None,
                deadline=None,
                suppress_health_check=list(HealthCheck),
            ),
        )
