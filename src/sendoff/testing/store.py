"""The sandbox's default store: memory://, plus transactions on the application's own database."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import override

from msgspec.structs import replace

from sendoff.app.cancellation import Cancellation
from sendoff.core.admission import EnqueueResult
from sendoff.core.claim import AckAndClaimRequest, AckAndClaimResult, AckBatch, MaintenanceResult
from sendoff.core.job import UNSTARTED_STATES, InsertBatch, InsertResult, JobFilter
from sendoff.core.partitions import PartitionOverride
from sendoff.core.schedules import ScheduleRecord
from sendoff.runtime.operations import BlockingCall, Operation
from sendoff.stores.lifecycle import JobAction
from sendoff.stores.schedules import (
    AppliedWrites,
    NamedSchedules,
    SchedulePage,
    ScheduleWrite,
    ScheduleWriteResult,
)
from sendoff.stores.sqlite.memory import MemoryStore
from sendoff.stores.transactions import TransactionAdapter
from sendoff.testing.transactions import TransactionObserver, WriteStateGetter
from sendoff.testing.workflow_store import SandboxWorkflowStore


class SandboxStore(MemoryStore):
    """Stores a job of any `tx` immediately, and deletes it if that transaction rolls back."""

    def __init__(self) -> None:
        super().__init__(before_use=self._apply_transaction_outcomes)
        self._cleanup = ExitStack()
        self._observer = TransactionObserver(self._cleanup)
        self._uncommitted_jobs: list[tuple[WriteStateGetter, list[int]]] = []
        # Each with the schedule's key, and its previous row if it had one.
        self._uncommitted_schedules: list[
            tuple[WriteStateGetter, NamedSchedules, list[ScheduleRecord]]
        ] = []
        self._completions: list[tuple[WriteStateGetter, AckBatch]] = []
        # Changes that cannot be undone, so they wait for a commit or for the next run.
        self._deferred_changes: list[tuple[WriteStateGetter, Callable[[], object]]] = []
        self.workflows = SandboxWorkflowStore.from_store(
            self.workflows,
            self._defer_change,
            partial(self._apply_deferred_changes, includes_open=True),
        )

    @override
    def adapt_transaction(self, tx: object) -> TransactionAdapter:
        return TransactionAdapter("memory", lambda *_: None, tx, tx, False)

    @override
    def insert_jobs_in_transaction(
        self, transaction: TransactionAdapter, batches: Sequence[InsertBatch], lock_timeout: float
    ) -> Operation[EnqueueResult]:
        get_write_state = yield from self._observer.record_write(transaction.connection)
        self.prepare()
        if isinstance(results := self.insert_jobs(batches), list):
            self._record_uncommitted_jobs(get_write_state, results)
        return results

    @override
    def complete_in_transaction(
        self, transaction: TransactionAdapter, worker_id: int, ack_batch: AckBatch
    ) -> Operation[bool]:
        get_write_state = yield from self._observer.record_write(transaction.connection)
        self._completions.append((get_write_state, ack_batch))
        return True

    @override
    def change_jobs_in_transaction(
        self, transaction: TransactionAdapter, action: JobAction, job_filter: JobFilter
    ) -> Operation[list[int]]:
        self.prepare()
        job_ids = [job.id for job in self.list_jobs(job_filter)]
        id_filter = replace(job_filter, ids=job_ids)

        def change_jobs() -> None:
            if action == "run_now":
                self.run_jobs_now(id_filter)
            else:
                Cancellation(self, interrupt="running" in id_filter.states).cancel_jobs(
                    [replace(id_filter, states=UNSTARTED_STATES)]
                )

        yield from self._defer_change(transaction, change_jobs)
        return job_ids

    @override
    def update_partition_in_transaction(
        self, transaction: TransactionAdapter, queue: str, key: str, override: PartitionOverride
    ) -> Operation[None]:
        return self._defer_change(transaction, partial(self.update_partition, queue, key, override))

    @override
    def run_maintenance(self, *, full_scan: bool) -> MaintenanceResult:
        # No handler is running, so an open transaction belongs to the test.
        self._apply_deferred_changes(includes_open=True)
        return super().run_maintenance(full_scan=full_scan)

    @override
    def read_schedules_in_transaction(
        self, transaction: TransactionAdapter, query: NamedSchedules
    ) -> Operation[SchedulePage]:
        self.prepare()
        page: SchedulePage = yield BlockingCall(lambda: self.read_schedules(query))
        return page

    @override
    def write_schedule_in_transaction(
        self, transaction: TransactionAdapter, write: ScheduleWrite
    ) -> Operation[ScheduleWriteResult]:
        get_write_state = yield from self._observer.record_write(transaction.connection)
        query = NamedSchedules(write.record.app, [write.record.name])
        previous_rows = self.read_schedules(query).records
        result = self.write_schedules([write])
        if isinstance(result, AppliedWrites) and result.indexes:
            self._uncommitted_schedules.append((get_write_state, query, previous_rows))
            self._record_uncommitted_jobs(get_write_state, result.results)
        return result

    @override
    def ack_and_claim(self, request: AckAndClaimRequest) -> AckAndClaimResult:
        # The handler has returned by now, so its transaction has ended or belongs to the test.
        completions, self._completions = self._completions, []
        if applied := [
            ack for get_write_state, ack in completions if get_write_state() != "rolled back"
        ]:
            super().ack_and_claim(AckAndClaimRequest(request.worker_id, applied, []))
        return super().ack_and_claim(request)

    def detach_connections(self) -> None:
        """Stop observing the application's connections."""
        self._cleanup.close()

    def _defer_change(
        self, transaction: TransactionAdapter, apply_change: Callable[[], object]
    ) -> Operation[None]:
        get_write_state = yield from self._observer.record_write(transaction.connection)
        self._deferred_changes.append((get_write_state, apply_change))

    def _apply_transaction_outcomes(self) -> None:
        self._delete_rolled_back_jobs()
        self._restore_rolled_back_schedules()
        self._apply_deferred_changes(includes_open=False)

    def _apply_deferred_changes(self, *, includes_open: bool) -> None:
        changes, self._deferred_changes = self._deferred_changes, []
        open_changes = []
        for get_write_state, apply_change in changes:
            if get_write_state() == "open" and not includes_open:
                open_changes.append((get_write_state, apply_change))
            elif get_write_state() != "rolled back":
                apply_change()
        self._deferred_changes += open_changes

    def _record_uncommitted_jobs(
        self, get_write_state: WriteStateGetter, results: list[InsertResult]
    ) -> None:
        accepted = (result for result in results if not result.duplicate)
        self._uncommitted_jobs.append(
            (get_write_state, [id for result in accepted for id in result.ids])
        )

    def _restore_rolled_back_schedules(self) -> None:
        writes, self._uncommitted_schedules = self._uncommitted_schedules, []
        for get_write_state, query, previous_rows in reversed(writes):
            if get_write_state() == "rolled back":
                rows = self.read_schedules(query).records
                self.write_schedules([ScheduleWrite(row, is_deletion=True) for row in rows])
                self.write_schedules(
                    [ScheduleWrite(replace(row, revision=0)) for row in previous_rows]
                )
        self._uncommitted_schedules += [entry for entry in writes if entry[0]() == "open"]

    def _delete_rolled_back_jobs(self) -> None:
        writes, self._uncommitted_jobs = self._uncommitted_jobs, []
        for get_write_state, job_ids in writes:
            if get_write_state() == "rolled back" and job_ids:
                job_filter = JobFilter(ids=job_ids, states=UNSTARTED_STATES, limit=len(job_ids))
                self.discard_jobs(job_filter)
        self._uncommitted_jobs += [entry for entry in writes if entry[0]() == "open"]
