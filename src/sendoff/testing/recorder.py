"""Records jobs and messages, so that a Sandbox can list them after the store deletes them."""

from sendoff.bus.system import System
from sendoff.core.job import MAX_JOB_ID, InsertBatch, JobAttributes, JobFilter, JobRecord
from sendoff.core.message import OUTBOX, WHOLE_QUEUE_KEY, get_bus_outbox
from sendoff.core.message_move import MoveMessagesRequest, PeekRequest
from sendoff.stores.protocol import Store


class JobRecorder:
    """Observes an InlineWorker, and copies each job before it is run or routed."""

    def __init__(self, store: Store, system: System) -> None:
        self._store = store
        self._outboxes = [get_bus_outbox(system.name), OUTBOX] if system.open_bus else [OUTBOX]
        self._snapshots: dict[int, JobRecord] = {}
        self._forwarded_ids: set[int] = set()

    def list_all_jobs(self) -> list[JobRecord]:
        """Return the stored and the recorded jobs, in id order."""
        jobs = {
            job.id: job for job in self._store.list_jobs(JobFilter(limit=MAX_JOB_ID))
        } | self._snapshots
        return [jobs[id] for id in sorted(jobs.keys() - self._forwarded_ids)]

    def before_running(self, ids: list[int]) -> None:
        """Record the jobs in `ids`, unless an earlier attempt has recorded them."""
        for job in self._store.list_jobs(JobFilter(ids=ids, limit=len(ids))):
            self._snapshots.setdefault(job.id, job)

    def before_routing(self) -> list[float | None]:
        """Record the due messages. Returns, for each outbox, the seconds until its next one."""
        delays = []
        for queue in self._outboxes:
            batch = self._store.peek_messages(PeekRequest(queue, 1))
            delays.append(batch.due_in)
            if batch.jobs:
                job_filter = JobFilter(queue=queue, states=("waiting",), limit=MAX_JOB_ID)
                jobs = self._store.list_jobs(job_filter)
                self._snapshots |= {job.id: job for job in jobs}
                if queue != OUTBOX:
                    self._forward_to_local_outbox(queue, jobs)
        return delays

    def _forward_to_local_outbox(self, queue: str, jobs: list[JobRecord]) -> None:
        """Move `jobs` from the bus outbox `queue` to the local one."""
        batches = [
            InsertBatch(
                JobAttributes(
                    job.task, OUTBOX, order_key=WHOLE_QUEUE_KEY, expires_at=job.expires_at
                ),
                [job.payload],
            )
            for job in jobs
        ]
        results = self._store.move_messages(
            MoveMessagesRequest(queue, [job.id for job in jobs], batches=batches)
        )
        assert isinstance(results, list)
        self._forwarded_ids.update(result.ids[0] for result in results)
