"""Adds debounce and open transactions to the reference model."""

from dataclasses import dataclass
from math import inf

from tests.stores.model import Model


@dataclass
class DebounceState:
    # None once the job is superseded.
    key: tuple[str, str] | None
    delay: float
    max_delay: float
    first_at: float
    last_at: float
    replaced_ids: list[int]
    is_held: bool = True


class DebounceModel(Model):
    def __init__(self, now):
        super().__init__(now)
        # By job id, in order of commit.
        self.debounced = {}
        self.changed_keys = set()
        # The jobs and the debounce states of each open transaction.
        self.uncommitted = {}

    def get_state(self, job):
        state = super().get_state(job)
        is_held = job.id in self.debounced and self.debounced[job.id].is_held
        return "waiting" if is_held and not job.final_state else state

    def list_claimable_jobs(self, request):
        self.merge_jobs()
        all_jobs = self.jobs
        held_ids = {id for id, entry in self.debounced.items() if entry.is_held}
        self.jobs = {
            id: job for id, job in all_jobs.items() if id not in held_ids or job.final_state
        }
        claimable = super().list_claimable_jobs(request)
        self.jobs = all_jobs
        return claimable

    def acknowledge(self, worker, ack_batch):
        for id in [*ack_batch.finished_ids, *(outcome.id for outcome in ack_batch.outcomes)]:
            if self.holds_job((worker, ack_batch.claim_token), id):
                self.mark_changed(id)
        return super().acknowledge(worker, ack_batch)

    def retry_job(self, job):
        if job.id in self.debounced and self.debounced[job.id].key is None:
            del self.jobs[job.id]
            return
        super().retry_job(job)
        if job.id in self.debounced:
            self.mark_changed(job.id)
            self.debounced[job.id].first_at = inf
            if not job.holds_key:
                self.debounced[job.id].is_held, job.sequence_key = True, None

    def run_maintenance(self, full_scan):
        self.merge_jobs()
        debounced_ids = self.debounced.keys() & self.jobs.keys()
        expired_ids = super().run_maintenance(full_scan)
        for id in {*expired_ids, *(debounced_ids - self.jobs.keys())}:
            self.mark_changed(id)
        return expired_ids

    def mark_changed(self, id):
        if id in self.debounced:
            self.changed_keys.add(self.debounced[id].key)

    def merge_jobs(self):
        for key in self.changed_keys - {None}:
            jobs = [
                self.jobs[id]
                for id, entry in self.debounced.items()
                if entry.key == key and id in self.jobs
            ]
            for job in jobs[:-1]:
                if job.final_state:
                    self.debounced[job.id].key = None
            pending_jobs = [job for job in jobs if not job.final_state]
            if unclaimed_jobs := [job for job in pending_jobs if not job.claim]:
                self._replace_jobs(unclaimed_jobs, is_blocked=unclaimed_jobs != pending_jobs)
        self.changed_keys = set()

    def hide_jobs(self, transaction, ids):
        self.uncommitted[transaction] = [(self.jobs.pop(id), self.debounced.pop(id)) for id in ids]

    def end_transaction(self, transaction, commits):
        for job, entry in self.uncommitted.pop(transaction):
            if commits:
                self.jobs[job.id], self.debounced[job.id] = job, entry
                self.mark_changed(job.id)
        self.jobs = dict(sorted(self.jobs.items()))

    def _replace_jobs(self, jobs, is_blocked):
        *replaced_jobs, latest = jobs
        entries, entry = [self.debounced[job.id] for job in jobs], self.debounced[latest.id]
        entry.first_at = min(
            inf if job.attempts else self.debounced[job.id].first_at for job in jobs
        )
        entry.last_at = max(other.last_at for other in entries)
        for job in replaced_jobs:
            del self.jobs[job.id]
            entry.replaced_ids += [job.id, *self.debounced.pop(job.id).replaced_ids]
        if entry.is_held:
            latest.due_at = min(entry.last_at + entry.delay, entry.first_at + entry.max_delay)
            entry.is_held = is_blocked
            if not is_blocked and self.settings[latest.queue]["ordered"]:
                latest.sequence_key = ""

    def _admit(self, attributes, payload, ids):
        settings = self.settings[attributes.queue]
        capacity = settings["capacity"]
        uncommitted_count = sum(
            job.queue == attributes.queue for jobs in self.uncommitted.values() for job, _ in jobs
        )
        depth = len(self.filter_jobs(attributes.queue, "ready", "scheduled", "waiting", "running"))
        if capacity and depth + uncommitted_count >= capacity:
            return None
        id, admission = super()._admit(attributes, payload, ids)
        if attributes.debounce_key:
            self.jobs[id].sequence_key = None
            self.debounced[id] = DebounceState(
                (attributes.task, attributes.debounce_key),
                attributes.debounce_delay or 0,
                attributes.debounce_max_delay or inf,
                self.now,
                self.now,
                [],
            )
            self.mark_changed(id)
        return id, admission
