"""Moves a whole store into an empty one, in steps that can be interrupted and repeated.

1. The target is emptied and fenced as "incoming".
2. The source is fenced as "outgoing", after which its rows do not change.
3. Each batch of rows commits on the target together with the count of copied rows.
4. The source becomes "moved", which cannot be cancelled.
5. The target's fence is removed.

At most one of the two stores therefore accepts work at any time.
"""

import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from sendoff.attachments import ownership
from sendoff.core.claim import Deregistration
from sendoff.core.liveness import HEARTBEATS_PER_LEASE, LEASE_DURATION
from sendoff.errors import ConfigurationError, SchemaError, StoreError
from sendoff.stores.backends import StoreUrl
from sendoff.stores.move.endpoint import MoveEndpoint, MoveState
from sendoff.stores.move.sqlite import SqliteEndpoint
from sendoff.stores.move.tables import Row, list_moved_tables
from sendoff.stores.protocol import Store

# Takes the number of copied rows, and the total.
type ProgressCallback = Callable[[int, int], None]

MAX_BATCH_ROW_COUNT = 5000
MAX_BATCH_LENGTH = 8 * 1024 * 1024


class MoveReport(Struct, rename={"source": "from", "target": "to"}):
    """The names of the two stores, and the number of rows of each table."""

    source: str
    target: str
    row_counts: dict[str, int]
    # Whether an earlier command had completed the move.
    was_complete: bool


def move_store(
    source_url: StoreUrl, target_url: StoreUrl, on_progress: ProgressCallback
) -> MoveReport:
    """Start or continue the move of the store at `source_url` to `target_url`."""
    with ExitStack() as cleanup:
        source_store, source = _open_store(cleanup, source_url, create=False)
        outgoing = source.read_state()
        if outgoing and outgoing.phase == "incoming":
            raise SchemaError(outgoing.describe_refusal(source.display_name))
        if outgoing is None:
            _deregister_dead_workers(source_store)
        is_moved = outgoing is not None and outgoing.phase == "moved"
        target_store, target = _open_store(cleanup, target_url, create=not is_moved)
        if source_store.get_instance_id() == target_store.get_instance_id():
            raise ConfigurationError(f"--from and --to are both {source.display_name}")
        incoming = target.read_state()
        totals = {table.name: source.count_rows(table) for table in list_moved_tables()}
        if not (outgoing and incoming and _is_same_move(source, outgoing, target, incoming)):
            if outgoing and is_moved:
                if incoming or target.read_namespace() != outgoing.namespace:
                    raise SchemaError(outgoing.describe_refusal(source.display_name))
                return MoveReport(source.display_name, target.display_name, totals, True)
            outgoing, incoming = _start_move(source_store, source, outgoing, target_store, target)
            # Producers may have added rows until the source was frozen.
            totals = {table.name: source.count_rows(table) for table in list_moved_tables()}
        incoming = _copy_tables(source, target, incoming, totals, on_progress)
        if not is_moved:
            source.set_state(outgoing, replace(outgoing, phase="moved"))
        target.finish_import(incoming, source.read_last_ids())
        return MoveReport(source.display_name, target.display_name, totals, False)


def cancel_move(source_url: StoreUrl) -> str:
    """Make the source of an unfinished move accept work again. Returns its display name."""
    with ExitStack() as cleanup:
        _, source = _open_store(cleanup, source_url, create=False)
        if state := source.read_state():
            if state.phase != "outgoing":
                refusal = state.describe_refusal(source.display_name)
                raise SchemaError(f"there is no move to cancel, since {refusal}")
            source.set_state(state, None)
        return source.display_name


def _open_store(cleanup: ExitStack, url: StoreUrl, *, create: bool) -> tuple[Store, MoveEndpoint]:
    """Open the store at `url` after checking its version. It may be fenced."""
    if url.backend == "memory":
        raise ConfigurationError(
            "a memory:// store cannot be moved: pass SQLite or PostgreSQL URLs"
        )
    store = cleanup.enter_context(closing(url.open_store()))
    if (version := store.get_version()) is None and not create:
        raise SchemaError(f"there is no Sendoff store at {store.display_name}: check the URL")
    replace(version or store.migrate(), refusal=None).check_compatible(store.display_name)
    if url.backend == "sqlite":
        return store, cleanup.enter_context(closing(SqliteEndpoint(Path(url.target))))
    from sendoff.stores.move.postgres import PostgresEndpoint  # psycopg is optional.

    return store, cleanup.enter_context(closing(PostgresEndpoint(url.target, store.display_name)))


