"""Stores an App's subscriptions before its first enqueue or publish."""

from collections.abc import Callable
from functools import partial

from sendoff.core.message_move import SubscriptionPlanner
from sendoff.runtime.operations import Operation, Step
from sendoff.stores.protocol import Store


class SubscriptionWriter:
    """Applies `planner` once to each store. `create_step` wraps the blocking store call."""

    def __init__(
        self, planner: SubscriptionPlanner, create_step: Callable[[Callable[[], object]], Step]
    ) -> None:
        # The store in which the subscriptions are known to be committed.
        self.current_store: Store | None = None
        self._planner = planner
        self._create_step = create_step

    def write_before[T](self, submission: Operation[T], store: Store, tx: object) -> Operation[T]:
        """Store the subscriptions, then run `submission`, which writes to `store` in `tx`."""
        if tx is None:
            yield self._create_step(partial(store.apply_subscription_plan, self._planner))
            self.current_store = store
        elif (
            yield from store.update_subscriptions_in_transaction(
                store.adapt_transaction(tx), self._planner
            )
        ):
            self.current_store = store
        return (yield from submission)
