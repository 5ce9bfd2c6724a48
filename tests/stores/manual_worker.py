"""A worker whose claims and acknowledgements the test makes one call at a time."""

from itertools import count

from sendoff.core.claim import AckAndClaimRequest, AckBatch, ClaimRequest, Deregistration, Outcome

_ids = count(1)


class ManualWorker:
    def __init__(self, app):
        self._store = app._producer.store
        self._store.prepare()
        self._id = next(_ids)
        self._tokens = {}
        self._partition_cursor = ""
        self.last_result = None
        self._store.register_worker(self._id, "manual")

    def claim(self, limit=100, *, full_scan=True, isolated=False):
        return self.finish_and_claim(limit=limit, full_scan=full_scan, isolated=isolated)

    def finish_and_claim(self, *ids_or_outcomes, limit=100, full_scan=True, isolated=False):
        batches = {}
        for item in ids_or_outcomes:
            token = self._tokens[item.id if isinstance(item, Outcome) else item]
            batch = batches.setdefault(token, AckBatch(token, "default"))
            (batch.outcomes if isinstance(item, Outcome) else batch.finished_ids).append(item)
        request = ClaimRequest(
            next(_ids),
            "default",
            ("note",),
            limit,
            isolated,
            partition_cursor=self._partition_cursor,
        )
        [claim_result] = self._store.ack_and_claim(
            AckAndClaimRequest(self._id, [*batches.values()], [request], full_scan=full_scan)
        ).claim_results
        self.last_result = claim_result
        self._partition_cursor = claim_result.partition_cursor or self._partition_cursor
        self._tokens |= {job.id: request.claim_token for job in claim_result.jobs}
        return [job.id for job in claim_result.jobs]

    def finish(self, *ids):
        ack_batches = [AckBatch(self._tokens[id], "default", [id]) for id in ids]
        self._store.ack_and_claim(AckAndClaimRequest(self._id, ack_batches, []))

    def crash(self):
        self._store.deregister_worker(Deregistration(self._id, crashed=True))
