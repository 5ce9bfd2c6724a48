"""One call of a store's `ack_and_claim`, in the dispatcher's thread or in a thread of its own."""

import threading
from collections.abc import Callable, Collection
from time import monotonic
from typing import NamedTuple

from sendoff.core.claim import AckAndClaimRequest, AckAndClaimResult
from sendoff.stores.roles import JobConsumer
from sendoff.worker.ack_buffer import AckBuffer
from sendoff.worker.poller import QueuePoller


class RoundTripConflicts(NamedTuple):
    """The `queues`, claim `tokens` and pollers that a concurrent round trip must leave out."""

    queues: Collection[str]
    tokens: Collection[int]
    claimants: Collection[QueuePoller]


NO_CONFLICTS = RoundTripConflicts((), (), ())


class RoundTrip:
    """`request` and its outcome. `pollers` has the poller of each of its claim requests."""

    def __init__(
        self, store: JobConsumer, request: AckAndClaimRequest, pollers: list[QueuePoller]
    ) -> None:
        self.request = request
        self.pollers = pollers
        self.sent_at = monotonic()
        # 0 until the call has returned or raised.
        self.ended_at = 0.0
        self._store = store
        self._outcome: AckAndClaimResult | BaseException
        self._thread: threading.Thread | None = None

    def find_conflicts(
        self, pollers: list[QueuePoller], ack_buffer: AckBuffer
    ) -> RoundTripConflicts:
        """Return what a second round trip must leave out while this one is in flight."""
        batches, requests = self.request.ack_batches, self.request.claim_requests
        queues = {batch.queue for batch in batches} | {request.queue for request in requests}
        # A claim's batches are stored in order, because the last of them closes it.
        tokens = {batch.claim_token for batch in batches}
        # Without a backlog, a batch waits for the claim request that may use its slots or keys.
        serial_queues = queues - {poller.queue for poller in pollers if poller.has_backlog}
        tokens |= {
            token for token, claim in ack_buffer.claims.items() if claim.queue in serial_queues
        }
        claims = zip(self.pollers, requests, strict=True)
        claimants = [poller for poller, request in claims if not request.skips_ready_jobs]
        return RoundTripConflicts(queues, tokens, claimants)

    def call_store(self) -> None:
        """Send the request, and wait for the response."""
        try:
            self._outcome = self._store.ack_and_claim(self.request)
        except BaseException as error:
            self._outcome = error
        self.ended_at = monotonic()

    def start_thread(self, on_end: Callable[[], None]) -> None:
        """Run `call_store` and then `on_end` in a new thread."""

        def call_and_notify() -> None:
            self.call_store()
            on_end()

        thread = threading.Thread(None, call_and_notify, "sendoff-round-trip", daemon=True)
        try:
            thread.start()
        except RuntimeError:  # Handlers may have used up the process's thread limit.
            call_and_notify()
        else:
            self._thread = thread

    def wait_for_response(self) -> AckAndClaimResult:
        """Return the response, or raise the call's exception."""
        if self._thread and not self.ended_at:
            self._thread.join()
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        return self._outcome
