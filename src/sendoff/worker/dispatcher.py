"""Makes a worker's round trips to the store. Each stores buffered outcomes and claims new jobs.

While a queue has a backlog of fast jobs, two round trips can be in flight, so that the server does
not wait for Python. At most one of them claims a queue's ready jobs, which therefore stay in order.
"""

from time import monotonic

from sendoff.core.claim import AckAndClaimRequest, DiscoveredQueues
from sendoff.worker.ack_buffer import MIN_OVERLAPPED_JOB_COUNT, AckBuffer
from sendoff.worker.cancellation import CancellationResponder
from sendoff.worker.context import WorkerContext
from sendoff.worker.isolation import IsolationScheduler
from sendoff.worker.poller import MAX_POLL_INTERVAL, QueuePoller
from sendoff.worker.quarantine import Assignment
from sendoff.worker.queue_activity import QueueActivityMonitor
from sendoff.worker.round_trip import NO_CONFLICTS, RoundTrip, RoundTripConflicts

# While jobs are buffered, outcomes are batched for at most this long before they are stored.
MAX_ACK_DELAY = 0.025
# A round trip that raised may still commit. For RECONCILE_WINDOW seconds after one, the worker
# sends its claim tokens at each RECONCILE_INTERVAL, and the store releases its other claims.
RECONCILE_WINDOW = 600.0
RECONCILE_INTERVAL = 1.0
MAX_ROUND_TRIPS = 2


