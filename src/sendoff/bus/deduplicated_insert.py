"""Inserts received messages exactly once, in one commit with their deduplication keys."""

from collections.abc import Callable

from sendoff.bus.dead_letter_log import log_dead_letters
from sendoff.bus.deduplication import Deduplicator, Fingerprints
from sendoff.core.message_move import DuplicateKeys, InsertMessagesRequest, MoveResult
from sendoff.stores.roles import MessageStore

# In seconds, by the clock of the deduplication scope.
DEDUP_RETENTION = 30 * 86400.0


def insert_deduplicated[Plan](
    store: MessageStore,
    plan_insert: Callable[[Deduplicator], tuple[InsertMessagesRequest, Plan]],
    scope: str,
    now: float,
) -> tuple[MoveResult, Plan]:
    """Commit the request that `plan_insert` builds, with the keys that it adds to its argument.

    If `scope` already has some of those keys, `plan_insert` is called again with a deduplicator
    that contains them, so the result is never `DuplicateKeys`. Returns the store's result and the
    second value of the last `plan_insert` call.
    """
    stored_keys: Fingerprints = {}
    while True:
        deduplicator = Deduplicator(stored_keys)
        request, plan = plan_insert(deduplicator)
        request.dedup_keys = deduplicator.build_dedup_keys(scope, now, DEDUP_RETENTION)
        result = store.insert_messages(request)
        if isinstance(result, DuplicateKeys):
            stored_keys.update(result.keys)
            continue
        if isinstance(result, list):
            log_dead_letters(request.dead_letter_queue, request.rejected_messages)
        return result, plan