def _deregister_dead_workers(store: Store) -> None:
    """Release the jobs of crashed workers. Raises ConfigurationError if a worker is alive."""
    store.prepare(create=False)
    heartbeat_counts = {worker.id: worker.heartbeat_count for worker in store.list_workers()}
    for _ in range(HEARTBEATS_PER_LEASE if heartbeat_counts else 0):
        time.sleep(LEASE_DURATION / HEARTBEATS_PER_LEASE)
        for worker in store.list_workers():
            if worker.heartbeat_count != heartbeat_counts.get(worker.id):
                raise ConfigurationError(
                    f"worker {worker.name} is running on {store.display_name}, and its jobs would "
                    "run twice, so nothing was moved: stop every worker first"
                )
    for worker_id, count in heartbeat_counts.items():
        store.deregister_worker(Deregistration(worker_id, crashed=True, heartbeat_count=count))
    store.run_maintenance(full_scan=False)


def _is_same_move(
    source: MoveEndpoint, outgoing: MoveState, target: MoveEndpoint, incoming: MoveState
) -> bool:
    # A concurrent command may have restarted the import just as this one completed the copy.
    was_restarted = outgoing.phase == "moved" and (
        (outgoing.peer_name, incoming.peer_name, outgoing.namespace)
        == (target.display_name, source.display_name, incoming.namespace)
    )
    return incoming.phase == "incoming" and (incoming.move_id == outgoing.move_id or was_restarted)


def _start_move(
    source_store: Store,
    source: MoveEndpoint,
    source_state: MoveState | None,
    target_store: Store,
    target: MoveEndpoint,
) -> tuple[MoveState, MoveState]:
    """Fence both stores under a new move id, and return their states."""
    # A fenced target may be overwritten if it is an incomplete or outdated copy of the source.
    previous, namespace = target.read_state(), source.read_namespace()
    if previous and (previous.namespace != namespace or previous.phase == "outgoing"):
        raise SchemaError(previous.describe_refusal(target.display_name))
    # The attachments keep their directories, which the target now owns.
    store_id = source_state.store_id if source_state else source_store.get_store_id()
    owners = source_store.read_entries(ownership.SECTION).entries
    final_entries = [
        ("store", "identity", store_id),
        *(
            (ownership.SECTION, directory, target_store.get_instance_id())
            for directory, owner in owners.items()
            if source_store.is_instance(owner)
        ),
    ]
    move_id = secrets.token_hex(16)
    incoming = MoveState(
        "incoming", move_id, source.display_name, namespace, store_id, final_entries
    )
    outgoing = MoveState("outgoing", move_id, target.display_name, namespace, store_id)
    target.start_import(previous, incoming)
    source.freeze(source_state, outgoing)
    return outgoing, incoming


def _copy_tables(
    source: MoveEndpoint,
    target: MoveEndpoint,
    state: MoveState,
    totals: dict[str, int],
    on_progress: ProgressCallback,
) -> MoveState:
    """Copy the rows that `state` has not counted, and return the target's new state."""
    for table in list_moved_tables():
        with closing(source.read_rows(table, state.row_counts.get(table.name, 0))) as rows:
            for batch in _split_into_batches(rows):
                row_count = state.row_counts.get(table.name, 0) + len(batch)
                advanced = replace(state, row_counts=state.row_counts | {table.name: row_count})
                target.import_rows(state, advanced, table, batch)
                state = advanced
                on_progress(sum(state.row_counts.values()), sum(totals.values()))
        if (row_count := target.count_rows(table)) != totals[table.name]:
            raise StoreError(
                f"table {table.name} has {totals[table.name]:,} rows in {source.display_name} and "
                f"{row_count:,} in {target.display_name}, so something else has written to it: "
                "run `sendoff move --cancel`, and then start again"
            )
    return state


def _split_into_batches(rows: Iterable[Row]) -> Iterator[list[Row]]:
    batch, length = [], 0
    for row in rows:
        batch.append(row)
        length += sum([len(value) for value in row if type(value) is str])
        if len(batch) == MAX_BATCH_ROW_COUNT or length > MAX_BATCH_LENGTH:
            yield batch
            batch, length = [], 0
    if batch:
        yield batch
