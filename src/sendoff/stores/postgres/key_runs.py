"""Remembers the jobs that follow each leased job in its order key. See functions/key_leases.sql."""

from collections.abc import Iterable, Iterator

from sendoff.core.claim import AckBatch, ClaimedJob

# The ids of a key's next waiting jobs, in order.
type KeyRun = Iterator[int]

# The successor id of a job whose run is exhausted. The server then reads a new run.
NO_SUCCESSOR = 0


class KeyRunCache:
    """The runs of one worker's leased jobs. A missing run costs the server one more read."""

    def __init__(self) -> None:
        # By claim token, and by the id of the leased job.
        self._runs: dict[int, dict[int, KeyRun]] = {}

    def advance_runs(self, ack_batch: AckBatch, advanced_runs: dict[int, KeyRun]) -> list[int]:
        """Return the id of the successor of each leased job that `ack_batch` finishes.

        Their runs move to `advanced_runs`, under those ids.
        """
        if (runs := self._runs.get(ack_batch.claim_token)) is None:
            return []
        if ack_batch.closes_claim:
            del self._runs[ack_batch.claim_token]
        finished_runs = [runs.pop(job_id) for job_id in ack_batch.finished_ids if job_id in runs]
        successor_ids = [next(run, NO_SUCCESSOR) for run in finished_runs]
        advanced_runs.update(zip(successor_ids, finished_runs, strict=True))
        return successor_ids

    def record_claim(
        self,
        claim_token: int,
        successors: Iterable[ClaimedJob],
        new_runs: Iterable[list[int]],
        advanced_runs: dict[int, KeyRun],
    ) -> None:
        """Store the runs of the claimed `successors`. Each new run starts with its successor."""
        advanced_runs.update((next(run), run) for run in map(iter, new_runs))
        self._runs[claim_token] = {job.id: advanced_runs[job.id] for job in successors}
