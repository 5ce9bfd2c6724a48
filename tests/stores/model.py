"""A reference model of a store: a dictionary of jobs that every operation scans."""

from collections import Counter
from copy import deepcopy
from dataclasses import dataclass
from itertools import chain, zip_longest

from sendoff.core.outcome import CRASHES_BEFORE_ISOLATION
from sendoff.stores.sqlite.maintenance import KEY_RECHECK_DELAY


@dataclass
class ModelJob:
    id: int
    queue: str
    task: str
    payload: str
    priority: int
    sequence_key: str | None
    due_at: float
    expires_at: float | None
    final_state: str | None = None
    claim: tuple[int, int] | None = None
    holds_key: bool = False
    attempts: int = 0
    crashes: int = 0
    failures: int = 0
    result: str | None = None
    partition_key: str = ""


class Model:
    def __init__(self, now):
        self.now = now
        self.jobs = {}
        self.settings = {}
        self.keys = {}
        # When maintenance next checks an expired key whose job was pending.
        self.key_check_times = {}
        self.shed = Counter()
        # By queue and partition key.
        self.overrides = {}

    def get_state(self, job):
        if job.final_state:
            return job.final_state
        if job.claim:
            return "running"
        if job.due_at > self.now:
            return "scheduled"
        return "ready" if job.sequence_key is None or job.holds_key else "waiting"

    def filter_jobs(self, queue, *states):
        return [
            job
            for job in self.jobs.values()
            if job.queue == queue and self.get_state(job) in states
        ]

    def simulate_enqueue(self, batches, ids):
        """Return the next model and each job's admission, or (self, None) if a queue is full."""
        model, admissions = deepcopy(self), []
        for batch in batches:
            for payload in batch.payloads:
                if not (admission := model._admit(batch.attributes, payload, ids)):
                    return self, None
                admissions.append(admission)
        return model, admissions

    def list_claimable_jobs(self, request):
        """Return the jobs that `request` can claim, in order, and the maximum count."""
        settings = self.settings[request.queue]
        if settings.get("paused"):
            return [], 0
        for job in sorted(
            self.filter_jobs(request.queue, "waiting"), key=lambda job: (job.due_at, job.id)
        ):
            if not any(
                other.holds_key
                and (other.queue, other.sequence_key) == (job.queue, job.sequence_key)
                for other in self.jobs.values()
            ):
                job.holds_key = True
        jobs = [
            job
            for job in self.filter_jobs(request.queue, "ready")
            if job.task in request.tasks
            and (job.crashes >= CRASHES_BEFORE_ISOLATION) == request.isolated
        ]
        max_count = request.limit
        if global_concurrency := settings.get("global_concurrency"):
            max_count = min(
                max_count,
                max(0, global_concurrency - len(self.filter_jobs(request.queue, "running"))),
            )
        jobs.sort(key=lambda job: (-job.priority, job.due_at, job.id))
        keys = sorted(
            {job.partition_key for job in jobs},
            key=lambda key: (key < request.partition_cursor, key),
        )
        partitions = [
            [job for job in jobs if job.partition_key == key][: self._get_quota(request.queue, key)]
            for key in keys
        ]
        return list(filter(None, chain.from_iterable(zip_longest(*partitions)))), max_count

    def _get_quota(self, queue, key):
        """Return how many jobs a partition may start, or None if it has no limit."""
        override = self.overrides.get((queue, key), {})
        if override.get("paused"):
            return 0
        concurrency = override.get("concurrency") or self.settings[queue]["partition_concurrency"]
        if not (key and concurrency):
            return None
        running_count = sum(job.partition_key == key for job in self.filter_jobs(queue, "running"))
        return max(0, concurrency - running_count)

    def holds_job(self, claim, id):
        return id in self.jobs and self.jobs[id].claim == claim

    def acknowledge(self, worker, ack_batch):
        """Apply `ack_batch`, and return the ids of the outcomes that were stored."""
        claim = (worker, ack_batch.claim_token)
        for id in ack_batch.finished_ids:
            if self.holds_job(claim, id):
                del self.jobs[id]
        for id in ack_batch.released_ids:
            if self.holds_job(claim, id):
                self.jobs[id].claim = None
        outcomes = [outcome for outcome in ack_batch.outcomes if self.holds_job(claim, outcome.id)]
        for outcome in outcomes:
            job = self.jobs[outcome.id]
            job.claim, job.crashes = None, 0
            job.attempts, job.result = outcome.attempts, outcome.result
            job.failures += outcome.error is not None
            job.holds_key &= outcome.holds_key
            if outcome.state == "scheduled":
                job.due_at = self.now + outcome.delay
            else:
                job.final_state = outcome.state
                job.expires_at = self.now + outcome.delay if job.final_state == "done" else None
        return [outcome.id for outcome in outcomes]

    def release_jobs(self, worker, *, crashed=False, held_tokens=()):
        for job in self.jobs.values():
            if job.claim and job.claim[0] == worker and job.claim[1] not in held_tokens:
                job.claim = None
                job.crashes += crashed

    def retry_job(self, job):
        job.final_state, job.due_at, job.attempts, job.crashes = None, self.now, 0, 0

    def run_maintenance(self, full_scan):
        """Expire and prune jobs, and return the ids of the expired ones."""
        expired = []
        for job in list(self.jobs.values()):
            if job.claim or job.expires_at is None or job.expires_at > self.now:
                continue
            if job.final_state:
                del self.jobs[job.id]
            else:
                job.final_state, job.expires_at, job.holds_key = "dead", None, False
                job.failures += 1
                expired.append(job.id)
        if full_scan:
            self._prune_keys()
        return expired

    def _prune_keys(self):
        for key, (id, expires_at) in list(self.keys.items()):
            if expires_at >= self.now or self.key_check_times.get(key, 0) >= self.now:
                continue
            if self._find_key_holder(key):
                self.key_check_times[key] = max(self.now, self.jobs[id].due_at) + KEY_RECHECK_DELAY
            else:
                del self.keys[key]

    def _find_key_holder(self, key):
        id, expires_at = self.keys.get(key, (None, 0))
        pending = id in self.jobs and not self.jobs[id].final_state
        return id if pending or expires_at >= self.now else None

    def _admit(self, attributes, payload, ids):
        key, queue = (attributes.task, attributes.idempotency_key), attributes.queue
        if holder := self._find_key_holder(key):
            return holder, "duplicate"
        settings = self.settings[queue]
        depth = len(self.filter_jobs(queue, "ready", "scheduled", "waiting", "running"))
        if settings["capacity"] and depth >= settings["capacity"]:
            if settings["overflow"] != "shed":
                return None
            self.shed[queue] += 1
            return None, "shed"
        id = next(ids)
        sequence_key = "" if settings["ordered"] else attributes.order_key
        due_at = self.now + (attributes.delay or 0)
        expires_at = attributes.expires_in and self.now + attributes.expires_in
        self.jobs[id] = ModelJob(
            id,
            queue,
            attributes.task,
            payload,
            attributes.priority,
            sequence_key,
            due_at,
            expires_at,
            partition_key=attributes.partition_key or "",
        )
        if attributes.idempotency_key:
            self.keys[key] = (id, self.now + attributes.idempotency_window)
            self.key_check_times.pop(key, None)
        return id, "accepted"
