"""The state machine test with debounced jobs, and with slow and rolled-back producers."""

from collections import Counter
from contextlib import ExitStack, closing

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, rule, run_state_machine_as_test

from sendoff.core.job import UNSTARTED_STATES
from tests.stores import test_state_machine as base
from tests.stores.database import connect
from tests.stores.debounce_model import DebounceModel
from tests.stores.test_state_machine import booleans, build_step, sampled_from

debounced_jobs = st.fixed_dictionaries(
    {
        "queue": base.queues,
        "task": sampled_from([0, 0, 0, 1]),
        "count": st.integers(1, 2),
        "priority": sampled_from([0, 0, 1]),
        "idempotency_key": st.none(),
        "partition_key": sampled_from([None, "p", "q"]),
        "debounce_key": sampled_from(["a", "a", "b"]),
        "debounce_delay": sampled_from([None, None, 1, 2]),
        "debounce_max_delay": sampled_from([None, 2, 3]),
        "expires_in": sampled_from([None, None, None, 3]),
    }
)
plain_jobs = debounced_jobs.map(
    lambda job: job | dict.fromkeys(["debounce_key", "debounce_delay", "debounce_max_delay"])
)
enqueues = build_step(
    "enqueue",
    jobs=st.lists(st.one_of(debounced_jobs, debounced_jobs, plain_jobs), min_size=1, max_size=2),
    end_method=base.end_methods,
    concurrent_claim=st.none(),
)
slow_enqueues = build_step(
    "step_slow_producer", producer=sampled_from([0, 1]), job=debounced_jobs, commits=booleans
)
clock_changes = build_step(
    "advance_clock", seconds=sampled_from([1, 2]), maintain=booleans, full_scan=booleans
)
events = st.one_of(
    enqueues,
    build_step("lose_jobs", worker=base.workers, cause=sampled_from(["crash", "lost response"])),
    build_step(
        "complete",
        age=base.ages,
        ack_kind=sampled_from(["finish", "keep"]),
        job_count=st.just(1),
        commit=booleans,
    ),
    build_step(
        "cancel_or_purge",
        index=st.integers(0, 5),
        states=sampled_from([UNSTARTED_STATES, ("dead",)]),
    ),
    build_step("retry_job", limit=sampled_from([1, 1000])),
)


class DebounceStateMachine(base.StoreStateMachine):
    def __init__(self, store, clock, connection, slow_connections):
        super().__init__(store, clock, connection)
        self.model = DebounceModel(clock.now.timestamp())
        self.slow_connections = slow_connections

    def teardown(self):
        for connection in self.slow_connections:
            connection.rollback()
        super().teardown()

    @initialize(capacity=sampled_from([None, None, 8]), uses_partitions=booleans)
    def declare_queues(self, capacity, uses_partitions):
        limits = {"capacity": capacity, "overflow": "reject", "partition_concurrency": 2}
        super().declare_queues(limits, uses_partitions)

    @rule(
        steps=st.tuples(
            enqueues,
            slow_enqueues,
            clock_changes,
            base.claims,
            events,
            slow_enqueues,
            base.claims,
            base.ack_batches,
            events,
        )
    )
    def run_steps(self, steps):
        super().run_steps(steps)

    def step_slow_producer(self, producer, job, commits):
        """End the producer's open transaction, or else enqueue `job` and leave one open."""
        if not self.slow_connections:
            return
        connection = self.slow_connections[producer]
        if producer in self.model.uncommitted:
            connection.commit() if commits else connection.rollback()
            self.model.end_transaction(producer, commits)
            return
        previous_ids, changed_keys = set(self.model.jobs), set(self.model.changed_keys)
        usual_connection, self.connection = self.connection, connection
        # `cursor` stands for the method that would end the transaction, and does nothing to it.
        self.enqueue([job], end_method="cursor", concurrent_claim=None)
        self.connection = usual_connection
        self.model.hide_jobs(producer, sorted(self.model.jobs.keys() - previous_ids))
        self.model.changed_keys = changed_keys

    def acknowledge(self, age, ack_kinds):
        super().acknowledge(age, ack_kinds)
        if self.claims:
            self.model.merge_jobs()

    def lose_jobs(self, worker, cause):
        super().lose_jobs(worker, cause)
        if cause == "lost response":
            self.model.merge_jobs()

    def cancel_or_purge(self, index, states):
        previous_ids = set(self.model.jobs)
        super().cancel_or_purge(index, states)
        for id in previous_ids - self.model.jobs.keys():
            self.model.mark_changed(id)

    @invariant()
    def check_debounce_keys(self):
        entries = {id: entry for id, entry in self.model.debounced.items() if id in self.model.jobs}
        run_counts = Counter(
            entry.key for id, entry in entries.items() if self.model.jobs[id].claim
        )
        assert max(run_counts.values(), default=0) <= 1
        for id, entry in entries.items():
            for replaced_id in entry.replaced_ids[:1] + entry.replaced_ids[-1:]:
                assert id in self.store.resolve_debounced_job(replaced_id).job_ids


@pytest.mark.timeout(0 if base.HISTORY_COUNT else 900)
def test_debounce_agrees_with_the_model(app, url, clock):
    store = app._get_store()
    with ExitStack() as cleanup:
        connection = cleanup.enter_context(closing(connect(url))) if store.is_durable else None
        # On SQLite, an open transaction blocks every other writer.
        slow_count = 2 if url.startswith("postgres") else 0
        slow_connections = [cleanup.enter_context(closing(connect(url))) for _ in range(slow_count)]
        run_state_machine_as_test(
            lambda: DebounceStateMachine(store, clock, connection, slow_connections),
            settings=settings(
                max_examples=int(base.HISTORY_COUNT or 8),
                stateful_step_count=15,
                derandomize=not base.HISTORY_COUNT,
                database=None,
                deadline=None,
                suppress_health_check=list(HealthCheck),
            ),
        )