class Dispatcher:
    """Combines all queues' outcomes and claim requests. Only `notify` is thread-safe."""

    def __init__(self, context: WorkerContext) -> None:
        self.ack_buffer = AckBuffer(context.metrics, context.history)
        self._context = context
        self._cancellations = CancellationResponder(context, self.ack_buffer)
        self._isolation = IsolationScheduler(self.ack_buffer)
        self._activity = QueueActivityMonitor(context.store)
        self._process_limits = context.config.process_limits
        self._assignment = Assignment()
        # Keyed by queue name and `is_isolated`. `_pollers` omits those of idle queues.
        self._all_pollers: dict[tuple[str, bool], QueuePoller] = {}
        self._pollers: dict[tuple[str, bool], QueuePoller] = {}
        self._isolated_queues: list[str] = []
        self._round_trips: list[RoundTrip] = []
        self._is_notified = False
        self._next_reconcile_at = self._reconcile_until = 0.0

    @property
    def is_idle(self) -> bool:
        """Whether the worker holds no jobs, and its last claims left none that are due."""
        limiter = self._context.limiter
        if self.ack_buffer.claims or self._round_trips or limiter.waiting or limiter.granted:
            return False
        if self._process_limits and self._process_limits.is_blocking:
            return False
        return not any(poller.has_more for poller in self._list_active_pollers())

    @property
    def has_round_trips(self) -> bool:
        """Whether a round trip is in flight, or its response has not been processed."""
        return bool(self._round_trips)

    def notify(self) -> None:
        """Poll every queue, because the store may have new jobs or cancellation requests."""
        self._is_notified = True
        self._cancellations.notify()
        self._context.wakeup.set()

    def update_queues(self, discovered: DiscoveredQueues, assignment: Assignment) -> None:
        """Serve the queues in `discovered` under `assignment`, from the next iteration."""
        config = self._context.config
        self._assignment = assignment
        self._isolated_queues = discovered.isolated_queues if config.runs_isolated else []
        self._activity.set_queues(discovered.queues if config.runs_ordinary else [])

    def run_iteration(self, *, claims_jobs: bool, full_scan: bool = False) -> float:
        """Make a round trip if one is needed. Returns the seconds until the next iteration."""
        context, now = self._context, monotonic()
        if self._cancellations.is_due(now) and (requests := self._cancellations.list_requests()):
            # A request may be for a job that a round trip in flight has claimed.
            self.finish_round_trips()
            self._cancellations.process_requests(requests)
        can_overlap = claims_jobs and not full_scan and self._can_overlap_round_trips()
        for round_trip in self._round_trips.copy():
            if round_trip.ended_at or not can_overlap:
                self._receive_response(round_trip)
        if len(self._round_trips) == MAX_ROUND_TRIPS:
            return MAX_ACK_DELAY
        now = monotonic()
        can_claim = claims_jobs and now < context.lease.valid_until
        self._refresh_pollers(now, can_claim=can_claim, full_scan=full_scan)
        pollers = self._list_active_pollers() if can_claim else []
        grantees = context.limiter.granted.copy()
        is_overlapping = bool(self._round_trips) or (
            can_overlap and not grantees and any(poller.has_backlog for poller in pollers)
        )
        if not is_overlapping:
            self._start_buffered_jobs()
        conflicts = NO_CONFLICTS
        if self._round_trips:
            conflicts = self._round_trips[0].find_conflicts(pollers, self.ack_buffer)
        claim_sizes = {
            poller: size
            for poller in pollers
            if (size := poller.get_claim_size(now, is_in_flight=poller.queue in conflicts.queues))
        }
        if self._round_trips and not self._needs_second_round_trip(claim_sizes, conflicts, now):
            self._start_buffered_jobs()
            return MAX_ACK_DELAY
        held_tokens = self._reconcile_if_due(now)
        ack_batches = self.ack_buffer.collect_batches(conflicts.tokens)
        if context.progress.reports:
            context.progress.flush(ack_batches)
        if self._isolated_queues:
            claim_sizes = self._isolation.limit_claims(claim_sizes)
        if self._process_limits and can_claim:
            claim_sizes = self._process_limits.limit_claims(claim_sizes, context.all_executors)
        # A job that ends may free its order key or a slot of its queue's global concurrency.
        acked_queues = {batch.queue for batch in ack_batches}
        claim_requests = {
            poller: poller.build_claim_request(
                next(self.ack_buffer.tokens), size, skips_ready_jobs=poller in conflicts.claimants
            )
            for poller, size in claim_sizes.items()
            if poller.queue in acked_queues
            or poller.executor in grantees
            or (poller.next_poll_at <= now and poller not in conflicts.claimants)
        }
        if ack_batches or claim_requests or held_tokens is not None:
            request = AckAndClaimRequest(
                context.worker_id, ack_batches, [*claim_requests.values()], held_tokens, full_scan
            )
            round_trip = RoundTrip(context.store, request, [*claim_requests])
            self._round_trips.append(round_trip)
            # A request with `held_tokens` would release the claims of a concurrent one.
            if is_overlapping and held_tokens is None:
                round_trip.start_thread(context.wakeup.set)
                # Handlers start only now, since they would keep the GIL from that thread.
                self._start_buffered_jobs()
                return 0
            round_trip.call_store()
            self._receive_response(round_trip)
        self._start_buffered_jobs()
        if grantees:
            context.limiter.revoke_grants(grantees)
        if self.ack_buffer.has_deferred_jobs:
            return 0
        has_buffered_jobs = any(executor.buffered_count for executor in context.executors)
        max_delay = MAX_ACK_DELAY if has_buffered_jobs else MAX_POLL_INTERVAL
        now = monotonic()
        if can_claim:
            max_delay = min(max_delay, self._activity.next_check_at - now)
        return max(0, min([max_delay, *(poller.next_poll_at - now for poller in claim_sizes)]))

    def finish_round_trips(self) -> None:
        """Wait for the round trips in flight, and process their responses."""
        while self._round_trips:
            self._receive_response(self._round_trips[0])

    def _can_overlap_round_trips(self) -> bool:
        context, now = self._context, monotonic()
        return (
            context.store.overlaps_round_trips
            and not (self._isolated_queues or self._process_limits or context.limiter.granted)
            and not self._next_reconcile_at <= now < self._reconcile_until
        )

    def _needs_second_round_trip(
        self, claim_sizes: dict[QueuePoller, int], conflicts: RoundTripConflicts, now: float
    ) -> bool:
        """Return whether enough jobs wait to be acknowledged or claimed for a separate commit."""
        job_counts = [
            size
            for poller, size in claim_sizes.items()
            if poller.has_more and poller.next_poll_at <= now and poller not in conflicts.claimants
        ]
        job_counts.append(self.ack_buffer.count_outcomes(conflicts.tokens))
        return max(job_counts) >= MIN_OVERLAPPED_JOB_COUNT

    def _refresh_pollers(self, now: float, *, can_claim: bool, full_scan: bool) -> None:
        if self._is_notified or full_scan:
            self._is_notified = False
            self._activity.reset_backoff()
            for poller in self._pollers.values():
                poller.reset_backoff()
        if can_claim and (full_scan or now >= self._activity.next_check_at):
            self._select_pollers()

    def _start_buffered_jobs(self) -> None:
        for executor in self._context.executors:
            executor.start_buffered_jobs()

    def _reconcile_if_due(self, now: float) -> list[int] | None:
        """Buffer the locked outcomes again, and return the request's `held_tokens`."""
        if now < self._next_reconcile_at:
            return None
        self._next_reconcile_at = now + RECONCILE_INTERVAL
        self.ack_buffer.retry_locked_outcomes()
        if self._round_trips or now >= self._reconcile_until:
            return None
        return list(self.ack_buffer.claims)

    def _receive_response(self, round_trip: RoundTrip) -> None:
        request = round_trip.request
        self._round_trips.remove(round_trip)
        try:
            response = round_trip.wait_for_response()
        except BaseException:
            self._next_reconcile_at, self._reconcile_until = 0, monotonic() + RECONCILE_WINDOW
            raise
        now, metrics = round_trip.ended_at, self._context.metrics
        limits, results = self._process_limits, response.claim_results
        released_tokens = limits.release_excess(request, results, self.ack_buffer) if limits else ()
        claims = zip(round_trip.pollers, request.claim_requests, results, strict=True)
        for poller, claim_request, result in claims:
            if claim_request.claim_token in released_tokens:
                continue
            if poller.is_isolated and not self._isolation.admit_jobs(claim_request, result, now):
                continue
            if claim := poller.receive_claim(claim_request, result, now):
                claim.store_time = response.now
                self.ack_buffer.claims[claim.claim_token] = claim
        self.ack_buffer.confirm_batches(response, request.ack_batches)
        metrics.record_claims(request.claim_requests, results, now - round_trip.sent_at)
        for poller in round_trip.pollers:
            metrics.record_saturation(poller, now)

    def _select_pollers(self) -> None:
        """Keep a poller for each queue that has jobs, in the store or in this worker."""
        context = self._context
        held_queues = {claim.queue for claim in self.ack_buffer.claims.values()}
        held_queues.update(poller.queue for trip in self._round_trips for poller in trip.pollers)
        pollers = {
            key: poller
            for key, poller in self._pollers.items()
            if poller.queue in held_queues or poller.executor.running_count
        }
        keys = [(queue, False) for queue in self._activity.list_polled_queues()]
        for key in keys + [(queue, True) for queue in self._isolated_queues]:
            if key not in self._all_pollers:
                self._all_pollers[key] = QueuePoller(context, *key)
                context.all_executors.append(self._all_pollers[key].executor)
            pollers[key] = poller = self._all_pollers[key]
            if key not in self._pollers:
                poller.reset_backoff()
        for key, poller in self._pollers.items():
            if key not in pollers:
                context.metrics.end_saturation(poller.queue)
        for poller in pollers.values():
            poller.set_assignment(self._assignment)
        self._pollers = pollers
        context.executors = tuple(poller.executor for poller in pollers.values())

    def _list_active_pollers(self) -> list[QueuePoller]:
        return [
            poller
            for poller in self._pollers.values()
            if poller.executor.concurrency
            and (not poller.is_isolated or poller.queue in self._isolated_queues)
        ]
